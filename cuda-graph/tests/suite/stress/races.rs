//! Guards, launches, patches and eager writes race, with no lock of the test's own between them.
//!
//! The work is additions, so a missing wait loses one on a GPU and is a race on the simulator.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, Barrier};
use std::thread;
use std::time::Duration;

use cuda_graph::prelude::*;
use cuda_graph::{ErrorKind, Result, sys};

use super::test_with_deadline;
use crate::rig::{Rig, swap_shared};

const LEN: usize = 64;
/// How often each thread's work must be accepted.
const TURNS: u32 = 150;

/// One turn of a thread, on its stream.
type Turn<'a> = &'a (dyn Fn(&Stream) -> Result<()> + Sync);

/// Gives each of `turns` a thread, and repeats `meanwhile` on this one until all have had theirs.
/// Work that a guard refuses is tried again.
fn race(rig: &Rig, turns: &[Turn<'_>], mut meanwhile: impl FnMut() -> Result<()>) -> Result<()> {
    let start = Barrier::new(turns.len() + 1);
    let pause = || thread::sleep(Duration::from_micros(50));
    let take_turns = |turn: Turn<'_>| {
        let streams = [rig.stream(), rig.stream()];
        start.wait();
        for number in 0..TURNS {
            // Mostly the same stream, on which a launch checks only what is dirty.
            while let Err(error) = turn(&streams[usize::from(number % 16 == 15)]) {
                assert_eq!(error.kind(), ErrorKind::Busy, "{error}");
                pause();
            }
            if number % 4 == 0 {
                pause();
            }
        }
    };
    thread::scope(|scope| {
        let threads: Vec<_> = turns
            .iter()
            .map(|&turn| scope.spawn(move || take_turns(turn)))
            .collect();
        start.wait();
        loop {
            meanwhile()?;
            if threads.iter().all(|thread| thread.is_finished()) {
                return Ok(());
            }
            pause();
        }
    })
}

/// The one value that all of `values` hold, read anew from memory.
#[track_caller]
fn uniform(values: &[u32]) -> u32 {
    // SAFETY: a reference is valid for reads.
    let read: Vec<_> = values
        .iter()
        .map(|value| unsafe { std::ptr::read_volatile(value) })
        .collect();
    assert!(read.iter().all(|&value| value == read[0]), "torn: {read:?}");
    read[0]
}

#[test]
fn nothing_writes_under_a_read_guard_or_is_missed_by_it() {
    test_with_deadline(|rig| {
        let (mut a, b) = (
            PinnedBuffer::new(&rig.device, LEN)?,
            PinnedBuffer::new(&rig.device, LEN)?,
        );
        let graph = Graph::record(&rig.device, |q| rig.add(q, &mut a, 1))?;
        let (steady, patched, own) = (graph.instantiate()?, graph.instantiate()?, rig.stream());
        let accepted = AtomicU32::new(0);
        let count = |()| _ = accepted.fetch_add(1, SeqCst);
        let turns: [Turn<'_>; 4] = [
            &|stream| steady.launch(stream).map(count),
            &|stream| patched.launch(stream).map(count),
            &|stream| {
                swap_shared(&patched, &a, &b)
                    .and_then(|()| patched.launch(stream))
                    .map(count)
            },
            &|stream| stream.queue().child(&graph).map(drop).map(count),
        ];
        race(rig, &turns, || {
            let issued = accepted.load(SeqCst);
            let first = a.read()?;
            let before = uniform(&first);
            assert_eq!(steady.launch(&own).unwrap_err().kind(), ErrorKind::Busy);
            // Whatever slipped past the guard runs now.
            rig.device.synchronize()?;
            assert!(
                before + uniform(&b.read()?) >= issued,
                "a guard did not wait"
            );
            assert_eq!(uniform(&first), before, "work wrote under a guard");
            Ok(())
        })?;
        assert_eq!(uniform(&a.read()?) + uniform(&b.read()?), 4 * TURNS);
        Ok(())
    });
}

