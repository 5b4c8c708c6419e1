//! Work that is given one of the library's buffers by its address, and does not declare it.

use cuda_graph::prelude::*;
use cuda_graph::{
    Contents, ErrorKind, ForeignOptions, GraphOptions, GrowingBuffer, ImportOptions,
    ManagerOptions, Outcome, Result,
};

use crate::rig::{Mode, Rig, test};
use crate::support::other::{GRAPHS, N, Other, RawMemory, RawStream, add_weights, raw_copy};
use crate::support::{SLOW, fails, run_once};

#[test]
fn foreign_work_is_ordered_with_its_neighbours_by_the_buffer_that_it_does_not_declare() {
    test(|rig| {
        let (other, mut stream) = (Other::new(rig)?, rig.stream());
        for (mode, has_scratch) in GRAPHS.into_iter().flat_map(|m| [(m, true), (m, false)]) {
            let (x, mut weights) = (stream.zeroed(N)?, stream.zeroed(N)?);
            mode.run(&mut stream, |q| {
                q.fork(|q| rig.slow_fill(q, &mut weights, 5, SLOW))?;
                let (scratch, address) = (q.scratch::<u32>(N)?, weights.as_raw());
                // Scratch makes the library plan the node before it has seen the work.
                let planned_early = if has_scratch { &scratch } else { &x };
                let (planned_early, x) = (planned_early.view(..0)?, x.as_raw());
                // SAFETY: the kernel touches only buffers that the library finds.
                unsafe { q.foreign((planned_early,), |raw, _| other.raw_mix(raw, x, address, 1)) }?;
                rig.add(q, &mut weights, 100)
            })?;
            assert_eq!(stream.download(&x)?, [5; N], "{mode:?}");
            assert_eq!(stream.download(&weights)?, [105; N], "{mode:?}");
        }
        Ok(())
    });
}

#[test]
fn every_kind_of_graph_waits_for_such_a_buffer_and_keeps_it_alive() {
    test(|rig| {
        let (other, theirs, device) = (Other::new(rig)?, RawStream::new()?, &rig.device);
        let (mut stream, producer) = (rig.stream(), rig.stream());
        for route in 0..5 {
            let (mut x, mut weights) = (stream.zeroed(N)?, producer.zeroed(N)?);
            let (out, address) = (x.as_raw(), weights.as_raw());
            // SAFETY: the kernel touches only `x` and the weights, which the library finds.
            let work = |raw, (x,)| unsafe { other.raw_mix(raw, x, address, 1) };
            let graph = match route {
                0 => Graph::record(device, |q| add_weights(&other, q, &mut x, address))?,
                1 => stream.capture(|q| add_weights(&other, q, &mut x, address))?,
                2 => {
                    let session = stream.begin_capture()?;
                    work(session.as_raw(), (out,))?;
                    session.end()?
                }
                // SAFETY: as above.
                3 => unsafe { Graph::import(device, ImportOptions::new(), (&mut x,), work) }?.0,
                _ => {
                    let raw = theirs.capture(|| work(theirs.0, (out,)))?;
                    // SAFETY: as above; the graph is ours.
                    unsafe { Graph::from_raw(device, raw, ()) }?
                }
            };
            let exec = graph.instantiate()?;
            rig.slow_fill(&mut producer.queue(), &mut weights, 5, SLOW)?;
            drop((graph, weights));
            let _next = producer.upload(&[9u32; N])?;
            exec.launch(&stream)?;
            assert_eq!(producer.download(&x)?, [5; N], "route {route}");
        }
        Ok(())
    });
}

#[test]
fn an_address_that_a_library_kept_from_an_earlier_call_is_found_too() {
    test(|rig| {
        let (other, mut stream, producer) = (Other::new(rig)?, rig.stream(), rig.stream());
        let (mut x, mut workspace) = (stream.zeroed(N)?, stream.zeroed::<u32>(N)?);
        let mut kept = std::ptr::null_mut();
        // SAFETY: the closure issues nothing.
        unsafe {
            stream.queue().foreign((&mut workspace,), |_, (address,)| {
                kept = address;
                Ok(())
            })
        }?;
        rig.slow_fill(&mut producer.queue(), &mut workspace, 5, SLOW)?;
        Mode::Recorded.run(&mut stream, |q| add_weights(&other, q, &mut x, kept))?;
        assert_eq!(stream.download(&x)?, [5; N]);
        Ok(())
    });
}

