//! Runs a program's steps on the library and on the model, and compares the two.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, RwLock};

use cuda_graph::prelude::*;
use cuda_graph::{
    Arena, Error, ErrorKind, GraphOptions, ManagerOptions, Outcome, Priority, Result,
};

use super::buffers::{Buffer, Buffers, SEAM};
use super::issue::Issuer;
use super::program::*;
use super::sequential::{Effect, count, ramp};
use crate::rig::Rig;

/// How often each thing happened, to show that the programs reach it.
pub type Tally = Mutex<BTreeMap<&'static str, usize>>;

/// What the threads of one case use without any lock of the test's, but for the streams'.
pub struct Shared<'a> {
    pub rig: &'a Rig,
    pub mix: Kernel,
    pub manager: GraphManager<usize>,
    tally: &'a Tally,
    streams: [RwLock<Stream>; OWNED_STREAMS],
    pub pool: MemoryPool,
    pub arena: Arena,
    /// Whether several programs use it at once.
    pub is_crowded: bool,
    ticker: GraphExec,
    ticks: (DeviceBuffer<u32>, AtomicU32),
}

#[derive(Clone)]
pub struct Modelled<T> {
    pub real: T,
    pub effects: Vec<Effect>,
}

/// The objects of one program, whose steps have one order.
pub struct World<'a> {
    pub shared: &'a Shared<'a>,
    pub buffers: Buffers,
    pub execs: [Option<Modelled<GraphExec>>; EXECS],
    graphs: [Option<Modelled<Graph>>; SCRIPTS],
    program: Program,
    next: usize,
}

pub fn ensure(holds: bool, complaint: impl FnOnce() -> String) -> Result<()> {
    if holds {
        Ok(())
    } else {
        Err(Error::other(complaint()))
    }
}

/// A parent that has already given out addresses cannot make room for a child in the same arena.
pub fn is_arena_clash(error: &Error) -> bool {
    error.kind() == ErrorKind::Unsupported && error.to_string().contains("an arena of its own")
}

impl<'a> Shared<'a> {
    pub fn new(
        rig: &'a Rig,
        pool: &MemoryPool,
        tally: &'a Tally,
        is_crowded: bool,
    ) -> Result<Self> {
        let (streams, arena) = ([(); OWNED_STREAMS].map(|()| rig.stream()), Arena::new(pool));
        let mut ticks = streams[0].zeroed(1)?;
        Ok(Self {
            rig,
            mix: rig.module.kernel("mix")?,
            manager: GraphManager::with_options(
                &rig.device,
                ManagerOptions::new().capacity(SCRIPTS - 1).arena(&arena),
            )?,
            tally,
            streams: streams.map(RwLock::new),
            pool: pool.clone(),
            arena,
            is_crowded,
            ticker: Graph::record(&rig.device, |q| rig.add(q, &mut ticks, 1))?.instantiate()?,
            ticks: (ticks, AtomicU32::new(0)),
        })
    }

    pub fn note(&self, what: &'static str) {
        *self.tally.lock().unwrap().entry(what).or_default() += 1;
    }

    pub fn check_ticks(&self) -> Result<()> {
        let (counted, issued) = (
            self.rig.stream().download(&self.ticks.0)?[0],
            self.ticks.1.load(Ordering::Relaxed),
        );
        ensure(counted == issued, || {
            format!("wrong value: {counted} ticks for {issued} launches")
        })
    }

    pub fn on<T>(&self, lane: Lane<'_>, work: impl FnOnce(&Stream) -> Result<T>) -> Result<T> {
        if lane.index > OWNED_STREAMS {
            return work(lane.per_thread);
        }
        let stream = self.streams[lane.index % OWNED_STREAMS].read().unwrap();
        if lane.index < OWNED_STREAMS {
            return work(&stream);
        }
        // SAFETY: the lock keeps the stream alive, and captures off it.
        work(&*unsafe { Stream::borrow_raw(stream.as_raw()) }?)
    }
}

/// The stream of a step.
#[derive(Clone, Copy)]
pub struct Lane<'a> {
    index: usize,
    per_thread: &'a Stream,
}

impl<'a> World<'a> {
    pub fn new(shared: &'a Shared<'a>, program: &Program, per_thread: &Stream) -> Result<Self> {
        let mut world = Self {
            shared,
            buffers: Buffers::default(),
            execs: Default::default(),
            graphs: Default::default(),
            program: program.clone(),
            next: 0,
        };
        for slot in 0..FIRST_SCRATCH {
            world.allocate(
                slot,
                Lane {
                    index: slot % OWNED_STREAMS,
                    per_thread,
                },
            )?;
        }
        Ok(world)
    }