#[test]
fn nothing_reads_under_a_write_guard() {
    test_with_deadline(|rig| {
        let mut input = PinnedBuffer::<u32>::new(&rig.device, LEN)?;
        let runs = Arc::new(AtomicU32::new(0));
        let reading = |through_the_device: bool| {
            let (runs, mut copy) = (runs.clone(), PinnedBuffer::new(&rig.device, LEN)?);
            Graph::record(&rig.device, |q| {
                if through_the_device {
                    q.copy(&input, &mut copy)?;
                }
                let source = if through_the_device { &copy } else { &input };
                q.host((source,), move |(values,): (&[u32],)| {
                    uniform(values);
                    runs.fetch_add(1, SeqCst);
                })
            })
        };
        let graphs = [reading(true)?, reading(true)?, reading(false)?];
        let (steady, updated) = (graphs[0].instantiate()?, graphs[1].instantiate()?);
        let flips = AtomicU32::new(0);
        let turns: [Turn<'_>; 3] = [
            &|stream| steady.launch(stream),
            &|stream| {
                updated.update_or_rebuild(&graphs[flips.fetch_add(1, SeqCst) as usize % 3])?;
                updated.launch(stream)
            },
            &|stream| stream.queue().child(&graphs[2]).map(drop),
        ];
        race(rig, &turns, || {
            let mut guard = input.write()?;
            let next = uniform(&guard) + 1;
            guard[..LEN / 2].fill(next);
            rig.device.synchronize()?;
            guard[LEN / 2..].fill(next);
            Ok(())
        })?;
        rig.device.synchronize()?;
        assert_eq!(runs.load(SeqCst), 3 * TURNS);
        Ok(())
    });
}

#[test]
fn no_addition_is_lost_between_execs_patches_and_eager_writes() {
    test_with_deadline(|rig| {
        let own = rig.stream();
        let (mut a, b) = (own.zeroed(LEN)?, own.zeroed(LEN)?);
        let (ones, nothing) = (own.upload(&[1; LEN])?, own.zeroed(LEN)?);
        let graph = Graph::record(&rig.device, |q| rig.mix(q, &mut a, &ones, 1, 0))?;
        let (steady, patched) = (graph.instantiate()?, graph.instantiate()?);
        let graphs = GraphManager::<u8>::new(&rig.device)?;
        let add_eagerly = |stream: &Stream| {
            // SAFETY: it is device memory, which no host slice can overlap.
            let mut a = unsafe { a.view(..)?.assume_mut() };
            rig.mix(&mut stream.queue(), &mut a, &nothing, 1, 1)
                .map(drop)
        };
        let add = rig.module.kernel("add_scalar")?;
        // It dawdles between being ordered and being enqueued, which is when others must keep out.
        // SAFETY: as above, and the kernel writes the `LEN` elements of `a` on the given stream.
        let add_slowly = |stream: &Stream| unsafe {
            let slowly = |stream, (address,): (*mut u32,)| {
                thread::sleep(Duration::from_micros(200));
                let (amount, len) = (1u32, LEN as u32);
                let mut args = [
                    &raw const address as *mut _,
                    &raw const amount as *mut _,
                    &raw const len as *mut _,
                ];
                let [grid, block] = [1, len].map(|x| sys::dim3 { x, y: 1, z: 1 });
                let status =
                    sys::cudaLaunchKernel(add.as_raw(), grid, block, args.as_mut_ptr(), 0, stream);
                assert_eq!(status.0, 0);
                Ok(())
            };
            stream
                .queue()
                .foreign((a.view(..)?.assume_mut(),), slowly)
                .map(drop)
        };
        let turns: [Turn<'_>; 5] = [
            &add_slowly,
            &|stream| steady.launch(stream),
            &|stream| patched.launch(stream),
            &|stream| graph.instantiate()?.launch(stream),
            &|stream| graphs.run(&0, stream, |q| q.child(&graph)).map(drop),
        ];
        let (mut seen, mut eager) = (0, 0);
        race(rig, &turns, || {
            swap_shared(&patched, &a, &b)?;
            add_eagerly(&own)?;
            eager += 1;
            if eager % 4 == 0 {
                let now = uniform(&own.download(&a)?);
                assert!(now >= seen + 4, "from {seen} to {now} in four additions");
                seen = now;
            }
            Ok(())
        })?;
        let total = uniform(&own.download(&a)?) + uniform(&own.download(&b)?);
        assert_eq!(total, 5 * TURNS + eager);
        Ok(())
    });
}
