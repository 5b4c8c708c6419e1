//! How much memory a recording's scratch takes on the shapes of real programs.

use cuda_graph::prelude::*;
use cuda_graph::{Arena, ForeignOptions, GraphOptions, PoolOptions, Result, sys};

use crate::rig::{Rig, test};
use crate::support::graphs::{edges_of, record};
use crate::support::{MIB, fails, ok, run_once};

const LAYERS: u32 = 20;
/// The elements of a temporary of 3 MiB.
const LEN: usize = 3 * MIB / 4;

/// Each layer fills a temporary, which depends on nothing, and adds its last element to `sum`.
fn layers(rig: &Rig, q: &mut Queue<'_>, sum: &mut DeviceBuffer<u32>, len: usize) -> Result<()> {
    (1..=LAYERS).try_for_each(|layer| {
        let mut weights = q.scratch(len)?;
        q.fill(&mut weights.view_mut(len - 1..)?, layer)?;
        rig.mix(q, sum, &weights.view(len - 1..)?, 1, 0).map(drop)
    })
}

const SUM: u32 = LAYERS * (LAYERS + 1) / 2;

#[test]
fn the_budget_bounds_it_and_inspection_shows_only_the_datas_edges() {
    test(|rig| {
        let (stream, options) = (rig.stream(), GraphOptions::new);
        let (mut sum, mut shown) = (stream.zeroed(1)?, Vec::new());
        let ways = [
            (options(), 2),
            (options().scratch_budget(0), 1),
            (options().scratch_budget(16 * MIB), 5),
            (options().exact(true), LAYERS),
        ];
        for (options, temporaries) in ways {
            let (graph, ()) =
                Graph::record_with(&rig.device, options, |q| layers(rig, q, &mut sum, LEN))?;
            assert_eq!(graph.memory().scratch, temporaries as usize * 3 * MIB);
            run_once(&graph, &stream)?;
            shown.push((edges_of(&graph), graph.to_dot()?));
        }
        assert!(shown.iter().all(|one| *one == shown[0]));
        assert_eq!(stream.download(&sum)?, [4 * SUM]);
        Ok(())
    });
}

#[test]
fn reuse_that_the_data_orders_takes_no_budget_at_any_width() {
    test(|rig| {
        const WIDTH: usize = 64;
        let stream = rig.stream();
        let (mut hub, mut parts) = (stream.upload(&[1u32; WIDTH])?, stream.zeroed::<u32>(WIDTH)?);
        let (graph, ()) = Graph::record_with(&rig.device, GraphOptions::new().exact(true), |q| {
            (0..6).try_for_each(|_| {
                for at in 0..WIDTH {
                    // Nothing writes all of it at once.
                    let mut halves = q.scratch::<u32>(2)?;
                    q.copy(&hub.view(..1)?, &mut halves.view_mut(..1)?)?;
                    q.copy(&hub.view(..1)?, &mut halves.view_mut(1..)?)?;
                    let mut part = parts.view_mut(at..=at)?;
                    rig.mix(q, &mut part, &halves.view(..1)?, 0, 0)?;
                    rig.mix(q, &mut part, &halves.view(1..)?, 1, 0)?;
                }
                q.copy(&parts, &mut hub).map(drop)
            })
        })?;
        assert_eq!(graph.memory().scratch, WIDTH * 256);
        run_once(&graph, &stream)?;
        assert_eq!(stream.download(&hub)?, [64; WIDTH]);
        Ok(())
    });
}

#[test]
fn the_bodies_of_conditionals_share_it_too() {
    test(|rig| {
        let stream = rig.stream();
        let (mut sum, yes) = (stream.zeroed(1)?, stream.upload(&[1u32])?);
        let (graph, ()) = record(rig, |q| {
            (0..4).try_for_each(|_| q.if_then(&yes, |q| layers(rig, q, &mut sum, LEN)).map(drop))
        })?;
        assert_eq!(graph.memory().scratch, 6 * MIB);
        run_once(&graph, &stream)?;
        assert_eq!(stream.download(&sum)?, [4 * SUM]);
        Ok(())
    });
}

#[test]
fn a_step_that_fits_eagerly_fits_as_a_graph_also_with_foreign_work() {
    test(|rig| {
        let stream = rig.stream();
        let pool = MemoryPool::with_options(&rig.device, PoolOptions::new().limit(3 * MIB + 256))?;
        let (mut sum, options) = (
            stream.zeroed(1)?,
            GraphOptions::new().arena(&Arena::new(&pool)),
        );
        let mut step = |q: &mut Queue<'_>| {
            let mut early = q.scratch::<u32>(1)?;
            // SAFETY: it writes the one element of its buffer.
            unsafe {
                q.foreign_with(ForeignOptions::new(), (&mut early,), |stream, (early,)| {
                    ok(sys::cudaMemsetAsync(early.cast(), 1, 4, stream));
                    Ok(())
                })
            }?;
            layers(rig, q, &mut sum, LEN)?;
            rig.mix(q, &mut sum, &early, 1, 0)
        };
        fails(
            Graph::record_with(&rig.device, options.clone().exact(true), &mut step),
            cuda_graph::ErrorKind::OutOfMemory,
            "scratch",
        );
        run_once(&Graph::record_with(&rig.device, options, step)?.0, &stream)?;
        assert_eq!(stream.download(&sum)?, [SUM + 0x0101_0101]);
        Ok(())
    });
}

#[test]
fn an_update_works_though_the_budget_has_added_other_edges() {
    test(|rig| {
        let stream = rig.stream();
        let mut sum = stream.zeroed(1)?;
        let (small, large) = (
            record(rig, |q| layers(rig, q, &mut sum, 1))?.0,
            record(rig, |q| layers(rig, q, &mut sum, LEN))?.0,
        );
        let (exec, parent) = (small.instantiate()?, record(rig, |q| q.child(&small))?);
        let outer = parent.0.instantiate()?;
        for graph in [&large, &small] {
            exec.update(graph)?;
            outer.set_child(parent.1, graph)?;
            exec.launch(&stream)?;
            outer.launch(&stream)?;
        }
        assert_eq!(stream.download(&sum)?, [4 * SUM]);
        Ok(())
    });
}
