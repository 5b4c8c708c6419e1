//! What a graph points at lives as long as it is needed, and no longer.

use std::time::Instant;

use cuda_graph::prelude::*;
use cuda_graph::{PoolOptions, Result};

use crate::rig::{Rig, release_all, test};
use crate::support::*;

fn pools(rig: &Rig) -> [MemoryPool; 2] {
    [true, false]
        .map(|on| MemoryPool::with_options(&rig.device, PoolOptions::new().free_list(on)).unwrap())
}

#[test]
fn a_replay_does_not_overwrite_the_successor_of_a_dropped_buffer() {
    test(|rig| {
        let mut stream = rig.stream();
        for pool in pools(rig) {
            let mut victim = pool.alloc::<u32>(&stream, 256)?;
            let exec = stream
                .capture(|q| q.fill(&mut victim, 0xdead))?
                .instantiate()?;
            let last = exec.clone();
            drop((victim, exec));
            release_all(&rig.device)?;
            let canary = pool.upload(&stream, &[7u32; 256])?;
            last.launch(&stream)?;
            assert_eq!(stream.download(&canary)?, [7; 256]);
            assert_eq!(pool.stats()?.in_use, 2048);
            drop(last);
            rig.device.collect()?;
            assert_eq!(pool.stats()?.in_use, 1024);
        }
        Ok(())
    });
}

#[test]
fn a_recorded_upload_keeps_the_bytes_of_a_temporary() {
    test(|rig| {
        let mut stream = rig.stream();
        for len in [3, MIB] {
            let mut x = stream.alloc::<u16>(len)?;
            let captured = stream.capture(|q| q.upload(&vec![1; len], &mut x))?;
            let recorded = Graph::record(&rig.device, |q| q.upload(&vec![2; len], &mut x))?;
            for _ in 0..4 {
                stream.queue().upload(&vec![9; len], &mut x)?;
                drop(PinnedBuffer::from_slice(&rig.device, &vec![9u16; len])?);
            }
            for (graph, value) in [(&captured, 1), (&recorded, 2), (&captured, 1)] {
                run_once(graph, &stream)?;
                assert!(stream.download(&x)? == vec![value; len]);
            }
        }
        Ok(())
    });
}

fn scribble_on_pinned_memory(rig: &Rig) -> Result<Vec<PinnedBuffer<u32>>> {
    (0..100)
        .map(|_| PinnedBuffer::from_slice(&rig.device, &[9, 9]))
        .collect()
}

#[test]
fn a_graph_keeps_a_dropped_pinned_source() {
    test(|rig| {
        let mut stream = rig.stream();
        let (source, mut x) = (
            PinnedBuffer::from_slice(&rig.device, &[1u32, 2])?,
            stream.alloc(2)?,
        );
        let exec = stream.capture(|q| q.copy(&source, &mut x))?.instantiate()?;
        drop(source);
        rig.device.collect()?;
        let _others = scribble_on_pinned_memory(rig)?;
        exec.launch(&stream)?;
        assert_eq!(stream.download(&x)?, [1, 2]);
        Ok(())
    });
}

#[test]
fn a_pending_copy_keeps_a_dropped_pinned_source() {
    test(|rig| {
        let stream = rig.stream();
        let (source, mut x) = (
            PinnedBuffer::from_slice(&rig.device, &[1u32, 2])?,
            stream.alloc(2)?,
        );
        rig.slow_fill(&mut stream.queue(), &mut x, 0, SLOW)?;
        stream.queue().copy(&source, &mut x)?;
        drop(source);
        let _others = scribble_on_pinned_memory(rig)?;
        assert_eq!(stream.download(&x)?, [1, 2]);
        Ok(())
    });
}

#[test]
fn a_launch_outlives_its_module_graph_and_exec() {
    let routes: [fn(Graph) -> Result<GraphExec>; 3] = [
        |graph| graph.instantiate(),
        |graph| graph.clone().instantiate(),
        |graph| Graph::record(&graph.device(), |q| q.child(&graph))?.instantiate(),
    ];
    test(|rig| {
        let mut stream = rig.stream();
        for route in routes {
            let (own, mut x) = (Rig::new(&rig.device)?, stream.upload(&[1, 2])?);
            let mut hidden = stream.alloc(2)?;
            let exec = route(stream.capture(|q| {
                own.slow_fill(q, &mut hidden, 5, SLOW)?;
                own.mix(q, &mut x, &hidden, 10, 0)
            })?)?;
            drop((own, hidden));
            release_all(&rig.device)?;
            exec.launch(&stream)?;
            drop(exec);
            rig.device.trim()?;
            assert_eq!(stream.download(&x)?, [15, 25]);
        }
        Ok(())
    });
}