    /// Takes the next step, and says whether there was one.
    pub fn advance(&mut self, per_thread: &Stream) -> Result<bool> {
        let Some((index, step)) = self.program.steps.get(self.next).cloned() else {
            return Ok(false);
        };
        self.step(&step, Lane { index, per_thread })
            .map_err(|error| Error::other(format!("step {}: {error}", self.next)))?;
        self.next += 1;
        Ok(true)
    }

    /// Launches each exec once more, to show what patches did to it, and compares every buffer.
    pub fn finish(mut self, per_thread: &Stream) -> Result<()> {
        let lane = Lane {
            index: 0,
            per_thread,
        };
        (0..FIRST_SCRATCH).try_for_each(|slot| self.check(slot, lane))?;
        for index in 0..EXECS {
            if self.execs[index].is_some() {
                self.step(&Step::Launch(index), lane)?;
                self.execs[index] = None;
                (0..FIRST_SCRATCH).try_for_each(|slot| self.check(slot, lane))?;
            }
        }
        Ok(())
    }

    fn step(&mut self, step: &Step, lane: Lane<'_>) -> Result<()> {
        let shared = self.shared;
        match *step {
            Step::Eager(ref ops) => {
                let effects = shared.on(lane, |stream| self.issue(&mut stream.queue(), ops))?;
                self.buffers.memory.run(&effects);
            }
            Step::Make(script, recipe) => {
                self.program.scripts[script].0 = recipe;
                self.remake(script, &Edit::Nothing, lane)?;
            }
            Step::DropGraph(script) => self.graphs[script] = None,
            Step::DropExec(exec) => self.execs[exec] = None,
            Step::Launch(exec) => {
                let exec = self.exec(exec, lane)?;
                shared.on(lane, |stream| exec.real.launch(stream))?;
                self.buffers.memory.run(&exec.effects);
                shared.note("launch");
            }
            Step::Run(key, ref edit) => self.run(key, edit, true, lane)?,
            Step::FailedRun(key, ref edit) => self.run(key, edit, false, lane)?,
            Step::Check(slot) => self.check(slot, lane)?,
            Step::LaunchWhileReading(exec, slot) => self.launch_while_reading(exec, slot, lane)?,
            Step::HostWrite(slot, value) => {
                self.buffers.get_mut(slot).write().unwrap()?[1..].fill(value);
                let id = self.buffers.get(slot).id;
                self.buffers.memory.0[id][1..].fill(value);
            }
            Step::Mistaken(mode, ref ops, ref mistake) => {
                self.mistaken_step(mode, ops, mistake, lane)?
            }
            Step::Grow(slot) => self.grow(slot)?,
            Step::LaunchWhileAsleep(exec, slot) => self.launch_while_asleep(exec, slot, lane)?,
            Step::Prefetch(slot, to_host) => self.prefetch(slot, to_host, lane)?,
            Step::Reallocate(slot) => {
                self.buffers.slots[slot] = None;
                self.allocate(slot, lane)?;
            }
            Step::ReplaceStream => {
                let priority = [Priority::Normal, Priority::High][self.next % 2];
                *shared.streams[lane.index % OWNED_STREAMS].write().unwrap() =
                    Stream::with_priority(&shared.rig.device, priority)?;
            }
            Step::Tick => {
                shared.on(lane, |stream| shared.ticker.launch(stream))?;
                shared.ticks.1.fetch_add(1, Ordering::Relaxed);
            }
            Step::Synchronize => shared.on(lane, Stream::synchronize)?,
            Step::Collect => shared.pool.trim()?,
            _ => self.change(step, lane)?,
        }
        Ok(())
    }

    /// Puts a new buffer in a slot, and returns the old one.
    pub fn allocate(&mut self, slot: usize, lane: Lane<'_>) -> Result<Option<Buffer>> {
        let contents = ramp((self.next * slot) as u32);
        let variety = if self.program.varied {
            (self.next + slot) % 3
        } else {
            0
        };
        let real = self.shared.on(lane, |stream| {
            self.shared.make(slot, variety, &contents, stream)
        })?;
        Ok(self.buffers.put(slot, real, contents))
    }

    pub fn issue(&mut self, q: &mut Queue<'_>, ops: &[Op]) -> Result<Vec<Effect>> {
        Issuer {
            shared: self.shared,
            buffers: &mut self.buffers,
            graphs: &mut self.graphs,
            in_body: false,
            longest: if self.program.varied { SEAM } else { 300 },
        }
        .scope(q, ops)
    }

