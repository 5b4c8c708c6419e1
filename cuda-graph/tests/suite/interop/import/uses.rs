//! An imported graph does all that a recording does.

use cuda_graph::prelude::*;
use cuda_graph::{
    Arena, Condition, ErrorKind, ExecOptions, FindingKind, GraphOptions, ImportOptions,
    ImportReport, Outcome, Result,
};

use super::library::{LEN, import, import_with, overlapped};
use crate::rig::{Rig, test};
use crate::support::graphs::{assert_fails, count_down, edges_of};
use crate::support::other::{N, RawMemory};

/// `out = 8 * x - 1`.
struct Step {
    x: DeviceBuffer<u32>,
    out: DeviceBuffer<u32>,
    graph: Graph,
    report: ImportReport,
}

fn step(rig: &Rig, stream: &Stream, x: u32) -> Result<Step> {
    let (x, mut out) = (stream.upload(&[x; LEN])?, stream.zeroed(LEN)?);
    let (graph, report) = overlapped(rig, (&mut out, &x), |library, (out, x)| {
        library.two_branches(out, x)
    })?;
    Ok(Step {
        x,
        out,
        graph,
        report,
    })
}

#[test]
fn it_has_the_edges_that_its_data_needs_and_says_what_it_did() {
    test(|rig| {
        let stream = rig.stream();
        let Step {
            out, graph, report, ..
        } = step(rig, &stream, 2)?;
        assert_eq!(
            stream.download(&out)?,
            [0; LEN],
            "nothing runs in an import"
        );
        assert!(!graph.has_allocation_nodes());
        assert_eq!(edges_of(&graph), [(0, 1), (1, 4), (2, 3), (3, 4), (4, 5)]);
        assert_eq!(
            report.to_string(),
            "nodes: 10 to 6; depth: 10 to 4; pointers moved: 12; temporaries: 2 in 1 KiB, of which 1 KiB were live at once"
        );
        graph.instantiate()?.launch(&stream)?;
        assert_eq!(stream.download(&out)?, [15; LEN]);
        Ok(())
    });
}

#[test]
fn each_of_several_execs_is_rebound_with_no_copy() {
    test(|rig| {
        let (stream, other) = (rig.stream(), rig.stream());
        let Step { x, out, graph, .. } = step(rig, &stream, 1)?;
        let (first, second) = (graph.instantiate()?, graph.instantiate()?);
        let (next_x, mut next_out) = (stream.upload(&[10; LEN])?, stream.zeroed(LEN)?);
        second.rebind_input(&x, &next_x)?;
        second.rebind(&out, &mut next_out)?;
        drop((x, next_x, graph));
        first.launch(&stream)?;
        second.launch(&other)?;
        assert_eq!(stream.download(&out)?, [7; LEN]);
        assert_eq!(stream.download(&next_out)?, [79; LEN]);
        Ok(())
    });
}

#[test]
fn a_view_is_rebound_with_its_buffer_and_orders_only_its_own_part() {
    test(|rig| {
        let stream = rig.stream();
        let (x, mut wide) = (stream.upload(&[1; LEN])?, stream.zeroed::<u32>(3 * LEN)?);
        let buffers = (wide.view_mut(3..LEN + 3)?, &x);
        let (graph, _) = import(rig, buffers, |library, (out, x)| {
            library.two_branches(out, x)
        })?;
        let parent = Graph::record(&rig.device, |q| {
            q.child(&graph)?;
            q.fill(&mut wide.view_mut(LEN + 3..)?, 9)
        })?;
        assert_eq!(edges_of(&parent), []);
        let (exec, mut next) = (parent.instantiate()?, stream.zeroed(3 * LEN)?);
        exec.rebind(&wide, &mut next)?;
        exec.launch(&stream)?;
        assert_eq!(
            stream.download(&next)?,
            [&[0; 3][..], &[7; LEN], &[9; 2 * LEN - 3]].concat()
        );
        assert_eq!(stream.download(&wide)?, [0; 3 * LEN]);
        Ok(())
    });
}

#[test]
fn it_is_the_body_of_a_device_loop() {
    test(|rig| {
        let stream = rig.stream();
        let Step {
            mut x, out, graph, ..
        } = step(rig, &stream, 1)?;
        let (mut left, mut passes) = (stream.upload(&[3u32])?, stream.zeroed(1)?);
        stream
            .queue()
            .while_loop(Condition::from(&left), None, |q| {
                q.child(&graph)?;
                q.copy(&out, &mut x)?;
                count_down(rig, q, &mut left, &mut passes)
            })?;
        assert_eq!(stream.download(&out)?, [8 * (8 * 7 - 1) - 1; LEN]);
        Ok(())
    });
}