#[test]
fn the_undeclared_half_of_a_buffer_is_found_beside_the_declared_half() {
    test(|rig| {
        let stream = rig.stream();
        let mut both = stream.zeroed::<u32>(2 * N)?;
        let graph = Graph::record(&rig.device, |q| {
            let (front, mut back) = both.split_at_mut(N)?;
            rig.slow_fill(q, &mut back, 5, SLOW)?;
            // SAFETY: the copy touches only the two halves.
            unsafe { q.foreign((front,), |raw, (front,)| raw_copy(raw, front, front.add(N))) }
        })?;
        run_once(&graph, &stream)?;
        assert_eq!(stream.download(&both)?, [5; 2 * N]);
        Ok(())
    });
}

#[test]
fn a_manager_follows_the_undeclared_buffer_and_still_skips_keyed_work() {
    test(|rig| {
        let (other, stream, producer) = (Other::new(rig)?, rig.stream(), rig.stream());
        let graphs = GraphManager::<u8>::new(&rig.device)?;
        let (mut x, mut pair) = (stream.zeroed(N)?, [stream.zeroed(N)?, stream.zeroed(N)?]);
        for (value, used) in (1..).zip([0, 0, 1, 1]) {
            rig.slow_fill(&mut producer.queue(), &mut pair[used], value, SLOW)?;
            let (options, address) = (ForeignOptions::new().key(used as u64), pair[used].as_raw());
            // SAFETY: the kernel touches only `x` and a buffer that the library finds.
            let outcome = graphs.run(&0, &stream, |q| unsafe {
                q.foreign_with(options, (&mut x,), |raw, (x,)| {
                    other.raw_mix(raw, x, address, 0)
                })
            })?;
            assert_eq!(outcome == Outcome::Unchanged, value % 2 == 0);
            assert_eq!(stream.download(&x)?, [value; N]);
        }
        assert_eq!(other.take_mixes(), 2);
        Ok(())
    });
}

#[test]
fn scratch_that_a_library_kept_from_an_earlier_call_is_not_reused_under_it() {
    test(|rig| {
        let (other, mut stream) = (Other::new(rig)?, rig.stream());
        let frugal = ManagerOptions::new().graph(GraphOptions::new().scratch_budget(0));
        let graphs = GraphManager::<u8>::with_options(&rig.device, frugal)?;
        let (mut x, real) = (stream.zeroed::<u32>(N)?, stream.zeroed::<u32>(N)?);
        let step = |q: &mut Queue<'_>, x: &mut DeviceBuffer<u32>, value, has_scratch| {
            let (mut workspace, mut kept) = (q.scratch::<u32>(N)?, std::ptr::null_mut());
            let unused = q.scratch::<u32>(N)?;
            // SAFETY: the work touches only `x` and the workspace, which the library finds.
            unsafe {
                q.foreign((&mut workspace,), |raw, (workspace,)| {
                    kept = workspace;
                    other.raw_slow_fill(raw, workspace, value)
                })?;
                // Scratch makes the library plan the node before it has seen the work.
                let planned_early = if has_scratch { &unused } else { &real };
                q.fork(|q| {
                    let options = ForeignOptions::new().key(0);
                    q.foreign_with(options, (x, planned_early), |raw, (x, _)| {
                        other.raw_slow_fill(raw, x, 0)?;
                        raw_copy(raw, x, kept)
                    })
                })?;
            }
            drop(workspace);
            let mut next = q.scratch::<u32>(N)?;
            q.fill(&mut next, 0)
        };
        for (value, has_scratch) in (1..).zip([false, false, true, true]) {
            graphs.run(&0, &stream, |q| step(q, &mut x, value, has_scratch))?;
            assert_eq!(stream.download(&x)?, [value; N]);
            Mode::Captured.run(&mut stream, |q| step(q, &mut x, 10 * value, has_scratch))?;
            assert_eq!(stream.download(&x)?, [10 * value; N]);
        }
        Ok(())
    });
}

/// Launches the kernel `mix`, to add the `N` elements at `source` to `x`.
fn add_from_address(
    mix: &Kernel,
    q: &mut Queue<'_>,
    x: &mut DeviceBuffer<u32>,
    source: *mut u32,
) -> cuda_graph::Result<NodeId> {
    let args = (x, source as usize, 1u32, 0u32, N as u32);
    // SAFETY: the kernel touches only `x` and a buffer that the library finds.
    unsafe { q.launch(mix, LaunchConfig::for_elements(N), args) }
}

