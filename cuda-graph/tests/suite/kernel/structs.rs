//! `StructArg`.

use std::mem::offset_of;

use cuda_graph::prelude::*;
use cuda_graph::{ArgList, ErrorKind, GraphOptions, Outcome, Result, StructArg, optional};
use cuda_graph_sim::kernels::Blend;

use crate::rig::{Mode, Rig, test};
use crate::support::graphs::{assert_fails, cells, edges_of, read, settled_use};

/// The argument of `gather`, for one element, with the rows as an array inside it.
pub fn gather_params<'a>(
    sum: &'a mut DeviceBuffer<u32>,
    rows: &'a StructArg<'a>,
    bias: u32,
) -> StructArg<'a> {
    let mut params = StructArg::new();
    params.push(1u32).push(sum).push(rows).push(bias);
    params
}

/// An array of three rows, of which those that are not given are null.
pub fn array_of<'a>(rows: &[&'a DeviceBuffer<u32>]) -> StructArg<'a> {
    let mut array = StructArg::new();
    for at in 0..3 {
        array.push(optional(rows.get(at).copied()));
    }
    array
}

/// `sum = bias + rows[0] + ...`.
fn gather(
    rig: &Rig,
    q: &mut Queue<'_>,
    sum: &mut DeviceBuffer<u32>,
    rows: &[&DeviceBuffer<u32>],
    bias: u32,
) -> Result<NodeId> {
    let (kernel, rows) = (rig.module.kernel("gather")?, array_of(rows));
    // SAFETY: the kernel reads one element of each row, and writes one of `sum`.
    unsafe {
        q.launch(
            &kernel,
            LaunchConfig::new(1, 32),
            (&gather_params(sum, &rows, bias),),
        )
    }
}

#[test]
fn buffers_and_scratch_in_a_struct_work_in_every_mode() {
    test(|rig| {
        let mut stream = rig.stream();
        let [mut sum, mut a] = cells(&stream, [0, 0]);
        for (mode, value) in Mode::ALL.into_iter().zip(1..) {
            rig.slow_fill(&mut rig.stream().queue(), &mut a, value, 2)?;
            mode.run(&mut stream, |q| {
                let mut middle = q.scratch(1)?;
                gather(rig, q, &mut middle, &[&a, &a], 10)?;
                gather(rig, q, &mut sum, &[&middle, &a, &middle], 100)
            })?;
            assert_eq!(read(&rig.stream(), [&sum]), [5 * value + 120], "{mode:?}");
        }
        Ok(())
    });
}

#[test]
fn they_give_edges_and_are_kept_alive() {
    test(|rig| {
        let (stream, pool) = (rig.stream(), MemoryPool::new(&rig.device)?);
        let ([mut left, mut right], mut shared) = (cells(&stream, [0, 0]), pool.alloc(&stream, 1)?);
        let graph = Graph::record(&rig.device, |q| {
            q.fill(&mut shared, 7)?;
            gather(rig, q, &mut left, &[&shared], 1)?;
            gather(rig, q, &mut right, &[&shared], 2)
        })?;
        assert_eq!(edges_of(&graph), [(0, 1), (0, 2)]);
        let reader = Graph::record(&rig.device, |q| gather(rig, q, &mut left, &[&shared], 3))?;
        graph.instantiate()?.launch(&stream)?;
        drop((shared, graph));
        assert!(settled_use(&pool)? > 0);
        reader.instantiate()?.launch(&stream)?;
        assert_eq!(read(&stream, [&left, &right]), [10, 9]);
        drop(reader);
        assert_eq!(settled_use(&pool)?, 0);
        Ok(())
    });
}