#[test]
fn a_manager_replays_it_and_patches_around_it() {
    test(|rig| {
        let (stream, graphs) = (rig.stream(), GraphManager::<u8>::new(&rig.device)?);
        let Step {
            mut x, out, graph, ..
        } = step(rig, &stream, 0)?;
        let mut outcomes = Vec::new();
        for value in [1, 1, 2] {
            outcomes.push(graphs.run(&0, &stream, |q| {
                q.fill(&mut x, value)?;
                q.child(&graph)
            })?);
            assert_eq!(stream.download(&out)?, [8 * value - 1; LEN]);
        }
        assert!(
            matches!(outcomes[1..], [Outcome::Unchanged, Outcome::Patched { .. }]),
            "{outcomes:?}"
        );
        Ok(())
    });
}

#[test]
fn its_kernels_are_named_in_the_picture_and_timed_in_a_profile() {
    test(|rig| {
        let stream = rig.stream();
        let Step { out, graph, .. } = step(rig, &stream, 1)?;
        let picture = graph.to_dot()?;
        assert_eq!(
            (
                picture.matches("mix").count(),
                picture.matches("blend").count()
            ),
            (1, 3),
            "{picture}"
        );
        let profile = graph.instantiate()?.profile(&stream)?;
        let names: Vec<_> = profile.nodes.iter().map(|node| &*node.name).collect();
        assert_eq!((names.len(), names[1], names[5]), (6, "mix", "blend"));
        assert_eq!(stream.download(&out)?, [7; LEN]);
        Ok(())
    });
}

#[test]
fn an_exec_is_updated_to_another_import_and_has_an_argument_set() {
    test(|rig| {
        let stream = rig.stream();
        let (first, second) = (step(rig, &stream, 1)?, step(rig, &stream, 2)?);
        let exec = first.graph.instantiate()?;
        exec.update(&second.graph)?;
        exec.launch(&stream)?;
        assert_eq!(stream.download(&second.out)?, [15; LEN]);

        let exec = first.graph.instantiate()?;
        // SAFETY: the factor of `mix` does not change what it touches.
        unsafe { exec.set_arg(first.graph.inspect()?.nodes()[1].id, 2, 12u32) }?;
        exec.launch(&stream)?;
        assert_eq!(stream.download(&first.out)?, [17; LEN]);
        Ok(())
    });
}

#[test]
fn many_layers_at_many_sizes_share_one_arena() {
    const LAYERS: usize = 100;
    test(|rig| {
        let (stream, arena) = (rig.stream(), Arena::new(rig.device.pool()?));
        let options = ImportOptions::new()
            .overlap(true)
            .graph(GraphOptions::new().arena(&arena).scratch_budget(0));
        let mut imported = Vec::new();
        for len in [1000, 10_000, 30_000] {
            let mut out = stream.zeroed::<u32>(len)?;
            let (graph, report) =
                import_with(rig, options.clone(), (&mut out,), |library, (out,)| {
                    // A workspace that begins with a fill follows nothing, so only the budget limits their number.
                    (0..LAYERS).try_for_each(|_| {
                        let workspace = library.alloc(len)?;
                        library.set(workspace, 0, len)?;
                        library.blend(out, workspace, 1, len, 1)?;
                        library.free(workspace)
                    })
                })?;
            assert_eq!(
                (report.temporaries, report.scratch_bytes),
                (LAYERS, report.peak_live_bytes)
            );
            imported.push((graph.instantiate()?, out));
        }
        assert!(arena.bytes() <= 2 << 20, "{}", arena.bytes());
        for (exec, out) in &imported {
            exec.launch(&rig.stream())?;
            assert!(
                stream
                    .download(out)?
                    .iter()
                    .all(|&value| value == LAYERS as u32)
            );
        }
        Ok(())
    });
}