#[test]
fn a_kernel_is_ordered_by_a_buffer_whose_address_is_one_of_its_values() {
    test(|rig| {
        let (mix, mut stream, producer) = (rig.module.kernel("mix")?, rig.stream(), rig.stream());
        for mode in Mode::ALL {
            let (mut x, mut source) = (stream.zeroed(N)?, producer.zeroed(N)?);
            rig.slow_fill(&mut producer.queue(), &mut source, 5, SLOW)?;
            mode.run(&mut stream, |q| {
                add_from_address(&mix, q, &mut x, source.as_raw())?;
                q.fork(|q| rig.slow_fill(q, &mut source, 10, SLOW))?;
                add_from_address(&mix, q, &mut x, source.as_raw())
            })?;
            producer.queue().fill(&mut source, 0)?;
            assert_eq!(stream.download(&x)?, [15; N], "{mode:?}");
        }
        Ok(())
    });
}

#[test]
fn a_patch_of_such_a_value_moves_the_hold_to_the_new_buffer() {
    test(|rig| {
        let (mix, stream, pool) = (rig.module.kernel("mix")?, rig.stream(), rig.device.pool()?);
        let (mut x, first) = (stream.zeroed(N)?, stream.upload(&[1u32; N])?);
        let options = GraphOptions::new();
        let (graph, node) = Graph::record_with(&rig.device, options, |q| {
            add_from_address(&mix, q, &mut x, first.as_raw())
        })?;
        let exec = graph.instantiate()?;
        drop((graph, first));
        let (producer, in_use) = (rig.stream(), pool.stats()?.in_use);
        for (value, sets_all) in [(10, false), (100, true)] {
            exec.launch(&stream)?;
            let mut next = producer.alloc::<u32>(N)?;
            rig.slow_fill(&mut producer.queue(), &mut next, value, SLOW)?;
            let address = next.as_raw() as usize;
            // SAFETY: as in `add_from_address`.
            unsafe {
                if sets_all {
                    exec.set_args(node, (&mut x, address, 1u32, 0u32, N as u32))
                } else {
                    exec.set_arg(node, 1, address)
                }
            }?;
            drop(next);
            assert_eq!(pool.stats()?.in_use, in_use);
        }
        exec.launch(&stream)?;
        assert_eq!(stream.download(&x)?, [111; N]);
        Ok(())
    });
}

/// Launches a kernel that adds the elements at `source`, which it is given as a number, to `x`.
fn add_from(
    rig: &Rig,
    q: &mut Queue<'_>,
    x: &mut DeviceBuffer<u32>,
    source: *const u32,
) -> Result<NodeId> {
    let args = (x, source.addr(), 1u32, 0u32, N as u32);
    // SAFETY: the kernel touches only `x` and the source, which the library finds.
    unsafe {
        q.launch(
            &rig.module.kernel("mix")?,
            LaunchConfig::for_elements(N),
            args,
        )
    }
}

#[test]
fn a_buffer_that_is_dropped_before_the_nodes_have_been_read_is_kept() {
    test(|rig| {
        let (mut stream, side) = (rig.stream(), rig.stream());
        let (mut x, weights) = (side.zeroed::<u32>(N)?, side.upload(&[5u32; N])?);
        let (address, session) = (weights.as_raw(), stream.begin_capture()?);
        // SAFETY: both addresses are of buffers of `N` elements.
        unsafe { raw_copy(session.as_raw(), x.as_raw(), address) }?;
        drop(weights);
        let (graph, _next) = (session.end()?, side.upload(&[9u32; N])?);
        run_once(&graph, &side)?;
        assert_eq!(side.download(&x)?, [5; N]);

        for (mode, value) in GRAPHS.into_iter().zip(1..) {
            let staging = PinnedBuffer::from_slice(&rig.device, &[value; N])?;
            let (address, mut next) = (staging.read()?.as_ptr(), None);
            mode.run(&mut stream, |q| {
                // SAFETY: the copy writes `x`, and the library finds its source.
                unsafe {
                    q.foreign((&mut x,), move |raw, (x,)| {
                        let _staging = staging;
                        raw_copy(raw, x, address)
                    })
                }?;
                PinnedBuffer::from_slice(&rig.device, &[9u32; N]).map(|buffer| next = Some(buffer))
            })?;
            assert_eq!(stream.download(&x)?, [value; N], "{mode:?}");
        }
        Ok(())
    });
}