    fn edited(&mut self, script: usize, edit: &Edit) -> (Recipe, Vec<Op>) {
        edit.apply(&mut self.program.scripts[script].1);
        self.program.scripts[script].clone()
    }

    /// Edits a script, and makes it a new graph.
    pub fn remake(
        &mut self,
        script: usize,
        edit: &Edit,
        lane: Lane<'_>,
    ) -> Result<Modelled<Graph>> {
        let (shared, (recipe, ops)) = (self.shared, self.edited(script, edit));
        let mut options = GraphOptions::new().exact(recipe.exact);
        if recipe.shared_arena {
            options = options.arena(&shared.arena);
        }
        if recipe.frugal {
            options = options.scratch_budget(0);
        }
        let work = |q: &mut Queue<'_>| self.issue(q, &ops);
        let made = if recipe.captured {
            shared.streams[lane.index % OWNED_STREAMS]
                .write()
                .unwrap()
                .capture_with(options, work)
        } else {
            Graph::record_with(&shared.rig.device, options, work)
        };
        let (real, effects) = match made {
            Err(error) if recipe.shared_arena && is_arena_clash(&error) => {
                self.program.scripts[script].0.shared_arena = false;
                return self.remake(script, &Edit::Nothing, lane);
            }
            made => made?,
        };
        Ok(self.graphs[script]
            .insert(Modelled { real, effects })
            .clone())
    }

    pub fn exec(&mut self, index: usize, lane: Lane<'_>) -> Result<Modelled<GraphExec>> {
        if let Some(exec) = &self.execs[index] {
            return Ok(exec.clone());
        }
        let Modelled { real, effects } = match &self.graphs[index % SCRIPTS] {
            Some(graph) => graph.clone(),
            None => self.remake(index % SCRIPTS, &Edit::Nothing, lane)?,
        };
        let real = match real.instantiate() {
            // CUDA gives a graph with conditionals one exec at a time.
            Err(error)
                if error.kind() == ErrorKind::Unsupported
                    && count(&mut effects.clone(), |effect| {
                        matches!(effect, Effect::Branch(..))
                    }) > 0 =>
            {
                self.graphs[index % SCRIPTS] = None;
                return self.exec(index, lane);
            }
            exec => exec?,
        };
        Ok(self.execs[index].insert(Modelled { real, effects }).clone())
    }

    fn run(&mut self, key: usize, edit: &Edit, succeeds: bool, lane: Lane<'_>) -> Result<()> {
        let (shared, (_, ops)) = (self.shared, self.edited(key, edit));
        let result = shared.on(lane, |stream| {
            shared.manager.run_with(&key, stream, |q| {
                let effects = self.issue(q, &ops)?;
                ensure(succeeds, String::new).map(|()| effects)
            })
        });
        let (outcome, effects) = match result {
            Err(error) if !succeeds && error.kind() == ErrorKind::Other => return Ok(()),
            Err(error) if is_arena_clash(&error) => return Ok(()),
            result => result?,
        };
        self.buffers.memory.run(&effects);
        shared.note(match outcome {
            Outcome::Unchanged => "run unchanged",
            Outcome::Patched { .. } => "run patched",
            Outcome::Rebuilt { .. } => "run rebuilt",
            _ => "run built",
        });
        Ok(())
    }

    fn launch_while_reading(&mut self, exec: usize, slot: usize, lane: Lane<'_>) -> Result<()> {
        let mut exec = self.exec(exec, lane)?;
        let buffer @ Buffer { id, .. } = self.buffers.get(slot);
        let mut writes = |least| {
            count(
                &mut exec.effects,
                |effect| matches!(effect, Effect::Write(write) if write.to.0 == *id && write.len >= least),
            ) > 0
        };
        let guard = buffer.read().unwrap()?;
        match self.shared.on(lane, |stream| exec.real.launch(stream)) {
            Err(error) if error.kind() == ErrorKind::Busy && writes(0) => self.shared.note("busy"),
            result => {
                result?;
                ensure(!writes(1), || {
                    "an exec that writes a guarded buffer was launched".into()
                })?;
                drop(guard);
                self.buffers.memory.run(&exec.effects);
            }
        }
        Ok(())
    }

    pub fn check(&self, slot: usize, lane: Lane<'_>) -> Result<()> {
        let buffer @ Buffer { id, .. } = self.buffers.get(slot);
        let found = match buffer.read() {
            Some(guard) => guard?.to_vec(),
            None => self
                .shared
                .on(lane, |stream| stream.download(&buffer.view()?))?,
        };
        let expected = self.buffers.memory.0[*id];
        ensure(found == expected, || {
            format!("wrong value: slot {slot} holds {found:?}, not {expected:?}")
        })
    }
}