#[test]
fn a_slow_write_on_another_stream_does_not_reach_the_next_buffer() {
    test(|rig| {
        let (a, mut b) = (rig.stream(), rig.stream());
        for pool in pools(rig) {
            for in_a_graph in [false, true] {
                let mut victim = pool.alloc(&a, 256)?;
                let mut write = |q: &mut Queue<'_>| rig.slow_fill(q, &mut victim, 0xdead, SLOW);
                if in_a_graph {
                    run_once(&b.capture(write)?, &b)?;
                } else {
                    write(&mut b.queue())?;
                }
                drop(victim);
                let canary = pool.upload(&a, &[7u32; 256])?;
                rig.device.synchronize()?;
                assert_eq!(a.download(&canary)?, [7; 256]);
            }
        }
        Ok(())
    });
}

#[test]
fn a_buffer_outlives_its_pool_and_its_stream() {
    test(|rig| {
        let (pool, stream) = (MemoryPool::new(&rig.device)?, rig.stream());
        let mut x = pool.alloc(&stream, 2)?;
        rig.slow_fill(&mut stream.queue(), &mut x, 4, SLOW)?;
        drop((pool, stream));
        rig.device.trim()?;
        assert_eq!(rig.stream().download(&x)?, [4, 4]);
        Ok(())
    });
}

#[test]
fn closures_and_kept_values_go_with_the_last_launch() {
    test(|rig| {
        let (mut stream, closure, kept) = (rig.stream(), Flag::default(), Flag::default());
        let (witness, event) = (closure.on_drop(), Event::new(&rig.device)?);
        let graph = stream.capture(move |q| {
            q.record_event(&event)?;
            q.host((), move |()| _ = std::hint::black_box(&witness))
        })?;
        let parent = stream.capture(|q| {
            q.keep_alive(kept.on_drop());
            q.child(&graph)
        })?;
        let exec = parent.instantiate()?;
        exec.launch(&stream)?;
        stream.synchronize()?;
        let gate = Gate::hold(&stream)?;
        exec.launch(&stream)?;
        drop((graph, parent, exec));
        assert!(!closure.is_raised() && !kept.is_raised());
        gate.open();
        stream.synchronize()?;
        rig.device.collect()?;
        assert!(closure.is_raised() && kept.is_raised());
        Ok(())
    });
}

#[test]
fn a_released_graph_keeps_its_buffers_and_can_be_adopted_again() {
    test(|rig| {
        let mut stream = rig.stream();
        let (source, mut x) = (stream.upload(&[3u32])?, stream.zeroed(1)?);
        let raw = stream
            .capture(|q| rig.mix(q, &mut x, &source, 1, 0))?
            .into_raw()?;
        drop(source);
        release_all(&rig.device)?;
        let successor = stream.upload(&[100u32])?;
        // SAFETY: the graph is ours, writes only `x`, and keeps its source alive by itself.
        let (copy, adopted) = unsafe {
            (
                Graph::copy_of_raw(&rig.device, raw, (&mut x,))?,
                Graph::from_raw(&rig.device, raw, (&mut x,))?,
            )
        };
        assert!(adopted.as_raw() == raw && copy.as_raw() != raw);
        run_once(&copy, &stream)?;
        run_once(&adopted, &rig.stream())?;
        assert_eq!(stream.download(&x)?, [6]);
        drop((copy, adopted, x, successor));
        // CUDA says when it has finished with a released graph, from a thread of its own.
        let deadline = Instant::now() + PATIENCE;
        while rig.device.pool()?.stats()?.in_use > 0 {
            assert!(Instant::now() < deadline, "the buffers never came back");
            assert!(cuda_graph_sim::take_violations().is_empty());
            release_all(&rig.device)?;
        }
        Ok(())
    });
}

#[test]
fn releases_that_block_wait_for_collect() {
    test(|rig| {
        let module = Rig::new(&rig.device)?;
        let dropped = calls(|| {
            drop(module);
            assert_usable(rig, &mut rig.stream())
        });
        assert_eq!(
            count(&dropped, "cudaLibraryUnload") + count(&dropped, "cudaFreeHost"),
            0
        );
        rig.device.synchronize()?;
        assert_eq!(
            count(&calls(|| rig.device.collect()), "cudaLibraryUnload"),
            1
        );
        assert_eq!(
            count(&calls(|| rig.device.collect()), "cudaLibraryUnload"),
            0
        );
        Ok(())
    });
}

#[test]
fn soak_modules_do_not_pile_up_without_collect() {
    const IDLE: &str =
        ".version 7.0\n.target sm_75\n.address_size 64\n.visible .entry idle() { ret; }";
    test(|rig| {
        // SAFETY: the image is valid PTX.
        let load = |_| unsafe { Module::load(&rig.device, IDLE) }.map(drop);
        let log = calls(|| (0..100).try_for_each(load));
        assert!(count(&log, "cudaLibraryLoadData") - count(&log, "cudaLibraryUnload") <= 64);
        Ok(())
    });
}