#[test]
fn a_kernel_is_ordered_by_scratch_whose_address_came_from_foreign_work() {
    test(|rig| {
        let (other, mut stream) = (Other::new(rig)?, rig.stream());
        for (mode, value) in Mode::ALL.into_iter().zip(1..) {
            let mut x = stream.zeroed::<u32>(N)?;
            mode.run(&mut stream, |q| {
                let (mut scratch, mut address) = (q.scratch::<u32>(N)?, std::ptr::null_mut());
                // SAFETY: the kernel writes only the scratch.
                unsafe {
                    q.foreign((&mut scratch,), |raw, (scratch,)| {
                        address = scratch;
                        other.raw_slow_fill(raw, scratch, value)
                    })
                }?;
                add_from(rig, q, &mut x, address)
            })?;
            assert_eq!(stream.download(&x)?, [value; N], "{mode:?}");
        }
        Ok(())
    });
}

#[test]
fn a_buffer_that_is_passed_both_ways_counts_as_written_and_cannot_be_rebound() {
    test(|rig| {
        let (mix, stream, side) = (rig.module.kernel("mix")?, rig.stream(), rig.stream());
        let (x, mut y) = (stream.upload(&[1u32; N])?, stream.zeroed::<u32>(N)?);
        let args = (x.as_raw().addr(), &x, 1u32, 0u32, N as u32);
        // SAFETY: the kernel touches only `x`, which the library takes to be written.
        let double =
            |q: &mut Queue<'_>| unsafe { q.launch(&mix, LaunchConfig::for_elements(N), args) };
        rig.device.synchronize()?;
        rig.slow_fill(&mut stream.queue(), &mut y, 0, SLOW)?;
        double(&mut stream.queue())?;
        assert_eq!(side.download(&x)?, [2; N]);
        let exec = Graph::record(&rig.device, double)?.instantiate()?;
        fails(
            exec.rebind(&x, &mut y),
            ErrorKind::Refused,
            "cannot change it",
        );
        Ok(())
    });
}

#[test]
fn a_growing_buffer_is_found_where_it_has_no_memory_yet() {
    test(|rig| {
        let (other, stream, side) = (Other::new(rig)?, rig.stream(), rig.stream());
        let mut x = stream.zeroed::<u32>(N)?;
        let mut cache = GrowingBuffer::<u32>::new(rig.device.pool()?, N)?;
        let address = cache.as_raw();
        let graph = Graph::record(&rig.device, |q| add_weights(&other, q, &mut x, address))?;
        let exec = graph.instantiate()?;
        cache.grow_to(N)?;
        rig.slow_fill(&mut side.queue(), &mut cache, 5, SLOW)?;
        exec.launch(&stream)?;
        assert_eq!(stream.download(&x)?, [5; N]);

        cache.sleep(Contents::Keep)?;
        let kernel = Graph::record(&rig.device, |q| add_weights(&other, q, &mut x, address));
        fails(kernel, ErrorKind::Asleep, "wake it first");
        // SAFETY: the copy writes `x`, and the library finds its source.
        let copy = Graph::record(&rig.device, |q| unsafe {
            q.foreign((&mut x,), |raw, (x,)| raw_copy(raw, x, address))
        });
        fails(copy, ErrorKind::Asleep, "wake it first");
        Ok(())
    });
}

#[test]
fn a_run_notices_that_an_unchanged_address_has_become_a_buffer() {
    test(|rig| {
        let (stream, side, memory) = (rig.stream(), rig.stream(), RawMemory::filled(0)?);
        let (graphs, mut x) = (
            GraphManager::<u8>::new(&rig.device)?,
            stream.zeroed::<u32>(N)?,
        );
        graphs.run(&0, &stream, |q| add_from(rig, q, &mut x, memory.ptr()))?;
        stream.synchronize()?;
        // SAFETY: the memory has `N` elements, and its owner keeps it.
        let mut wrapped =
            unsafe { DeviceBuffer::from_raw(&rig.device, memory.ptr(), N, memory.clone()) }?;
        rig.slow_fill(&mut side.queue(), &mut wrapped, 5, SLOW)?;
        graphs.run(&0, &stream, |q| add_from(rig, q, &mut x, memory.ptr()))?;
        assert_eq!(stream.download(&x)?, [5; N]);
        Ok(())
    });
}
