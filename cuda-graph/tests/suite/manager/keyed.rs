//! Making, launching and removing graphs by key.

use cuda_graph::prelude::*;
use cuda_graph::{Arena, Buckets, Error, ErrorKind, ManagerOptions, PoolOptions, Refusal};

use super::{Did, did, manager};
use crate::rig::test;
use crate::support::graphs::{assert_fails, cells, read};

#[test]
fn each_way_of_making_a_graph_runs_nothing_until_it_is_launched() {
    test(|rig| {
        let (mut stream, graphs) = (rig.stream(), GraphManager::<String>::new(&rig.device)?);
        let [mut x] = cells(&stream, [0]);
        graphs.record("recorded", |q| rig.add(q, &mut x, 1))?;
        graphs.capture("captured", &mut stream, |q| rig.add(q, &mut x, 10))?;
        let mut session = graphs.begin_capture("guarded", &mut stream)?;
        rig.add(&mut session.queue(), &mut x, 100)?;
        session.end()?;
        graphs.insert(
            "inserted",
            &Graph::record(&rig.device, |q| rig.add(q, &mut x, 1000))?,
        )?;
        graphs.get_or_capture("cached", &mut stream, |q| rig.add(q, &mut x, 10_000))?;
        graphs.get_or_capture::<_, ()>("cached", &mut stream, |_| panic!("captured twice"))?;
        assert_eq!(
            graphs.keys(),
            ["cached", "inserted", "guarded", "captured", "recorded"]
        );
        assert_eq!(read(&stream, [&x]), [0]);
        graphs
            .keys()
            .iter()
            .try_for_each(|key| graphs.launch(key, &stream))?;
        assert_eq!(read(&stream, [&x]), [11_111]);
        Ok(())
    });
}

#[test]
fn a_key_keeps_its_graph_until_another_is_complete() {
    test(|rig| {
        let (mut stream, graphs) = (rig.stream(), manager(rig, ManagerOptions::new()));
        let [mut x] = cells(&stream, [0]);
        graphs.record(&0, |q| rig.add(q, &mut x, 1))?;
        let mut session = graphs.begin_capture(&0, &mut stream)?;
        rig.add(&mut session.queue(), &mut x, 500)?;
        drop(session);
        let fail = |_: &mut Queue<'_>| Err::<(), _>(Error::other("no"));
        assert!(graphs.capture(&0, &mut stream, fail).is_err() && graphs.record(&0, fail).is_err());
        graphs.launch(&0, &stream)?;
        graphs.record(&0, |q| rig.add(q, &mut x, 10))?;
        graphs.launch(&0, &stream)?;
        assert_eq!(
            (read(&stream, [&x]), graphs.len(), graphs.stats()?.evictions),
            ([11], 1, 0)
        );
        Ok(())
    });
}

#[test]
fn a_graph_is_updated_and_removed_by_any_hashable_key() {
    test(|rig| {
        let (stream, graphs) = (
            rig.stream(),
            GraphManager::<(&str, usize)>::new(&rig.device)?,
        );
        let ([mut x], key) = (cells(&stream, [0]), ("decode", 8));
        let mut adds = |count, amount| {
            Graph::record(&rig.device, |q| {
                (0..count).try_for_each(|_| rig.add(q, &mut x, amount).map(drop))
            })
        };
        assert_fails(
            graphs.update(&key, &adds(1, 1)?),
            ErrorKind::NotFound,
            "no graph",
        );
        graphs.insert(&key, &adds(1, 1)?)?;
        assert_eq!(did(graphs.update(&key, &adds(1, 2)?)), Did::Patch(1));
        graphs.launch(&key, &stream)?;
        assert_eq!(
            did(graphs.update(&key, &adds(2, 10)?)),
            Did::Rebuild(Refusal::Topology, Some(1))
        );
        graphs.remove(&key).unwrap().launch(&stream)?;
        assert!(graphs.is_empty() && graphs.get(&key).is_none() && graphs.remove(&key).is_none());
        assert_fails(
            graphs.launch(&key, &stream),
            ErrorKind::NotFound,
            "no graph",
        );
        assert_eq!(read(&stream, [&x]), [22]);
        Ok(())
    });
}

#[test]
fn pools_are_found_by_name_and_outlive_their_removal() {
    test(|rig| {
        let (stream, graphs) = (rig.stream(), manager(rig, ManagerOptions::new()));
        let buffer = graphs
            .create_pool("cache", PoolOptions::new().limit(100))?
            .upload(&stream, &[7u32; 20])?;
        assert_fails(
            graphs.create_pool("cache", PoolOptions::new()),
            ErrorKind::InvalidArgument,
            "cache",
        );
        assert_fails(
            graphs.pool("cache").unwrap().alloc::<u32>(&stream, 6),
            ErrorKind::OutOfMemory,
            "",
        );
        let pools = graphs.stats()?.pools;
        assert_eq!(
            (pools.len(), &*pools[0].0, pools[0].1.in_use),
            (1, "cache", 80)
        );
        assert!(graphs.remove_pool("cache").is_some() && graphs.pool("cache").is_none());
        assert_eq!(stream.download(&buffer)?, [7; 20]);
        Ok(())
    });
}

#[test]
fn buckets_share_a_few_graphs_and_one_arena() {
    test(|rig| {
        let (stream, arena) = (rig.stream(), Arena::new(rig.device.pool()?));
        let (graphs, buckets) = (
            manager(rig, ManagerOptions::new().arena(&arena)),
            Buckets::new([16, 4, 64, 4])?,
        );
        let mut x = stream.zeroed(64)?;
        for size in (1..=64).rev() {
            let size = buckets.round_up(size).unwrap();
            graphs.run(&(size as u32), &stream, |q| {
                let mut ones = q.scratch(8192 * size)?;
                q.fill(&mut ones, 1)?;
                rig.mix(q, &mut x.view_mut(..size)?, &ones.view(..size)?, 1, 0)
            })?;
        }
        assert_eq!(
            stream.download(&x)?,
            [&[64; 4][..], &[60; 12], &[48; 48]].concat()
        );
        assert_eq!(
            (graphs.keys(), arena.bytes(), graphs.stats()?.memory.scratch),
            (vec![4, 16, 64], 32768 * 64, 32768 * 64)
        );
        Ok(())
    });
}

#[test]
fn buckets_round_up_at_their_edges() {
    let sizes = [0, 4, 5, 9, 10].map(|size| Buckets::new([9, 4]).unwrap().round_up(size));
    assert_eq!(sizes, [Some(4), Some(4), Some(9), Some(9), None]);
    assert_eq!(Buckets::powers_of_two(8).sizes(), [1, 2, 4, 8]);
    assert_eq!(
        Buckets::powers_of_two(usize::MAX).round_up(usize::MAX),
        Some(usize::MAX)
    );
    assert_fails(Buckets::new([]), ErrorKind::InvalidArgument, "at least one");
}
