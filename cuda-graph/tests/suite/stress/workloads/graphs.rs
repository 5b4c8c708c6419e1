//! Every kind of operation, in every mode.

use cuda_graph::prelude::*;
use cuda_graph::{Arena, Condition, GraphOptions, Priority, Result, Strides};

use crate::rig::Rig;
use crate::stress::trial::Trial;

/// The buffers of a step that overwrites all that it reads, so that half a run does no harm.
struct Everything {
    x: DeviceBuffer<u32>,
    wide: DeviceBuffer<u64>,
    on_host: PinnedBuffer<u32>,
    event: Event,
}

impl Everything {
    fn new(t: &Trial, stream: &Stream) -> Result<Self> {
        Ok(Self {
            x: t.step(|| stream.alloc(4))?,
            wide: t.step(|| stream.alloc(1))?,
            on_host: t.step(|| PinnedBuffer::new(&stream.device(), 2))?,
            event: t.step(|| Event::new(&stream.device()))?,
        })
    }

    fn issue(&mut self, rig: &Rig, q: &mut Queue<'_>) -> Result<()> {
        q.keep_alive(Box::new(0));
        q.upload(&[1, 2, 3, 4], &mut self.x)?;
        q.fork(|q| q.label("wide").fill(&mut self.wide, 1 << 40))?;
        let mut temporary = q.scratch(4)?;
        let filled = q.fill(&mut temporary, 10)?;
        rig.mix(q, &mut temporary, &self.x, 2, 0)?;
        q.join()?;
        q.after(&[filled]).empty()?;
        q.copy(&temporary, &mut self.x)?;
        q.record_event(&self.event)?;
        q.wait_event(&self.event)?;
        q.copy_2d(
            &self.x,
            &mut self.on_host,
            Strides::new(1, 2).source_pitch(2),
        )?;
        q.host((&mut self.on_host,), |(values,): (&mut [u32],)| {
            values.reverse()
        })?;
        Ok(())
    }

    fn check(&self, t: &Trial, stream: &Stream) -> Result<()> {
        assert_eq!(*t.step(|| self.on_host.read())?, [23, 21]);
        assert_eq!(t.step(|| stream.download(&self.wide))?, [1 << 40]);
        t.expect(stream, &self.x, &[21, 22, 23, 24])
    }

    /// Launches `graph` on two streams, and drops it and its exec while that is pending.
    fn replay(&self, t: &Trial, graph: Graph, stream: &Stream) -> Result<()> {
        let (exec, other) = (t.step(|| graph.instantiate())?, t.stream(&graph.device())?);
        t.step(|| exec.upload(stream))?;
        t.step(|| exec.launch(stream))?;
        t.step(|| exec.launch(&other))?;
        assert_eq!(exec.launch_count(), 2);
        drop((graph, exec, other));
        self.check(t, stream)
    }
}

pub fn eager(t: &Trial, rig: &Rig) -> Result<()> {
    let (stream, other) = (t.stream(&rig.device)?, t.stream(&rig.device)?);
    let mut all = Everything::new(t, &other)?;
    t.step(|| all.issue(rig, &mut stream.queue()))?;
    all.check(t, &other)
}

pub fn captured(t: &Trial, rig: &Rig) -> Result<()> {
    let mut stream = t.step(|| Stream::with_priority(&rig.device, Priority::High))?;
    let mut all = Everything::new(t, &stream)?;
    t.step(|| {
        let mut session = stream.begin_capture()?;
        rig.add(&mut session.queue(), &mut all.x, 1)?;
        drop(session);
        Ok(())
    })?;
    let graph = t.step(|| stream.capture(|q| all.issue(rig, q)))?;
    all.replay(t, graph, &stream)
}

pub fn recorded(t: &Trial, rig: &Rig) -> Result<()> {
    let stream = t.stream(&rig.device)?;
    let mut all = Everything::new(t, &stream)?;
    let arena = Arena::new(t.step(|| rig.device.pool())?);
    let (graph, ()) = t.step(|| {
        Graph::record_with(&rig.device, GraphOptions::new().arena(&arena), |q| {
            all.issue(rig, q)
        })
    })?;
    t.step(|| graph.validate())?;
    assert_eq!(t.step(|| graph.inspect())?.nodes().len(), graph.len());
    assert!(t.step(|| graph.to_dot())?.contains("wide"));
    all.replay(t, graph, &stream)
}

pub fn conditionals(t: &Trial, rig: &Rig) -> Result<()> {
    let mut stream = t.stream(&rig.device)?;
    let (one, mut total) = (
        t.step(|| stream.upload(&[1u32]))?,
        t.step(|| stream.zeroed(1))?,
    );
    let child = t.step(|| Graph::record(&rig.device, |q| rig.add(q, &mut total, 1)))?;
    let looped = t.step(|| {
        stream.capture(|q| {
            q.while_loop(Condition::from(&one), Some(2), |q| {
                q.switch(&one, 2, |q, case| rig.add(q, &mut total, 10 * case as u32))
            })?;
            q.child(&child)
        })
    })?;
    let exec = t.step(|| looped.instantiate())?;
    t.step(|| exec.launch(&stream))?;
    t.step(|| {
        let mut q = stream.queue();
        q.if_else(&one, |q, holds| {
            rig.add(q, &mut total, 100 * u32::from(holds))
        })
    })?;
    t.step(|| stream.queue().child(&child))?;
    t.expect(&stream, &total, &[122])
}

/// An exec that leaves its lanes, since its two slow kernels share one.
pub fn shapes(t: &Trial, rig: &Rig) -> Result<()> {
    const WIDTH: usize = 33;
    let stream = t.stream(&rig.device)?;
    let mut x = t.step(|| stream.zeroed::<u32>(WIDTH))?;
    let graph = t.step(|| {
        Graph::record(&rig.device, |q| {
            (0..WIDTH).try_for_each(|at| {
                let mut one = x.view_mut(at..=at)?;
                match at % (WIDTH - 1) {
                    0 => rig.slow_fill(q, &mut one, 5, 1),
                    _ => rig.add(q, &mut one, 1),
                }
                .map(drop)
            })
        })
    })?;
    let exec = t.step(|| graph.instantiate())?;
    for _ in 0..5 {
        t.step(|| exec.launch(&stream))?;
        t.step(|| stream.synchronize())?;
    }
    t.expect(&stream, &x, &[5; WIDTH])
}