#[test]
fn they_are_rebound_and_patched() {
    test(|rig| {
        let stream = rig.stream();
        let [mut sum, mut next, a, b, mut written] = cells(&stream, [0, 0, 1, 20, 0]);
        let (graph, node) = Graph::record_with(&rig.device, GraphOptions::new(), |q| {
            q.fill(&mut written, 300)?;
            gather(rig, q, &mut sum, &[&a, &a], 0)
        })?;
        let exec = graph.instantiate()?;
        exec.rebind_input(&a, &b)?;
        exec.rebind(&sum, &mut next)?;
        exec.launch(&stream)?;
        assert_eq!(read(&stream, [&sum, &next]), [0, 40]);
        // SAFETY: each buffer has the one element that the kernel uses.
        unsafe {
            exec.set_arg(
                node,
                0,
                &gather_params(&mut sum, &array_of(&[&a, &b, &b]), 1000),
            )?;
            exec.launch(&stream)?;
            let mut list = ArgList::new();
            let rows = array_of(&[&a]);
            let params = gather_params(&mut next, &rows, 5);
            exec.set_args(node, &*list.push(&params))?;
            exec.launch(&stream)?;
            let racing = exec.set_arg(node, 0, &gather_params(&mut sum, &array_of(&[&written]), 0));
            assert_fails(racing, ErrorKind::Refused, "no path orders the two");
        }
        assert_eq!(read(&stream, [&sum, &next]), [1041, 6]);
        Ok(())
    });
}

#[test]
fn a_manager_notices_a_change_of_any_field() {
    test(|rig| {
        let (stream, graphs) = (rig.stream(), GraphManager::<u8>::new(&rig.device)?);
        let [mut sum, a, b] = cells(&stream, [0, 1, 20]);
        let runs: [(&[_], _, _); 5] = [
            (&[&a, &a], 0, 2),
            (&[&a, &a], 0, 2),
            (&[&a, &b], 0, 21),
            (&[&a, &b], 5, 26),
            (&[&b], 5, 25),
        ];
        for (run, (rows, bias, expected)) in runs.into_iter().enumerate() {
            let outcome = graphs.run(&0, &stream, |q| gather(rig, q, &mut sum, rows, bias))?;
            assert_eq!(read(&stream, [&sum]), [expected]);
            assert_eq!(
                (
                    outcome == Outcome::Unchanged,
                    matches!(outcome, Outcome::Patched { .. })
                ),
                (run == 1, run > 1)
            );
        }
        Ok(())
    });
}

#[test]
fn a_struct_with_a_rust_definition_gets_its_buffers_by_offset() {
    test(|rig| {
        let (stream, kernel) = (rig.stream(), rig.module.kernel("blend")?);
        let (mut dst, [first, second]) = (stream.upload(&[3u32, 0])?, cells(&stream, [1, 20]));
        let blend = Blend {
            scale: 100,
            n: 1,
            dst_end: 0xdead,
            number: 4000,
            src: 0xbeef,
        };
        let mut params = StructArg::from_value(&blend);
        let (front, back) = dst.split_at_mut(1)?;
        params
            .put(offset_of!(Blend, src), &first)?
            .put(offset_of!(Blend, src), &second)?;
        params.put(offset_of!(Blend, dst_end), back)?;
        assert_fails(
            params.put(28, &first),
            ErrorKind::InvalidArgument,
            "does not fit in a struct of 32",
        );
        // A later field would go into the padding.
        assert_fails(
            StructArg::new().push(0u64).push(1u8).put(8, &first),
            ErrorKind::InvalidArgument,
            "does not fit in a struct of 9",
        );
        assert_fails(
            params.put(12, 0u32),
            ErrorKind::InvalidArgument,
            "a part of the address at offset 8",
        );
        // SAFETY: the kernel reads one element of `second`, and writes the one before `back`.
        unsafe {
            stream.queue().launch(
                &kernel,
                LaunchConfig::new(1, 32),
                (&params, cuda_graph::indirect(front)),
            )
        }?;
        assert_eq!(stream.download(&dst)?, [4320, 0]);
        Ok(())
    });
}

#[test]
fn a_struct_of_another_size_is_refused() {
    test(|rig| {
        let (stream, kernel) = (rig.stream(), rig.module.kernel("gather")?);
        let mut params = StructArg::new();
        params.push(1u8).align(64).push(2u16);
        // SAFETY: the launch is refused.
        let refused = unsafe {
            stream
                .queue()
                .launch(&kernel, LaunchConfig::new(1, 1), (&params,))
        };
        assert_fails(
            refused,
            ErrorKind::InvalidArgument,
            "argument 0 is 128 bytes, but the parameter is 48",
        );
        Ok(())
    });
}
