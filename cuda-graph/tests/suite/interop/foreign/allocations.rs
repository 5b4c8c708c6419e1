//! Foreign work that allocates inside a graph.

use cuda_graph::prelude::*;
use cuda_graph::{ErrorKind, ExecOptions, Result};

use crate::rig::{Mode, Rig, release_all, test};
use crate::support::other::{N, Other, call, made};

const TEMPORARY: usize = 1 << 20;

/// `x[i] += 7`, through a temporary that is freed or not.
fn add_seven(
    rig: &Rig,
    q: &mut Queue<'_>,
    x: &mut DeviceBuffer<u32>,
    frees: bool,
) -> Result<NodeId> {
    let other = Other::new(rig)?;
    // SAFETY: the calls touch `x` and the temporary.
    unsafe {
        q.foreign((x,), |raw, (x,)| {
            let temporary = made(|out| call!(cudaMallocAsync(out, TEMPORARY, raw)))?;
            other.raw_slow_fill(raw, temporary.cast(), 7)?;
            other.raw_mix(raw, x, temporary.cast(), 1)?;
            if frees {
                call!(cudaFreeAsync(temporary, raw))
            } else {
                Ok(())
            }
        })
    }
}

fn trimmed(device: &Device) -> Result<usize> {
    release_all(device)?;
    device.trim()?;
    device.allocation_node_bytes()
}

#[test]
fn trimming_the_device_gives_their_memory_back_too() {
    test(|rig| {
        let (mut stream, before) = (rig.stream(), trimmed(&rig.device)?);
        let mut x = stream.zeroed(N)?;
        stream
            .capture(|q| add_seven(rig, q, &mut x, true))?
            .instantiate()?
            .launch(&stream)?;
        rig.device.synchronize()?;
        assert!(rig.device.allocation_node_bytes()? > before);
        rig.device.trim()?;
        assert_eq!(rig.device.allocation_node_bytes()?, before);
        Ok(())
    });
}

#[test]
fn a_capture_reports_them_replays_them_and_gives_their_memory_back() {
    test(|rig| {
        let (mut stream, before) = (rig.stream(), trimmed(&rig.device)?);
        let mut x = stream.zeroed(N)?;
        assert!(
            !stream
                .capture(|q| rig.add(q, &mut x, 1))?
                .has_allocation_nodes()
        );
        let graph = stream.capture(|q| add_seven(rig, q, &mut x, true))?;
        assert!(graph.has_allocation_nodes());
        let exec = graph.instantiate()?;
        (0..3).try_for_each(|_| exec.launch(&stream))?;
        assert_eq!(stream.download(&x)?, [21; N]);
        assert!(rig.device.allocation_node_bytes()? >= before + TEMPORARY);
        drop((graph, exec));
        assert_eq!(trimmed(&rig.device)?, before);
        Ok(())
    });
}

#[test]
fn auto_free_relaunches_what_is_left_allocated_and_leaks_nothing() {
    test(|rig| {
        let (mut stream, before) = (rig.stream(), trimmed(&rig.device)?);
        for launches in [0, 1, 3] {
            let mut x = stream.zeroed(N)?;
            let graph = stream.capture(|q| {
                add_seven(rig, q, &mut x, true)?;
                add_seven(rig, q, &mut x, false)
            })?;
            let exec =
                graph.instantiate_with(ExecOptions::new().auto_free(true).caller_frees(false))?;
            (0..launches).try_for_each(|_| exec.launch(&stream))?;
            drop((graph, exec));
            assert_eq!(stream.download(&x)?, [14 * launches; N]);
            assert_eq!(trimmed(&rig.device)?, before, "{launches} launches");
        }
        Ok(())
    });
}

