//! What an audit finds, and the check of outside allocations before a launch.

use cuda_graph::prelude::*;
use cuda_graph::{
    ErrorKind, ExecOptions, FindingKind as Kind, GraphOptions, ManagerOptions, Result,
};
use cuda_graph_sim::log_calls;

use crate::rig::{Rig, release_all, test};
use crate::support::other::{
    BYTES, N, Other, RawMemory, RawStream, add_weights, allocate, call, raw_copy, upload_pageable,
};
use crate::support::{count, fails, on_another_thread};

/// The kind, the count and the bytes of each finding.
fn summary(graph: &Graph) -> Result<Vec<(Kind, usize, usize)>> {
    let findings = graph.audit()?.findings.into_iter();
    Ok(findings
        .map(|one| (one.kind, one.count, one.bytes))
        .collect())
}

/// The same work recorded, captured, as a child of a child, and as a conditional's body.
fn every_way(
    rig: &Rig,
    mut work: impl FnMut(&mut Queue<'_>) -> Result<NodeId>,
) -> Result<[Graph; 4]> {
    let mut stream = rig.stream();
    let yes = stream.upload(&[1u32])?;
    let (recorded, captured) = (
        Graph::record(&rig.device, &mut work)?,
        stream.capture(&mut work)?,
    );
    let parent = Graph::record(&rig.device, |q| q.child(&captured))?;
    let grandparent = Graph::record(&rig.device, |q| q.child(&parent))?;
    let in_body = stream.capture(|q| q.if_then(&yes, work))?;
    Ok([recorded, captured, grandparent, in_body])
}

fn checked() -> ExecOptions {
    ExecOptions::new().check_allocations(true)
}

#[test]
fn the_librarys_own_work_and_declared_buffers_give_nothing_to_fear() {
    test(|rig| {
        let (other, mut stream) = (Other::new(rig)?, rig.stream());
        let (mut x, pinned) = (stream.zeroed(N)?, PinnedBuffer::<u32>::new(&rig.device, N)?);
        let own = Graph::record(&rig.device, |q| rig.add(q, &mut x, 1))?;
        assert_eq!(summary(&own)?, []);
        assert!(own.audit()?.to_string().contains("found nothing"));
        let foreign = stream.capture(|q| {
            let mut scratch = q.scratch(N)?;
            // SAFETY: the copy touches only the two buffers.
            unsafe {
                q.foreign((&mut scratch, &pinned), |raw, (to, from)| {
                    raw_copy(raw, to, from)
                })
            }?;
            other.mix(q, &mut x, &scratch, 1)
        })?;
        assert_eq!(summary(&foreign)?, [(Kind::Unseen, 1, 0)]);
        assert!(foreign.audit()?.to_string().contains("cannot see"));
        Ok(())
    });
}

#[test]
fn a_pageable_copy_is_named_with_its_cure_even_under_a_condition() {
    test(|rig| {
        let (mut x, values) = (rig.stream().zeroed(N)?, [1; N]);
        for graph in every_way(rig, |q| upload_pageable(q, &mut x, &values))? {
            assert_eq!(summary(&graph)?, [(Kind::PageableCopy, 1, BYTES)]);
            let text = graph.audit()?.to_string();
            assert!(
                text.contains("pageable") && text.contains("PinnedBuffer"),
                "{text}"
            );
        }
        Ok(())
    });
}

#[test]
fn a_finding_names_the_call_that_made_the_node() {
    test(|rig| {
        let (other, mut stream) = (Other::new(rig)?, rig.stream());
        let (mut x, mut on_host) = (stream.zeroed(N)?, [0; N]);
        let (graph, download) = stream.capture_with(GraphOptions::new(), |q| {
            other.slow_fill(q, &mut x, 1)?;
            // SAFETY: the graph is never launched.
            let download = unsafe {
                let options = cuda_graph::ForeignOptions::new().allow_pageable(true);
                q.foreign_with(options, (&mut x,), |raw, (x,)| {
                    raw_copy(raw, on_host.as_mut_ptr(), x)?;
                    other.raw_mix(raw, x, x, 1)
                })
            }?;
            other.slow_fill(q, &mut x, 2).map(|_| download)
        })?;
        assert_eq!(
            graph.audit()?.find(Kind::PageableCopy).unwrap().nodes,
            [download]
        );
        Ok(())
    });
}

#[test]
fn outside_allocations_count_once_and_show_as_freed_under_a_condition_too() {
    test(|rig| {
        let (other, mut x) = (Other::new(rig)?, rig.stream().zeroed(N)?);
        let (kept, dropped) = (RawMemory::new()?, RawMemory::new()?);
        let graphs = every_way(rig, |q| {
            add_weights(&other, q, &mut x, kept.ptr())?;
            add_weights(&other, q, &mut x, dropped.ptr())?;
            add_weights(&other, q, &mut x, kept.ptr())
        })?;
        let unseen = (Kind::Unseen, 3, 0);
        for graph in &graphs {
            assert_eq!(
                summary(graph)?,
                [(Kind::OutsideAllocation, 2, 2 * BYTES), unseen]
            );
        }
        drop(dropped);
        // On a GPU this takes the address that was just freed.
        let _successor = RawMemory::new()?;
        for graph in &graphs {
            let [freed, live] = [Kind::FreedAllocation, Kind::OutsideAllocation];
            assert_eq!(
                summary(graph)?,
                [(freed, 1, BYTES), (live, 1, BYTES), unseen]
            );
        }
        Ok(())
    });
}

#[test]
fn raw_calls_are_undeclared_in_a_capture_and_vouched_for_in_an_adopted_graph() {
    test(|rig| {
        let (other, mut stream, weights) = (Other::new(rig)?, rig.stream(), RawMemory::new()?);
        let mut x = stream.zeroed(N)?;
        let address = x.as_raw();
        // SAFETY: the graphs declare `x`, and are never launched.
        let raw_call = |raw| unsafe { other.raw_mix(raw, address, weights.ptr(), 1) };
        let mut session = stream.begin_capture()?;
        raw_call(session.as_raw())?;
        other.slow_fill(&mut session.queue(), &mut x, 1)?;
        raw_call(session.as_raw())?;
        let outside = (Kind::OutsideAllocation, 1, BYTES);
        assert_eq!(
            summary(&session.end()?)?,
            [(Kind::UndeclaredNode, 2, 0), outside, (Kind::Unseen, 3, 0)]
        );

        let theirs = RawStream::new()?;
        let raw = theirs.capture(|| raw_call(theirs.0))?;
        // SAFETY: the graph is ours, and is never launched.
        let adopted = unsafe { Graph::from_raw(&rig.device, raw, (&mut x,)) }?;
        assert_eq!(summary(&adopted)?, [outside, (Kind::Unseen, 1, 0)]);
        Ok(())
    });
}

#[test]
fn allocation_nodes_have_a_size_and_those_that_outlive_the_graph_are_found() {
    test(|rig| {
        let mut stream = rig.stream();
        let tidy = stream.capture(|q| allocate(q, 4096, true))?;
        assert_eq!(
            (summary(&tidy)?, tidy.memory().allocation_nodes),
            (vec![], 4096)
        );
        let graphs = GraphManager::<u8>::new(&rig.device)?;
        let exec = graphs.insert(&0, &tidy)?;
        assert_eq!(exec.stats()?.memory.allocation_nodes, 4096);
        assert_eq!(graphs.stats()?.memory.allocation_nodes, 4096);

        let leaky = stream.capture(|q| {
            allocate(q, 1024, false)?;
            allocate(q, 4096, true)
        })?;
        assert_eq!(summary(&leaky)?, [(Kind::UnfreedAllocation, 1, 1024)]);
        assert_eq!(leaky.memory().allocation_nodes, 1024 + 4096);
        assert!(leaky.audit()?.to_string().contains("caller_frees"));
        Ok(())
    });
}

#[test]
fn what_a_launch_leaves_is_freed_once_by_its_named_owner_in_either_order() {
    test(|rig| {
        let mut stream = rig.stream();
        for (caller_frees, caller_first) in [(true, true), (true, false), (false, true)] {
            let (graph, (_, address)) =
                stream.capture_with(GraphOptions::new(), |q| allocate(q, 4096, false))?;
            let options = ExecOptions::new()
                .auto_free(true)
                .caller_frees(caller_frees);
            let exec = graph.instantiate_with(options)?;
            (0..2).try_for_each(|_| exec.launch(&stream))?;
            let mut ours = Some((graph, exec));
            if !caller_first {
                ours = None;
                release_all(&rig.device)?;
            }
            // SAFETY: the last launch on this stream allocated it.
            unsafe { call!(cudaFreeAsync(address, stream.as_raw())) }?;
            drop(ours);
            stream.synchronize()?;
            release_all(&rig.device)?;
        }
        Ok(())
    });
}

#[test]
fn a_checked_exec_counts_what_was_freed_and_launches_nothing() {
    test(|rig| {
        let (other, stream) = (Other::new(rig)?, rig.stream());
        let mut x = stream.zeroed(N)?;
        let mut model = (1..=3).map(RawMemory::filled).collect::<Result<Vec<_>>>()?;
        let graph = Graph::record(&rig.device, |q| {
            (model.iter()).try_for_each(|one| add_weights(&other, q, &mut x, one.ptr()).map(drop))
        })?;
        let exec = graph.instantiate_with(checked())?;
        exec.launch(&stream)?;
        on_another_thread(|| exec.launch(&stream))?;
        assert_eq!(stream.download(&x)?, [12; N]);

        model.truncate(1);
        let _successors = (RawMemory::new()?, RawMemory::new()?);
        let cause = "2 freed allocations (32 bytes, first at node 1)";
        let error = fails(exec.launch(&stream), ErrorKind::Check, cause);
        assert_eq!(error.node().map(NodeId::index), Some(1));
        fails(
            on_another_thread(|| exec.launch(&stream)),
            ErrorKind::Check,
            cause,
        );
        fails(exec.profile(&stream), ErrorKind::Check, cause);
        fails(graph.instantiate_with(checked()), ErrorKind::Check, cause);
        assert_eq!(
            (exec.launch_count(), stream.download(&x)?),
            (2, vec![12; N])
        );
        Ok(())
    });
}

#[test]
fn the_check_follows_updates_and_a_managers_runs() {
    test(|rig| {
        let (other, mut stream) = (Other::new(rig)?, rig.stream());
        let mut x = stream.zeroed(N)?;
        let graphs =
            GraphManager::<u8>::with_options(&rig.device, ManagerOptions::new().exec(checked()))?;
        let mut weights = RawMemory::filled(1)?;
        let first = stream.capture(|q| add_weights(&other, q, &mut x, weights.ptr()))?;
        let exec = first.instantiate_with(checked())?;
        for value in [10, 100] {
            weights = RawMemory::filled(value)?;
            graphs.run(&0, &stream, |q| {
                add_weights(&other, q, &mut x, weights.ptr())
            })?;
            exec.update(&stream.capture(|q| add_weights(&other, q, &mut x, weights.ptr()))?)?;
            exec.launch(&stream)?;
            stream.synchronize()?;
        }
        drop(weights);
        fails(
            exec.launch(&stream),
            ErrorKind::Check,
            "1 freed allocation ",
        );
        fails(
            graphs.launch(&0, &stream),
            ErrorKind::Check,
            "1 freed allocation ",
        );
        assert_eq!(stream.download(&x)?, [220; N]);
        Ok(())
    });
}

#[test]
fn reading_a_capture_takes_the_same_calls_for_each_foreign_call_however_many_there_are() {
    test(|rig| {
        let (other, mut stream) = (Other::new(rig)?, rig.stream());
        let (mut x, y) = (stream.zeroed(N)?, stream.zeroed(N)?);
        let mut calls = |len: u32| {
            let (graph, calls) = log_calls(|| {
                stream.capture(|q| (0..len).try_for_each(|a| other.mix(q, &mut x, &y, a).map(drop)))
            });
            graph.map(|_| (calls.len(), count(&calls, "cudaGraphGetNodes")))
        };
        let (few, many) = (calls(100)?, calls(1000)?);
        assert!(many.0 <= 10 * few.0, "{few:?} {many:?}");
        assert_eq!(few.1, many.1, "listing a graph is slow in a large one");
        Ok(())
    });
}
