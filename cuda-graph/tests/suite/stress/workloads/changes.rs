//! Patches, updates, timing and the manager.

use cuda_graph::prelude::*;
use cuda_graph::{ExecOptions, GraphBuilder, ManagerOptions, PoolOptions, Result};

use crate::rig::Rig;
use crate::stress::trial::Trial;

pub fn setters(t: &Trial, rig: &Rig) -> Result<()> {
    let stream = t.stream(&rig.device)?;
    let buffer = |value| t.step(|| stream.upload(&[value]));
    let (mut x, mut y, mut total, spare) = (buffer(0)?, buffer(0)?, buffer(0)?, buffer(7)?);
    let mut adding = |n| t.step(|| Graph::record(&rig.device, |q| rig.add(q, &mut total, n)));
    let (old_child, new_child) = (adding(0)?, adding(1000)?);
    let (graph, [fill, add, copy, child]) = t.step(|| {
        let mut builder = GraphBuilder::new(&rig.device)?;
        let q = &mut builder.queue();
        let nodes = [
            q.fill(&mut x, 1)?,
            rig.add(q, &mut x, 1)?,
            q.copy(&x, &mut y)?,
            q.child(&old_child)?,
        ];
        rig.mix(q, &mut total, &y, 1, 0)?;
        Ok((builder.finish()?, nodes))
    })?;
    let exec = t.step(|| graph.instantiate())?;
    // Each launch adds to the total what the comment beside it says.
    let launch = || t.step(|| exec.launch(&stream));
    launch()?; // 2
    t.step(|| exec.set_fill(fill, &mut x, 10))?;
    // SAFETY: the kernel still adds to the one element of `x`, and nothing needs it to run.
    unsafe {
        t.step(|| exec.set_args(add, (&mut x, 20u32, 1u32)))?;
        launch()?; // 30
        t.step(|| exec.set_kernel_enabled(add, false))?;
        t.step(|| exec.set_arg(add, 1, 40u32))?;
        t.step(|| exec.set_config(add, LaunchConfig::new(2, 32)))?;
        launch()?; // 10
        t.step(|| exec.set_kernel_enabled(add, true))?;
    }
    t.step(|| exec.set_enabled(fill, false))?;
    t.step(|| exec.set_child(child, &new_child))?;
    launch()?; // 1050
    t.step(|| exec.swap(&mut x, &mut y))?;
    launch()?; // 1090
    t.step(|| exec.set_copy(copy, &spare, &mut x))?;
    launch()?; // 1007
    t.step(|| exec.rebind_input(&spare, &buffer(9)?))?;
    launch()?; // 1009
    t.expect(&stream, &total, &[4198])
}

pub fn updates(t: &Trial, rig: &Rig) -> Result<()> {
    let mut stream = t.stream(&rig.device)?;
    let mut x = t.step(|| PinnedBuffer::<u32>::new(&rig.device, 1))?;
    let mut adding = |amount, kernels| {
        t.step(|| {
            stream.capture(|q| {
                (0..kernels).try_for_each(|_| rig.add(q, &mut x, amount).map(drop))?;
                q.host((&mut x,), move |(x,): (&mut [u32],)| x[0] += amount)
            })
        })
    };
    let (first, alike, longer) = (adding(1, 1)?, adding(10, 1)?, adding(100, 2)?);
    let exec = t.step(|| first.instantiate())?;
    t.step(|| exec.launch(&stream))?;
    t.step(|| exec.update(&alike))?;
    drop((first, alike));
    t.step(|| exec.launch(&stream))?;
    t.step(|| exec.update_or_rebuild(&longer))?;
    t.step(|| exec.launch(&stream))?;
    assert_eq!(*t.step(|| x.read())?, [322]);
    Ok(())
}

pub fn timing(t: &Trial, rig: &Rig) -> Result<()> {
    let stream = t.stream(&rig.device)?;
    let (mut x, mut y) = (t.step(|| stream.zeroed(1))?, t.step(|| stream.zeroed(1))?);
    let graph = t.step(|| {
        Graph::record(&rig.device, |q| {
            q.fill(&mut y, 5)?;
            rig.add(q, &mut x, 1)
        })
    })?;
    let options = ExecOptions::new().timed(true).node_priorities(true);
    let exec = t.step(|| graph.instantiate_with(options.clone()))?;
    t.step(|| exec.launch(&stream))?;
    t.step(|| exec.launch(&stream))?;
    t.expect(&stream, &x, &[2])?;
    assert_eq!(t.step(|| exec.stats())?.launches, 2);
    // A profile can fail after its launch, which then counts.
    assert_eq!(t.step(|| exec.profile(&stream))?.nodes.len(), 2);
    t.expect(&stream, &x, &[exec.launch_count() as u32])
}

pub fn managed(t: &Trial, rig: &Rig) -> Result<()> {
    let stream = t.stream(&rig.device)?;
    let options = || ManagerOptions::new().capacity(1);
    let graphs = t.step(|| GraphManager::<u8>::with_options(&rig.device, options()))?;
    let mut totals = [t.step(|| stream.zeroed(1))?, t.step(|| stream.zeroed(1))?];
    // Built, replayed, patched, given another buffer, rebuilt, and evicted.
    for (key, value, target, mixes) in [
        (0, 1, 0, 1),
        (0, 1, 0, 1),
        (0, 10, 0, 1),
        (0, 100, 1, 1),
        (0, 1000, 1, 2),
        (1, 10_000, 0, 1),
    ] {
        t.step(|| {
            graphs.run(&key, &stream, |q| {
                let mut temporary = q.scratch(1)?;
                q.upload(&[value], &mut temporary)?;
                (0..mixes).try_for_each(|_| {
                    rig.mix(q, &mut totals[target], &temporary, 1, value)
                        .map(drop)
                })
            })
        })?;
    }
    assert_eq!(t.step(|| graphs.stats())?.launches, 6);
    drop(graphs);
    t.expect(&stream, &totals[0], &[20_024])?;
    t.expect(&stream, &totals[1], &[4200])
}

pub fn keyed(t: &Trial, rig: &Rig) -> Result<()> {
    let mut stream = t.stream(&rig.device)?;
    let options = || ManagerOptions::new().eager_runs(1);
    let graphs = t.step(|| GraphManager::<u8>::with_options(&rig.device, options()))?;
    let pool = t.step(|| graphs.create_pool("inputs", PoolOptions::new()))?;
    let mut x = t.step(|| pool.zeroed(&stream, 1))?;
    t.step(|| graphs.record(&0, |q| rig.add(q, &mut x, 1)))?;
    t.step(|| graphs.capture(&1, &mut stream, |q| rig.add(q, &mut x, 10)))?;
    t.step(|| graphs.get_or_capture(&2, &mut stream, |q| rig.add(q, &mut x, 100)))?;
    t.step(|| {
        let mut session = graphs.begin_capture(&3, &mut stream)?;
        rig.add(&mut session.queue(), &mut x, 5)?;
        session.end()
    })?;
    let graph = t.step(|| Graph::record(&rig.device, |q| rig.add(q, &mut x, 1000)))?;
    t.step(|| graphs.update(&3, &graph))?;
    t.step(|| graphs.insert(&4, &graph))?;
    (0..5).try_for_each(|key| t.step(|| graphs.launch(&key, &stream)))?;
    t.step(|| graphs.run(&5, &stream, |q| rig.add(q, &mut x, 10_000)))?;
    drop((graphs.remove(&0), graphs.remove_pool("inputs")));
    graphs.clear();
    t.expect(&stream, &x, &[12_111])
}
