//! Foreign memory and kept values live as long as the work that uses them, and no longer.

use std::ptr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cuda_graph::prelude::*;
use cuda_graph::{ErrorKind, ForeignOptions, Outcome};
use cuda_graph_sim::log_calls;

use crate::rig::{Mode, test};
use crate::support::Gate;
use crate::support::other::{N, Other, RawMemory, call, made, raw_copy, survives};

#[test]
fn owners_and_kept_values_outlive_running_work() {
    test(|rig| {
        let (other, mut stream, memory) = (Other::new(rig)?, rig.stream(), RawMemory::new()?);
        for mode in Mode::ALL {
            // They own nothing, since a destructor that freed would wait and so hide an early release.
            let (owner, value) = (Arc::new(()), Arc::new(()));
            let watches = [Arc::downgrade(&owner), Arc::downgrade(&value)];
            // SAFETY: the memory outlives all work on it, and each round waits for its own.
            let mut wrapped =
                unsafe { DeviceBuffer::from_raw(&rig.device, memory.ptr(), N, owner) }?;
            let mut out = PinnedBuffer::new(&rig.device, N)?;
            mode.run(&mut stream, |q| {
                q.keep_alive(value);
                other.slow_fill(q, &mut wrapped, 6)?;
                q.copy(&wrapped, &mut out)
            })?;
            drop(wrapped);
            let released = watches.iter().any(|watch| watch.strong_count() == 0);
            // SAFETY: a release says that the copy has finished, so nothing writes `out`.
            assert!(!released || unsafe { out.as_raw().read() } == 6, "{mode:?}");
            assert_eq!(*out.read()?, [6; N], "{mode:?}");
            for watch in &watches {
                assert!(!survives(&rig.device, watch)?, "{mode:?}");
            }
        }
        Ok(())
    });
}

/// As an NCCL communicator needs, whose destructor waits for the graphs that captured it.
#[test]
fn a_kept_value_is_dropped_after_cuda_has_destroyed_the_exec() {
    /// Its drop shows in the log of calls.
    struct Witness;
    impl Drop for Witness {
        fn drop(&mut self) {
            // SAFETY: takes no arguments.
            let _ = unsafe { cuda_graph::sys::cudaPeekAtLastError() };
        }
    }
    test(|rig| {
        let stream = rig.stream();
        let mut x = stream.zeroed(N)?;
        let release_in_passing = || stream.queue().keep_alive(());
        // Each attempt that finds the work running turns the list of what waits.
        for attempts in 0..4 {
            let exec = Graph::record(&rig.device, |q| {
                q.keep_alive(Witness);
                rig.add(q, &mut x, 1)
            })?
            .instantiate()?;
            exec.launch(&stream)?;
            let gate = Gate::hold(&stream)?;
            exec.launch(&stream)?;
            drop(exec);
            (0..attempts).for_each(|_| release_in_passing());
            gate.open();
            stream.synchronize()?;
            let ((), mut calls) = log_calls(release_in_passing);
            let order = ["cudaGraphExecDestroy", "cudaPeekAtLastError"];
            calls.retain(|call| order.contains(call));
            assert_eq!(calls, order, "after {attempts} attempts");
        }
        Ok(())
    });
}

#[test]
fn they_live_until_the_last_graph_parent_and_exec_is_gone() {
    test(|rig| {
        let (other, mut stream) = (&Other::new(rig)?, rig.stream());
        for captured in [false, true] {
            let ((mut wrapped, owner), value) = (RawMemory::buffer(&rig.device)?, Arc::new(()));
            let kept = Arc::downgrade(&value);
            let alive = || {
                cuda_graph::Result::Ok([
                    survives(&rig.device, &owner)?,
                    survives(&rig.device, &kept)?,
                ])
            };
            let work = move |q: &mut Queue<'_>| {
                q.keep_alive(value);
                other.slow_fill(q, &mut wrapped, 1)
            };
            let graph = if captured {
                stream.capture(work)
            } else {
                Graph::record(&rig.device, work)
            }?;
            assert_eq!(alive()?, [true; 2]);
            let parent = Graph::record(&rig.device, |q| q.child(&graph))?;
            drop(graph);
            assert_eq!(alive()?, [true; 2]);
            let exec = parent.instantiate()?;
            drop(parent);
            exec.launch(&stream)?;
            assert_eq!(alive()?, [true; 2]);
            drop(exec);
            assert_eq!(alive()?, [false; 2]);
        }
        Ok(())
    });
}