#[test]
fn memory_that_the_closure_holds_is_ordered_audited_and_checked() {
    test(|rig| {
        let (stream, state) = (rig.stream(), RawMemory::filled(1)?);
        let (mut a, mut b) = (stream.zeroed::<u32>(N)?, stream.zeroed::<u32>(N)?);
        let (graph, _) = overlapped(rig, (&mut a, &mut b), |library, (a, b)| {
            library.mix(a, state.ptr(), 0, N)?;
            library.blend(state.ptr(), state.ptr(), 4, N, 0)?;
            library.mix(b, state.ptr(), 0, N)
        })?;
        assert_eq!(edges_of(&graph), [(0, 1), (1, 2)]);
        assert_eq!(
            graph
                .audit()?
                .find(FindingKind::OutsideAllocation)
                .unwrap()
                .count,
            1
        );
        let exec = graph.instantiate_with(ExecOptions::new().check_allocations(true))?;
        exec.launch(&stream)?;
        assert_eq!(
            (stream.download(&a)?, stream.download(&b)?),
            (vec![1; N], vec![5; N])
        );
        drop(state);
        assert_fails(exec.launch(&stream), ErrorKind::Check, "freed allocation");
        Ok(())
    });
}

#[test]
fn imports_keep_their_order_among_foreign_work_unless_they_are_unordered() {
    test(|rig| {
        let stream = rig.stream();
        for (unordered, edges) in [(false, 1), (true, 0)] {
            let options = ImportOptions::new().unordered(unordered);
            let parent = Graph::record(&rig.device, |q| {
                (0..2).try_for_each(|_| {
                    let buffers = (&mut stream.alloc::<u32>(N)?,);
                    let (graph, _) =
                        import_with(rig, options.clone(), buffers, |library, (x,)| {
                            library.set(x, 0, N)
                        })?;
                    q.child(&graph).map(drop)
                })
            })?;
            assert_eq!(edges_of(&parent).len(), edges);
        }
        Ok(())
    });
}

#[test]
fn a_buffer_whose_address_cannot_be_followed_is_ordered_but_not_rebound() {
    test(|rig| {
        let stream = rig.stream();
        let (x, unseen) = (stream.upload(&[3u32; N])?, stream.zeroed::<u32>(N)?);
        let (mut out, real) = (stream.zeroed::<u32>(N)?, x.as_raw());
        let (graph, _) = import(rig, (&mut out, &x, &unseen), |library, (out, ..)| {
            library.mix(out, real, 0, N)
        })?;
        let (exec, other) = (graph.instantiate()?, stream.zeroed(N)?);
        for fixed in [&x, &unseen] {
            assert_fails(
                exec.rebind_input(fixed, &other),
                ErrorKind::Refused,
                "cannot change it",
            );
        }
        let mut x = x;
        rig.slow_fill(&mut rig.stream().queue(), &mut x, 4, 5)?;
        exec.launch(&stream)?;
        assert_eq!(stream.download(&out)?, [4; N]);
        Ok(())
    });
}

#[test]
fn pinned_buffers_are_copied_from_and_to() {
    test(|rig| {
        let stream = rig.stream();
        let (mut x, mut out) = (
            PinnedBuffer::<u32>::new(&rig.device, LEN)?,
            PinnedBuffer::<u32>::new(&rig.device, LEN)?,
        );
        let (graph, _) = import(rig, (&mut out, &x), |library, (out, x)| {
            let staged = library.alloc(LEN)?;
            library.copy(staged, x, LEN)?;
            library.blend(staged, staged, 1, LEN, 0)?;
            library.copy(out, staged, LEN)?;
            library.free(staged)
        })?;
        let exec = graph.instantiate()?;
        for value in [1, 2] {
            x.write()?.fill(value);
            exec.launch(&stream)?;
            assert_eq!(*out.read()?, [2 * value; LEN]);
        }
        Ok(())
    });
}

#[test]
fn the_calls_of_an_import_grow_no_faster_than_the_capture() {
    cuda_graph_sim::Child::simulated(Default::default()).run(|| {
        test(|rig| {
            let stream = rig.stream();
            let (x, mut out) = (stream.zeroed::<u32>(LEN)?, stream.zeroed::<u32>(LEN)?);
            let [small, large] = [50, 500].map(|layers| {
                let layers = |library: super::library::Library<'_>, (out, x)| {
                    (0..layers).try_for_each(|_| library.two_branches(out, x))
                };
                cuda_graph_sim::count_calls(|| drop(import(rig, (&mut out, &x), layers).unwrap())).1
            });
            assert!(large <= 10 * small, "{small} calls, then {large}");
            Ok(())
        })
    });
}
