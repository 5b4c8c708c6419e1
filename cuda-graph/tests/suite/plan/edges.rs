//! Which edges a recording gets.

use cuda_graph::prelude::*;
use cuda_graph::{ErrorKind, ForeignOptions, GraphBuilder, indirect};

use crate::rig::test;
use crate::support::graphs::{assert_fails, cells, edges_of, foreign_set, read, record};

#[test]
fn reads_follow_the_last_write_and_a_write_follows_the_reads() {
    test(|rig| {
        let stream = rig.stream();
        let [mut x, mut a, mut b, mut alone] = cells(&stream, [0; 4]);
        let graph = Graph::record(&rig.device, |q| {
            q.fill(&mut x, 1)?;
            q.copy(&x, &mut a)?;
            q.copy(&x, &mut b)?;
            q.fill(&mut x, 2)?;
            q.fill(&mut x, 3)?;
            q.fill(&mut alone, 4)
        })?;
        assert_eq!(edges_of(&graph), [(0, 1), (0, 2), (1, 3), (2, 3), (3, 4)]);
        assert_eq!(
            read(&stream, [&x, &alone]),
            [0, 0],
            "recording runs nothing"
        );
        graph.instantiate()?.launch(&stream)?;
        assert_eq!(read(&stream, [&x, &a, &b, &alone]), [3, 1, 1, 4]);
        Ok(())
    });
}

#[test]
fn ranges_conflict_only_where_they_share_a_byte() {
    test(|rig| {
        let stream = rig.stream();
        let (mut bytes, mut out) = (stream.alloc::<u8>(12)?, stream.alloc::<u8>(2)?);
        let graph = Graph::record(&rig.device, |q| {
            for range in [0..4, 4..8, 8..12, 5..5] {
                q.fill(&mut bytes.view_mut(range)?, 1)?;
            }
            q.copy(&bytes.view(3..5)?, &mut out)?;
            q.fill(&mut bytes.view_mut(5..9)?, 2)
        })?;
        assert_eq!(edges_of(&graph), [(0, 4), (1, 4), (1, 5), (2, 5)]);
        Ok(())
    });
}

#[test]
fn an_edge_that_a_path_implies_is_left_out() {
    test(|rig| {
        let [mut a, mut b, mut c] = cells(&rig.stream(), [0; 3]);
        let graph = Graph::record(&rig.device, |q| {
            q.fill(&mut a, 1)?;
            q.copy(&a, &mut b)?;
            q.copy(&b, &mut c)?;
            rig.mix(q, &mut c, &a, 1, 0)
        })?;
        assert_eq!(edges_of(&graph), [(0, 1), (1, 2), (2, 3)]);
        Ok(())
    });
}

#[test]
fn named_edges_join_inferred_ones_without_repeats() {
    test(|rig| {
        let [mut a, mut b, mut c] = cells(&rig.stream(), [0; 3]);
        let mut builder = GraphBuilder::new(&rig.device)?;
        let first = builder.queue().fill(&mut a, 1)?;
        let second = builder.queue().fill(&mut b, 2)?;
        builder
            .queue()
            .after(&[first, second, second])
            .copy(&a, &mut c)?;
        builder.queue().after(&[second]).empty()?;
        builder.queue().empty()?;
        assert_eq!(edges_of(&builder.finish()?), [(0, 2), (1, 2), (1, 3)]);
        Ok(())
    });
}

#[test]
fn an_id_from_elsewhere_is_refused_and_the_builder_goes_on() {
    test(|rig| {
        let (other, eager) = (record(rig, |q| q.empty())?.1, rig.stream().queue().empty()?);
        let mut builder = GraphBuilder::new(&rig.device)?;
        builder.queue().empty()?;
        for id in [other, eager] {
            assert_fails(
                builder.queue().after(&[id]).empty(),
                ErrorKind::InvalidArgument,
                "graph",
            );
        }
        builder.queue().empty()?;
        let graph = builder.finish()?;
        assert_eq!((graph.len(), edges_of(&graph)), (2, vec![]));
        Ok(())
    });
}

#[test]
fn a_buffer_reached_indirectly_gives_an_edge() {
    test(|rig| {
        let (stream, sum) = (rig.stream(), rig.module.kernel("sum_indirect")?);
        let [mut row, mut out] = cells(&stream, [0; 2]);
        let table = stream.upload(&[row.as_raw() as u64; 2])?;
        let graph = Graph::record(&rig.device, |q| {
            q.fill(&mut row, 4)?;
            // SAFETY: the table holds the address of `row`, which is declared.
            unsafe {
                q.launch(
                    &sum,
                    LaunchConfig::new(1, 1),
                    (&mut out, &table, 2u32, 1u32, indirect(&row)),
                )
            }?;
            q.fill(&mut row, 0)
        })?;
        drop((row, table));
        assert_eq!(edges_of(&graph), [(0, 1), (1, 2)]);
        graph.instantiate()?.launch(&stream)?;
        assert_eq!(read(&stream, [&out]), [8]);
        Ok(())
    });
}

#[test]
fn a_child_is_ordered_by_the_ranges_that_it_uses() {
    test(|rig| {
        let stream = rig.stream();
        let ([input, mut other], mut pair) = (cells(&stream, [0; 2]), stream.alloc::<u32>(2)?);
        let child = Graph::record(&rig.device, |q| q.copy(&input, &mut pair.view_mut(..1)?))?;
        let graph = Graph::record(&rig.device, |q| {
            q.child(&child)?;
            q.copy(&input, &mut pair.view_mut(1..)?)?;
            q.copy(&pair.view(..1)?, &mut other)
        })?;
        assert_eq!(edges_of(&graph), [(0, 2)]);
        Ok(())
    });
}

#[test]
fn an_event_keeps_its_place_unless_it_is_given_edges() {
    test(|rig| {
        let ([mut a, mut b, mut c], event) =
            (cells(&rig.stream(), [0; 3]), Event::new(&rig.device)?);
        for (named, expected) in [(false, &[(0, 2), (1, 2), (2, 3)][..]), (true, &[(0, 2)])] {
            let graph = Graph::record(&rig.device, |q| {
                let first = q.fill(&mut a, 1)?;
                q.fill(&mut b, 1)?;
                if named {
                    q.after(&[first]);
                }
                q.record_event(&event)?;
                q.fill(&mut c, 1)
            })?;
            assert_eq!(edges_of(&graph), expected);
        }
        Ok(())
    });
}

#[test]
fn foreign_calls_keep_their_order_unless_told_otherwise() {
    test(|rig| {
        let mut buffers = cells(&rig.stream(), [0; 3]);
        let graph = Graph::record(&rig.device, |q| {
            buffers
                .iter_mut()
                .zip([false, true, false])
                .try_for_each(|(buffer, unordered)| {
                    foreign_set(q, ForeignOptions::new().unordered(unordered), buffer, || 1)
                        .map(drop)
                })
        })?;
        assert_eq!(edges_of(&graph), [(0, 2)]);
        Ok(())
    });
}
