//! Launches under `CUDA_GRAPH_CHECK=1`. The variable is read once, so each test has a process of its own.

use cuda_graph::prelude::*;
use cuda_graph::{
    Arena, Contents, ErrorKind, GraphOptions, GrowingBuffer, Result, StructArg, indirect,
};
use cuda_graph_sim::{Child, Fault};

use crate::kernel::structs::{array_of, gather_params};
use crate::rig::{Mode, Rig};
use crate::support::graphs::{assert_fails, cells, load, read};
use crate::support::in_child;
use crate::support::other::{call, launch};

fn checking(body: impl FnOnce(&Rig) -> Result<()>) {
    in_child(Child::new().env("CUDA_GRAPH_CHECK", "1"), body);
}

/// Adds `a` to the last element of a buffer that it passes as `&`. A launch would refuse that outside a struct.
fn add_wrongly(rig: &Rig, q: &mut Queue<'_>, x: &DeviceBuffer<u32>, a: u32) -> Result<NodeId> {
    let mut last = StructArg::new();
    last.push(x.view(x.len() - 1..)?);
    // SAFETY: it breaks the contract on purpose, with no other work on the buffer meanwhile.
    unsafe {
        q.launch(
            &rig.module.kernel("add_scalar")?,
            LaunchConfig::new(1, 32),
            (&last, a, 1u32),
        )
    }
}

#[test]
fn a_kernel_that_changes_an_input_fails_the_next_wait_and_is_named() {
    checking(|rig| {
        let mut stream = rig.stream();
        let x = stream.zeroed::<u32>(3)?.named("weights");
        for mode in Mode::ALL {
            mode.run(&mut stream, |q| add_wrongly(rig, q, &x, 0))?;
            stream.synchronize()?;
            mode.run(&mut stream, |q| add_wrongly(rig, q, &x, 1))?;
            assert_fails(
                stream.synchronize(),
                ErrorKind::Check,
                "argument 0 of kernel \"add_scalar\" (\"weights\") was passed as `&`",
            );
            stream.synchronize()?;
        }
        Ok(())
    });
}

#[test]
fn one_changed_byte_of_a_large_input_to_foreign_work_is_noticed() {
    checking(|rig| {
        let mut stream = rig.stream();
        let (mut out, x) = (stream.zeroed::<u8>(1)?, stream.zeroed::<u8>(3_000_004)?);
        let add = rig.module.kernel("add_scalar")?;
        for (mode, (start, at)) in
            Mode::ALL
                .into_iter()
                .zip([(0, 3_000_000), (1, 0), (1, 1_234_567), (2, 77)])
        {
            // SAFETY: it breaks the contract on purpose, with no other work on the buffer meanwhile.
            mode.run(&mut stream, |q| unsafe {
                q.foreign((&mut out, x.view(start..3_000_001)?), |raw, (_, x)| {
                    let byte = x.add(at) as u64;
                    launch(&add, raw, 1, &[byte / 4 * 4, 1 << (byte % 4 * 8), 1])
                })
            })?;
            assert_fails(
                stream.download(&out),
                ErrorKind::Check,
                "buffer 1 of a foreign call",
            );
        }
        Ok(())
    });
}

#[test]
fn the_check_follows_patches_into_children_and_device_loops() {
    checking(|rig| {
        let stream = rig.stream();
        let [x, y] = cells(&stream, [0, 0]).map(|cell| cell.named("first"));
        let (graph, node) = Graph::record_with(&rig.device, GraphOptions::new(), |q| {
            add_wrongly(rig, q, &x, 0)
        })?;
        let (exec, y) = (graph.instantiate()?, y.named("second"));
        exec.launch(&stream)?;
        stream.synchronize()?;
        exec.rebind_input(&x, &y)?;
        // SAFETY: as in `add_wrongly`.
        unsafe {
            exec.set_arg(node, 1, 1u32)?;
            exec.launch(&stream)?;
            assert_fails(rig.device.synchronize(), ErrorKind::Check, "\"second\"");
            exec.set_kernel_enabled(node, false)?;
        }
        exec.launch(&stream)?;
        assert_eq!(read(&stream, [&x, &y]), [0, 1]);

        let child = Graph::record(&rig.device, |q| add_wrongly(rig, q, &x, 1))?;
        stream.queue().repeat(2, |q, _| q.child(&child))?;
        assert_fails(stream.synchronize(), ErrorKind::Check, "\"first\"");
        Ok(())
    });
}

