//! Work that is given one of the library's buffers by its address, and does not declare it.

use cuda_graph::prelude::*;
use cuda_graph::{ForeignOptions, GraphOptions, ImportOptions, ManagerOptions, Outcome};

use crate::basics::support::{SLOW, run_once};
use crate::foreign::other::{GRAPHS, N, Other, RawStream, add_weights, raw_copy};
use crate::rig::{Mode, test};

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
