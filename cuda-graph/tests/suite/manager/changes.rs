//! What a run costs when a view, a buffer or the size of some scratch changes.

use cuda_graph::prelude::*;
use cuda_graph::{ManagerOptions, Refusal, Result, sys};

use super::{Did, did, manager};
use crate::heap;
use crate::rig::{Rig, test};
use crate::support::{calls, count, ok};

/// The heap allocations of one run in which `middle` changes, with so many nodes around it that do not.
fn allocations(
    rig: &Rig,
    around: usize,
    mut middle: impl FnMut(&mut Queue<'_>, &mut DeviceBuffer<u32>, usize) -> Result<NodeId>,
) -> Result<usize> {
    let (stream, graphs) = (rig.stream(), manager(rig, ManagerOptions::new()));
    let mut x = stream.zeroed(64)?;
    let mut run = |step| {
        heap::measure(|| {
            did(graphs.run(&0, &stream, |q| {
                (0..around).try_for_each(|_| rig.add(q, &mut x, 1).map(drop))?;
                middle(q, &mut x, step)?;
                (0..around).try_for_each(|_| rig.add(q, &mut x, 1).map(drop))
            }))
        })
    };
    for step in 1..8 {
        run(step);
    }
    let (outcome, heap) = run(8);
    assert!(matches!(outcome, Did::Patch(1 | 2)), "{outcome:?}");
    Ok(heap.allocations)
}

#[test]
fn a_view_a_buffer_or_a_size_of_scratch_costs_the_same_in_a_graph_of_any_size() {
    test(|rig| {
        let stream = rig.stream();
        let cache = stream.zeroed::<u32>(64)?;
        let inputs = (0..9)
            .map(|_| stream.zeroed::<u32>(64))
            .collect::<Result<Vec<_>>>()?;
        for around in [50, 500] {
            let view = allocations(rig, around, |q, x, step| {
                rig.mix(q, &mut x.view_mut(..step)?, &cache.view(..step)?, 1, 0)
            })?;
            let buffer = allocations(rig, around, |q, x, step| rig.mix(q, x, &inputs[step], 1, 0))?;
            let scratch = allocations(rig, around, |q, x, step| {
                let mut scores = q.scratch(step)?;
                q.fill(&mut scores, 1)?;
                rig.mix(q, &mut x.view_mut(..step)?, &scores, 1, 0)
            })?;
            assert!(
                view.max(buffer).max(scratch) <= 20,
                "{around}: {view}, {buffer} and {scratch} allocations"
            );
        }
        Ok(())
    });
}

#[test]
fn scratch_that_grows_by_a_row_is_seldom_placed_again() {
    test(|rig| {
        const ROW: usize = 64;
        let (stream, graphs) = (rig.stream(), manager(rig, ManagerOptions::new()));
        let (mut sum, mut placed) = (stream.zeroed(1)?, 0);
        for rows in 1..=400 {
            let outcome = did(graphs.run(&0, &stream, |q| {
                let (mut scores, mut other) = (q.scratch(rows * ROW)?, q.scratch(1)?);
                q.fill(&mut scores, 1)?;
                q.fill(&mut other, 2)?;
                rig.mix(q, &mut sum, &scores.view(rows * ROW - 1..)?, 1, 0)?;
                rig.mix(q, &mut sum, &other, 1, 0)
            }));
            assert!(matches!(outcome, Did::Build | Did::Patch(_)), "{outcome:?}");
            placed += usize::from(outcome != Did::Patch(2));
        }
        assert!(placed < 50, "{placed}");
        assert_eq!(stream.download(&sum)?, [1200]);
        Ok(())
    });
}

#[test]
fn edges_that_come_and_go_cost_one_rebuild_each() {
    test(|rig| {
        let (stream, graphs) = (rig.stream(), manager(rig, ManagerOptions::new()));
        let (mut sources, mut sum) = (stream.zeroed(3)?, stream.zeroed(1)?);
        let outcomes = [2, 0, 1, 2, 0, 1].map(|at| {
            did(graphs.run(&0, &stream, |q| {
                rig.add(q, &mut sources.view_mut(..1)?, 1)?;
                rig.add(q, &mut sources.view_mut(1..2)?, 100)?;
                rig.mix(q, &mut sum, &sources.view(at..=at)?, 1, 0)
            }))
        });
        let (rebuild, patch) = (Did::Rebuild(Refusal::Topology, Some(2)), Did::Patch(1));
        assert_eq!(
            outcomes,
            [Did::Build, rebuild, rebuild, patch, patch, patch]
        );
        assert_eq!(stream.download(&sum)?, [2 + 300 + 5 + 600]);
        Ok(())
    });
}

#[test]
fn an_empty_batch_between_full_ones_is_patched() {
    test(|rig| {
        let (stream, graphs) = (rig.stream(), manager(rig, ManagerOptions::new()));
        let (mut sums, mut out) = (stream.zeroed::<u32>(4)?, PinnedBuffer::new(&rig.device, 4)?);
        let outcomes = [4, 0, 0, 3, 0, 4].map(|batch| {
            did(graphs.run(&0, &stream, |q| {
                let (mut ones, mut tens) = (q.scratch(batch)?, q.scratch(batch)?);
                q.fill(&mut ones, 1)?;
                q.upload(&[10; 4][..batch], &mut tens)?;
                rig.mix(q, &mut sums.view_mut(..batch)?, &ones, 1, 0)?;
                rig.mix(q, &mut sums.view_mut(..batch)?, &tens, 1, 0)?;
                q.copy(&sums.view(..batch)?, &mut out.view_mut(..batch)?)
            }))
        });
        let patch = Did::Patch(5);
        assert_eq!(
            outcomes,
            [Did::Build, patch, Did::Replay, patch, patch, patch]
        );
        assert_eq!(*out.read()?, [33, 33, 33, 22]);
        Ok(())
    });
}

#[test]
fn an_empty_copy_to_or_from_memory_of_cuda_malloc_is_patched() {
    test(|rig| {
        let (stream, graphs) = (rig.stream(), manager(rig, ManagerOptions::new()));
        let (mut plain, _) = crate::support::other::RawMemory::buffer(&rig.device)?;
        let (source, mut back) = (stream.upload(&[7u32])?, stream.zeroed::<u32>(1)?);
        let outcomes = [1, 0, 1, 0, 1].map(|len| {
            did(graphs.run(&0, &stream, |q| {
                q.copy(&source.view(..len)?, &mut plain.view_mut(..len)?)?;
                q.copy(&plain.view(..len)?, &mut back.view_mut(..len)?)
            }))
        });
        let patch = Did::Patch(2);
        assert_eq!(outcomes, [Did::Build, patch, patch, patch, patch]);
        assert_eq!(stream.download(&back)?, [7]);
        Ok(())
    });
}

#[test]
fn an_unchanged_child_allocates_nothing() {
    test(|rig| {
        let (stream, graphs) = (rig.stream(), manager(rig, ManagerOptions::new()));
        let mut all = (0..100)
            .map(|_| stream.zeroed(1))
            .collect::<Result<Vec<_>>>()?;
        let child = Graph::record(&rig.device, |q| {
            all.iter_mut().try_for_each(|x| rig.add(q, x, 1).map(drop))
        })?;
        let run = || heap::measure(|| did(graphs.run(&0, &stream, |q| q.child(&child))));
        let [.., (outcome, heap)] = [run(), run(), run()];
        assert_eq!((outcome, heap.allocations), (Did::Replay, 0));
        assert_eq!(stream.download(&all[99])?, [3]);
        Ok(())
    });
}

#[test]
fn a_buffer_with_many_users_is_ordered_by_what_its_views_have_become() {
    test(|rig| {
        let (main, other, graphs) = (
            rig.stream(),
            rig.stream(),
            manager(rig, ManagerOptions::new()),
        );
        let (mut rows, mut sum) = (main.zeroed::<u32>(200)?, main.zeroed(1)?);
        for step in 0..60 {
            rig.add(
                &mut other.queue(),
                &mut rows.view_mut(100 + step..=100 + step)?,
                1,
            )?;
            graphs.run(&0, &main, |q| {
                let read = (0..50).chain([100 + step]);
                read.map(|at| rig.mix(q, &mut sum, &rows.view(at..=at)?, 1, 0))
                    .collect::<Result<Vec<_>>>()
            })?;
        }
        assert_eq!(main.download(&sum)?, [60]);
        // A view that it left long ago no longer makes another stream wait.
        graphs.launch(&0, &main)?;
        assert_eq!(
            count(
                &calls(|| rig.add(&mut other.queue(), &mut rows.view_mut(100..101)?, 1)),
                "cudaStreamWaitEvent"
            ),
            0
        );
        Ok(())
    });
}

#[test]
fn foreign_work_that_changes_its_node_count_keeps_the_scratch_that_it_captured() {
    test(|rig| {
        let (stream, graphs) = (rig.stream(), GraphManager::<u8>::new(&rig.device)?);
        let mut out = stream.zeroed::<u32>(2)?;
        for (len, calls) in [(4096, 1), (16, 2)] {
            graphs.run(&0, &stream, |q| {
                let (mut first, mut second) = (q.scratch::<u32>(len)?, q.scratch::<u32>(1)?);
                q.fill(&mut first, 7)?;
                // SAFETY: it writes the one element of its buffer.
                unsafe {
                    q.foreign((&mut second,), |stream, (second,)| {
                        for _ in 0..calls {
                            ok(sys::cudaMemsetAsync(second.cast(), calls, 4, stream));
                        }
                        Ok(())
                    })
                }?;
                q.copy(&first.view(..1)?, &mut out.view_mut(..1)?)?;
                q.copy(&second, &mut out.view_mut(1..)?)
            })?;
            assert_eq!(stream.download(&out)?, [7, 0x0101_0101 * calls as u32]);
        }
        Ok(())
    });
}

#[test]
fn an_emptied_copy_does_not_use_the_buffer_of_the_run_before() {
    test(|rig| {
        let (stream, graphs) = (rig.stream(), GraphManager::<u8>::new(&rig.device)?);
        let x = stream.upload(&[5u32; 4])?;
        let mut a = PinnedBuffer::<u32>::new(&rig.device, 4)?;
        let mut b = PinnedBuffer::<u32>::new(&rig.device, 4)?;
        let run = |out: &mut PinnedBuffer<u32>, n: usize| {
            graphs.run(&0, &stream, |q| {
                q.copy(&x.view(..n)?, &mut out.view_mut(..n)?)
            })
        };
        run(&mut a, 4)?;
        let results = a.read()?;
        run(&mut b, 0)?;
        assert_eq!(*results, [5; 4]);
        Ok(())
    });
}

#[test]
fn no_work_stays_behind_a_host_function_that_it_has_ceased_to_depend_on() {
    test(|rig| {
        let stream = rig.stream();
        let (mut gated, free) = (
            PinnedBuffer::<u32>::new(&rig.device, 1)?,
            stream.zeroed::<u32>(1)?,
        );
        let (mut x, other) = (stream.zeroed(1)?, PinnedBuffer::<u32>::new(&rig.device, 1)?);
        // With more scratch the last run is planned, and otherwise it is only compared.
        for scratch in [1, 4096] {
            let graphs = manager(rig, ManagerOptions::new());
            let outcomes = [(true, 1), (true, 1), (false, scratch)].map(|(depends, len)| {
                did(graphs.run(&0, &stream, |q| {
                    let mut unrelated = q.scratch::<u32>(len)?;
                    q.copy(&free, &mut unrelated.view_mut(..1)?)?;
                    q.host((&mut gated,), |_| {})?;
                    q.copy(if depends { &gated } else { &other }, &mut x)
                }))
            });
            assert_eq!(
                outcomes,
                [
                    Did::Build,
                    Did::Patch(1),
                    Did::Rebuild(Refusal::Topology, Some(2))
                ]
            );
        }
        Ok(())
    });
}