#[test]
fn sm90_right_launches_with_attributes_or_shared_inputs_pass() {
    checking(|rig| {
        let (mut stream, early) = (
            rig.stream(),
            load(rig, cuda_graph_sim::kernels::SM90, "programmatic_add")?,
        );
        let (gather, cluster) = (
            rig.module.kernel("gather")?,
            load(rig, cuda_graph_sim::kernels::SM90, "cluster_size")?,
        );
        let [mut a, mut b, mut shared, mut size] = cells(&stream, [0; 4]);
        let one = LaunchConfig::new(1, 32);
        for mode in Mode::ALL {
            // SAFETY: each kernel uses one element of each buffer, and the first waits for those before it.
            mode.run(&mut stream, |q| unsafe {
                q.launch(&early, one.programmatic(true), (&mut shared, 1u32, 1u32))?;
                q.launch(
                    &gather,
                    one,
                    (&gather_params(&mut a, &array_of(&[&shared, &shared]), 0),),
                )?;
                q.launch(
                    &gather,
                    one,
                    (&gather_params(&mut b, &array_of(&[&shared]), 0),),
                )?;
                q.launch(
                    &cluster,
                    LaunchConfig::new(4, 1).cluster(4),
                    (&mut size, indirect(&b)),
                )?;
                // One buffer may be both read and written.
                rig.mix(q, &mut a.as_view().assume_mut(), &a, 1, 0)
            })?;
        }
        assert_eq!(read(&stream, [&a, &b, &size]), [16, 4, 4]);
        Ok(())
    });
}

#[test]
fn scratch_that_is_read_before_it_is_written_holds_nans() {
    checking(|rig| {
        let mut stream = rig.stream();
        let mut out = stream.zeroed::<f32>(5)?;
        for mode in Mode::ALL {
            mode.run(&mut stream, |q| {
                // Without the check, the second temporary would hold these zeros.
                let mut earlier = q.scratch::<f32>(5)?;
                q.fill(&mut earlier, 0.0)?;
                q.copy(&earlier, &mut out)?;
                drop(earlier);
                let unwritten = q.scratch::<f32>(5)?;
                q.copy(&unwritten, &mut out)
            })?;
            assert!(
                stream.download(&out)?.iter().all(|value| value.is_nan()),
                "{mode:?}"
            );
        }
        Ok(())
    });
}

/// Changes element `at` of a growing buffer that it passes as `&`.
fn change_wrongly(q: &mut Queue<'_>, x: &GrowingBuffer<u8>, at: usize) -> Result<NodeId> {
    // SAFETY: it breaks the contract on purpose, with no other work on the buffer meanwhile.
    unsafe {
        q.foreign((x,), |raw, (x,)| {
            call!(cudaMemsetAsync(x.add(at).cast_mut().cast(), 1, 1, raw))
        })
    }
}

#[test]
fn a_buffer_is_watched_in_the_part_that_it_grew_after_the_recording() {
    checking(|rig| {
        let (stream, kernel) = (rig.stream(), rig.module.kernel("mul_scalar")?);
        let mut x = GrowingBuffer::<u32>::new(rig.device.pool()?, 1 << 24)?;
        let len = 1 << 20;
        x.grow_to(1)?;
        let mut whole = StructArg::new();
        whole.push(&x);
        // SAFETY: it breaks the contract on purpose, once the buffer has grown, with no other work on it meanwhile.
        let exec = Graph::record(&rig.device, |q| unsafe {
            q.launch(
                &kernel,
                LaunchConfig::for_elements(len),
                (&whole, 2u32, len as u32),
            )
        })?
        .instantiate()?;
        x.grow_to(len)?;
        // Doubling zeros changes nothing.
        stream.queue().fill(&mut x, 0)?;
        exec.launch(&stream)?;
        stream.synchronize()?;
        stream.queue().fill(&mut x.view_mut(len - 1..)?, 1)?;
        exec.launch(&stream)?;
        assert_fails(stream.synchronize(), ErrorKind::Check, "\"mul_scalar\"");
        Ok(())
    });
}

#[test]
fn sleeping_leaves_a_report_for_the_next_wait() {
    checking(|rig| {
        let (stream, arena) = (rig.stream(), Arena::new(rig.device.pool()?));
        let mut x = GrowingBuffer::<u8>::new(rig.device.pool()?, 16)?;
        x.grow_to(16)?;
        stream.queue().fill(&mut x, 0)?;
        change_wrongly(&mut stream.queue(), &x, 3)?;
        x.sleep(Contents::Keep)?;
        x.wake()?;
        arena.sleep()?;
        assert_fails(
            stream.synchronize(),
            ErrorKind::Check,
            "buffer 0 of a foreign call",
        );
        Ok(())
    });
}

#[test]
fn work_that_could_not_be_checked_fails_the_next_wait() {
    checking(|rig| {
        let stream = rig.stream();
        let [mut y, x] = cells(&stream, [0, 1]);
        let last_step = Fault::named("cudaLaunchKernel").skip(2);
        let (issued, struck) = last_step.during(|| rig.mix(&mut stream.queue(), &mut y, &x, 1, 0));
        assert!(issued.is_ok() && struck.is_some());
        let error = stream.synchronize().unwrap_err().to_string();
        assert!(error.contains("could not be checked"), "{error}");
        assert_eq!(read(&stream, [&y]), [1]);
        Ok(())
    });
}