#[test]
fn faults_without_auto_free_a_relaunch_says_what_to_do_until_the_owner_frees() {
    test(|rig| {
        let (mut stream, before, mut address) =
            (rig.stream(), trimmed(&rig.device)?, std::ptr::null_mut());
        // SAFETY: the closure only allocates.
        let graph = stream.capture(|q| unsafe {
            q.foreign((), |raw, ()| {
                call!(cudaMallocAsync(&mut address, TEMPORARY, raw))
            })
        })?;
        assert!(graph.has_allocation_nodes());
        let exec = graph.instantiate()?;
        for _ in 0..2 {
            exec.launch(&stream)?;
            let error = exec.launch(&stream).unwrap_err();
            assert!(error.to_string().contains("auto_free"), "{error}");
            // SAFETY: the launch on this stream allocated it.
            unsafe { call!(cudaFreeAsync(address, stream.as_raw())) }?;
        }
        stream.synchronize()?;
        drop((graph, exec));
        assert_eq!(trimmed(&rig.device)?, before);
        Ok(())
    });
}

#[test]
fn where_cuda_forbids_them_the_error_names_the_way_out() {
    test(|rig| {
        let mut stream = rig.stream();
        let (mut x, yes) = (stream.zeroed(N)?, stream.upload(&[1u32])?);
        let graph = stream.capture(|q| add_seven(rig, q, &mut x, true))?;
        let refused = [
            Mode::Recorded.run(&mut stream, |q| add_seven(rig, q, &mut x, true)),
            Mode::Managed.run(&mut stream, |q| add_seven(rig, q, &mut x, true)),
            Mode::Captured.run(&mut stream, |q| {
                q.if_then(&yes, |q| add_seven(rig, q, &mut x, true))
            }),
            Mode::Captured.run(&mut stream, |q| q.child(&graph)),
            Mode::Recorded.run(&mut stream, |q| q.child(&graph)),
        ];
        for error in refused.map(Result::unwrap_err) {
            assert_eq!(error.kind(), ErrorKind::Unsupported, "{error}");
            assert!(error.to_string().contains("cublasSetWorkspace"), "{error}");
        }
        add_seven(rig, &mut stream.queue(), &mut x, true)?;
        assert_eq!(stream.download(&x)?, [7; N]);
        Ok(())
    });
}

#[test]
fn such_a_graph_has_one_exec_at_a_time() {
    test(|rig| {
        let mut stream = rig.stream();
        let mut x = stream.zeroed(N)?;
        let graph = stream.capture(|q| add_seven(rig, q, &mut x, true))?;
        for _ in 0..2 {
            let exec = graph.instantiate()?;
            assert_eq!(
                graph.instantiate().unwrap_err().kind(),
                ErrorKind::Unsupported
            );
            exec.launch(&stream)?;
            drop(exec);
            release_all(&rig.device)?;
        }
        assert_eq!(stream.download(&x)?, [14; N]);
        Ok(())
    });
}

#[test]
fn what_a_dropped_exec_left_is_freed_before_the_next_allocates_it_again() {
    test(|rig| {
        let (mut stream, before) = (rig.stream(), trimmed(&rig.device)?);
        let mut x = stream.zeroed(N)?;
        let graph = stream.capture(|q| add_seven(rig, q, &mut x, false))?;
        for _ in 0..3 {
            let exec =
                graph.instantiate_with(ExecOptions::new().auto_free(true).caller_frees(false))?;
            exec.launch(&stream)?;
            rig.device.collect()?;
        }
        drop(graph);
        assert_eq!(stream.download(&x)?, [21; N]);
        assert_eq!(trimmed(&rig.device)?, before);
        Ok(())
    });
}

#[test]
fn replacing_an_auto_free_exec_leaks_nothing() {
    test(|rig| {
        let (mut stream, before) = (rig.stream(), trimmed(&rig.device)?);
        let mut x = stream.zeroed(N)?;
        let exec = stream
            .capture(|q| add_seven(rig, q, &mut x, false))?
            .instantiate_with(ExecOptions::new().auto_free(true).caller_frees(false))?;
        for _ in 0..3 {
            exec.launch(&stream)?;
            exec.update_or_rebuild(&stream.capture(|q| add_seven(rig, q, &mut x, false))?)?;
        }
        exec.launch(&stream)?;
        drop(exec);
        assert_eq!(stream.download(&x)?, [28; N]);
        assert_eq!(trimmed(&rig.device)?, before);
        Ok(())
    });
}