#[test]
fn skipped_work_keeps_what_its_closure_would_have_used() {
    test(|rig| {
        let (other, stream) = (Other::new(rig)?, rig.stream());
        let (graphs, mut out) = (GraphManager::<u8>::new(&rig.device)?, stream.zeroed(N)?);
        let (mut workspace, mut earlier) = (RawMemory::new()?, Vec::new());
        for replaced in [false, false, true, false, true] {
            if replaced {
                earlier.push(Arc::downgrade(&std::mem::replace(
                    &mut workspace,
                    RawMemory::new()?,
                )));
            }
            let (address, value) = (workspace.ptr(), earlier.len() as u32);
            let outcome = graphs.run(&0, &stream, |q| {
                q.keep_alive(workspace.clone());
                // SAFETY: the calls touch `out` and the kept workspace, which changes with the key.
                unsafe {
                    q.foreign_with(
                        ForeignOptions::new().key(value.into()),
                        (&mut out,),
                        |raw, (out,)| {
                            other.raw_slow_fill(raw, address, value)?;
                            raw_copy(raw, out, address)
                        },
                    )
                }
            })?;
            assert_eq!(matches!(outcome, Outcome::Patched { .. }), replaced);
        }
        assert_eq!(stream.download(&out)?, [2; N]);
        let last = Arc::downgrade(&workspace);
        drop(workspace);
        assert!(survives(&rig.device, &last)?);
        assert!(earlier.iter().all(|old| old.strong_count() == 0));
        drop(graphs);
        assert!(!survives(&rig.device, &last)?);
        Ok(())
    });
}

#[test]
fn a_graph_handed_to_c_keeps_its_buffers_until_c_has_destroyed_everything() {
    test(|rig| {
        let (other, mut stream) = (Other::new(rig)?, rig.stream());
        for (captured, shared) in [(false, false), (false, true), (true, false), (true, true)] {
            let ((mut wrapped, owner), mut out) =
                (RawMemory::buffer(&rig.device)?, stream.zeroed(N)?);
            let work = |q: &mut Queue<'_>| {
                let mut scratch = q.scratch(N)?;
                q.upload(&[1, 2, 3, 4], &mut scratch)?;
                other.slow_fill(q, &mut wrapped, 5)?;
                rig.mix(q, &mut wrapped, &scratch, 10, 0)?;
                q.copy(&wrapped, &mut out)
            };
            let graph = if captured {
                stream.capture(work)
            } else {
                Graph::record(&rig.device, work)
            }?;
            let clone = shared.then(|| graph.clone());
            let raw = graph.into_raw()?;
            assert!(clone.iter().all(|clone| clone.as_raw() != raw));
            drop((clone, wrapped));
            assert!(survives(&rig.device, &owner)?);
            // SAFETY: each handle is live when used and destroyed once, and the device is idle.
            unsafe {
                let exec = made(|exec| call!(cudaGraphInstantiate(exec, raw, 0)))?;
                call!(cudaGraphDestroy(raw))?;
                assert!(survives(&rig.device, &owner)?);
                call!(cudaGraphLaunch(exec, stream.as_raw()))?;
                call!(cudaGraphExecDestroy(exec))?;
            }
            rig.device.collect()?;
            assert_eq!(stream.download(&out)?, [51, 52, 53, 54]);
            // CUDA runs the destructor on a thread of its own, in its own time.
            let start = Instant::now();
            while survives(&rig.device, &owner)? {
                assert!(
                    start.elapsed() < Duration::from_secs(10),
                    "it was never released"
                );
                std::thread::yield_now();
            }
        }
        Ok(())
    });
}

#[test]
fn foreign_memory_is_checked_when_it_is_wrapped() {
    test(|rig| {
        let memory = RawMemory::new()?;
        let misaligned = memory.ptr().wrapping_byte_add(1);
        for (pointer, len) in [
            (ptr::null_mut(), 1),
            (misaligned, 1),
            (memory.ptr(), usize::MAX / 2),
        ] {
            // SAFETY: the buffer is refused, and so never used.
            let refused =
                unsafe { DeviceBuffer::from_raw(&rig.device, pointer, len, memory.clone()) };
            assert_eq!(refused.unwrap_err().kind(), ErrorKind::InvalidArgument);
            assert_eq!(Arc::strong_count(&memory), 1);
        }
        // SAFETY: it has no elements.
        let empty = unsafe { DeviceBuffer::<u32>::from_raw(&rig.device, ptr::null_mut(), 0, ()) }?;
        assert!(rig.stream().download(&empty)?.is_empty());
        Ok(())
    });
}
