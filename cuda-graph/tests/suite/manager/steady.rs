//! What a run costs when at most values change.

use cuda_graph::prelude::*;
use cuda_graph::{ArgList, Result, indirect};
use cuda_graph_sim::kernels::Affine;

use super::{Did, did};
use crate::heap;
use crate::rig::{Rig, test};
use crate::support::graphs::cells;

/// Runs `step` with a changing value and then with a fixed one, and expects no allocation.
#[track_caller]
fn assert_lean(
    rig: &Rig,
    patched: usize,
    mut step: impl FnMut(&mut Queue<'_>, u32) -> Result<()>,
) -> Result<()> {
    let (stream, graphs) = (rig.stream(), GraphManager::<String>::new(&rig.device)?);
    let mut run = |value| {
        // Each unfinished launch that uses pinned memory needs an event of its own.
        stream.synchronize().unwrap();
        heap::measure(|| did(graphs.run("step", &stream, |q| step(q, value))))
    };
    // The manager's lists grow to their size in the first runs.
    for value in 1..4 {
        run(value);
    }
    for (value, expected) in
        (4..20).flat_map(|value| [(value, Did::Patch(patched)), (value, Did::Replay)])
    {
        let (outcome, heap) = run(value);
        assert_eq!((outcome, heap.allocations), (expected, 0), "at {value}");
    }
    Ok(())
}

#[test]
fn launches_copies_fills_labels_and_scratch_allocate_nothing() {
    test(|rig| {
        let (mut x, mut pinned) = (rig.stream().zeroed(8)?, PinnedBuffer::new(&rig.device, 8)?);
        assert_lean(rig, 40, |q, value| {
            for _ in 0..20 {
                let mut scratch = q.scratch(8)?;
                let fill = q
                    .label("a label too long to be stored inline anywhere")
                    .fill(&mut scratch, value)?;
                rig.mix(q.after(&[fill]), &mut x, &scratch, 0, value)?;
            }
            q.copy(&x, &mut pinned).map(drop)
        })?;
        assert_eq!(*pinned.read()?, [38; 8]);
        Ok(())
    });
}

#[test]
fn structs_launch_shapes_and_wide_fills_allocate_nothing() {
    test(|rig| {
        let (stream, affine) = (rig.stream(), rig.module.kernel("affine")?);
        let (mut x, mut wide) = (stream.zeroed::<u64>(1)?, stream.zeroed(2)?);
        assert_lean(rig, 2, |q, value| {
            let by = Affine {
                offset: value.into(),
                scale: 0,
                n: 1,
            };
            // SAFETY: the kernel writes one element, with any launch shape.
            unsafe { q.launch(&affine, LaunchConfig::new(value, 32), (&mut x, by)) }?;
            q.fill(&mut wide, [value, 1, 2, 3, 4]).map(drop)
        })?;
        assert_eq!(
            (stream.download(&x)?[0], stream.download(&wide)?[1][0]),
            (19, 19)
        );
        Ok(())
    });
}

#[test]
fn many_and_large_arguments_allocate_nothing() {
    cuda_graph_sim::register("sum_arguments", |k| {
        let small: u32 = (2..20).map(|index| k.arg::<u32>(index)).sum();
        k.set(k.arg(0), small + k.arg::<[u32; 100]>(1).iter().sum::<u32>());
    });
    test(|rig| {
        let (stream, kernel) = (
            rig.stream(),
            crate::support::graphs::load(
                rig,
                include_str!("../../kernels/arguments.ptx"),
                "sum_arguments",
            )?,
        );
        let ([mut sum], others, mut spare) =
            (cells(&stream, [0]), cells(&stream, [0; 20]), ArgList::new());
        // Two of the values side by side then lie between the addresses that the program knows.
        let pinned = PinnedBuffer::<u32>::new(&rig.device, 1)?;
        assert_ne!(pinned.as_raw(), others[0].as_raw());
        assert_lean(rig, 1, |q, value| {
            let mut args = std::mem::take(&mut spare).recycle();
            args.push(&mut sum).push([value; 100]);
            for number in 0..18u32 {
                args.push(number);
            }
            for other in &others {
                args.push(indirect(other));
            }
            // SAFETY: the kernel writes one element.
            unsafe { q.launch(&kernel, LaunchConfig::new(1, 1), &args) }?;
            spare = args.recycle();
            Ok(())
        })?;
        assert_eq!(stream.download(&sum)?, [1900 + 153]);
        Ok(())
    });
}

#[test]
fn keys_that_take_turns_allocate_nothing() {
    test(|rig| {
        let (stream, graphs) = (rig.stream(), GraphManager::<String>::new(&rig.device)?);
        let [mut x, one] = cells(&stream, [0, 1]);
        let mut round = |value| {
            graphs.run("add", &stream, |q| rig.add(q, &mut x, value))?;
            graphs
                .run("mix", &stream, |q| rig.mix(q, &mut x, &one, 1, value))
                .map(drop)
        };
        (0..4).try_for_each(&mut round)?;
        let (result, heap) = heap::measure(|| (4..10).try_for_each(&mut round));
        assert_eq!((heap.allocations, stream.download(&x)?), (0, vec![100]));
        result
    });
}

#[test]
fn a_replay_is_one_launch_and_a_patch_sets_only_what_changed() {
    test(|rig| {
        let (stream, graphs) = (rig.stream(), GraphManager::<String>::new(&rig.device)?);
        let mut buffers = cells(&stream, [0; 30]);
        let mut graph_calls = |value| {
            let step = |q: &mut Queue<'_>| {
                buffers.iter_mut().zip(0..).try_for_each(|(x, index)| {
                    rig.add(q, x, if index == 7 { value } else { 1 }).map(drop)
                })
            };
            let (outcome, mut calls) =
                cuda_graph_sim::log_calls(|| graphs.run("step", &stream, step));
            calls.retain(|call| {
                !matches!(
                    *call,
                    "cudaGetDevice" | "cudaThreadExchangeStreamCaptureMode"
                )
            });
            outcome.map(|_| calls)
        };
        graph_calls(1)?;
        assert_eq!(graph_calls(1)?, ["cudaGraphLaunch"]);
        assert_eq!(
            graph_calls(2)?,
            ["cudaGraphExecNodeSetParams", "cudaGraphLaunch"]
        );
        Ok(())
    });
}
