//! Steps with an ordinary mistake in the middle. Each must give the sequential model's result, or an error.

use std::ptr;

use cuda_graph::prelude::*;
use cuda_graph::{Contents, ErrorKind, Result};

use super::buffers::Real;
use super::issue::raw_mix;
use super::program::*;
use super::sequential::{Effect, FACTOR, Memory, ramp};
use super::world::{Lane, World, ensure, is_arena_clash};
use crate::rig::Mode;
use crate::support::other::{call, made};

/// The kinds of error with which the library refuses a mistake.
const REFUSALS: [ErrorKind; 5] = [
    ErrorKind::Asleep,
    ErrorKind::Busy,
    ErrorKind::Capture,
    ErrorKind::Check,
    ErrorKind::InvalidArgument,
];

/// What a mistaken step has done so far.
#[derive(Default)]
struct Progress {
    /// In the order written, which is the order that the model runs them in if the step succeeds.
    written: Vec<Effect>,
    /// Those of them that acted at once, and so stay if the step fails.
    at_once: Vec<Effect>,
}

impl World<'_> {
    /// Runs `before`, the mistake and `after` as one step.
    pub fn mistaken_step(
        &mut self,
        mode: Mode,
        [before, after]: &[Vec<Op>; 2],
        mistake: &Mistake,
        lane: Lane<'_>,
    ) -> Result<()> {
        let (shared, mut progress) = (self.shared, Progress::default());
        if let Mistake::Launch(exec) = *mistake {
            self.exec(exec, lane)?;
        }
        let step = |q: &mut Queue<'_>| {
            progress.written = self.issue(q, before)?;
            self.make_mistake(q, mistake, &mut progress, lane)?;
            progress.written.extend(self.issue(q, after)?);
            Ok(())
        };
        let result = match mode {
            // One key, so that the step is often compared with an earlier one.
            Mode::Managed => shared
                .on(lane, |stream| shared.manager.run(&SCRIPTS, stream, step))
                .map(drop),
            _ => mode.run(&mut shared.rig.stream(), step),
        };
        if let Mistake::Sleep(slot) = *mistake
            && let Real::Growing(buffer) = &mut self.buffers.get_mut(slot).real
        {
            buffer.wake()?;
        }
        match result {
            Ok(()) => {
                self.buffers.memory.run(&progress.written);
                shared.note(mistake.names()[0]);
            }
            Err(error) if REFUSALS.contains(&error.kind()) || is_arena_clash(&error) => {
                self.buffers.memory.run(&progress.at_once);
                shared.note(mistake.names()[1]);
            }
            Err(error) => return Err(error),
        }
        (0..FIRST_SCRATCH).try_for_each(|slot| self.check(slot, lane))
    }

    fn make_mistake(
        &mut self,
        q: &mut Queue<'_>,
        mistake: &Mistake,
        progress: &mut Progress,
        lane: Lane<'_>,
    ) -> Result<()> {
        let shared = self.shared;
        let at_once = match *mistake {
            Mistake::HostWrite(slot, value) => {
                self.buffers.get_mut(slot).write().unwrap()?.fill(value);
                let (kind, to, from) = (Kind::Fill, Part(slot, 0), Part(slot, 0));
                let leaf = Leaf {
                    kind,
                    to,
                    from,
                    len: LEN,
                    value,
                };
                vec![Effect::Write(self.buffers.effect(leaf, None))]
            }
            Mistake::Download(slot) => {
                let buffer = self.buffers.get(slot);
                let found = shared.on(lane, |stream| stream.download(&buffer.view()?))?;
                let mut model = Memory(self.buffers.memory.0.clone());
                model.run(&progress.written);
                let expected = model.0[buffer.id];
                return ensure(found == expected, || {
                    format!("wrong value: a download in a step gave {found:?}, not {expected:?}")
                });
            }
            Mistake::Eager(leaf) => {
                let ops = [Op::Leaf(leaf.within(0..FIRST_SCRATCH))];
                shared.on(lane, |stream| self.issue(&mut stream.queue(), &ops))?
            }
            Mistake::Launch(exec) => {
                let exec = self.exec(exec, lane)?;
                shared.on(lane, |stream| exec.real.launch(stream))?;
                exec.effects
            }
            Mistake::Sleep(slot) => {
                if let Real::Growing(buffer) = &mut self.buffers.get_mut(slot).real {
                    buffer.sleep(Contents::Keep)?;
                }
                Vec::new()
            }
            Mistake::Miswritten(slip, leaf) => {
                let leaf = Leaf {
                    kind: slip.meaning(),
                    len: leaf.len.max(1),
                    ..leaf
                };
                let leaf = leaf.within(0..FIRST_SCRATCH);
                self.buffers.with_operands(leaf, |to, from| {
                    slip.issue(q, &shared.mix, to, from, leaf.value)
                })?;
                let effect = self.buffers.effect(leaf, None);
                progress.written.push(Effect::Write(effect));
                Vec::new()
            }
        };
        progress.written.extend_from_slice(&at_once);
        progress.at_once = at_once;
        Ok(())
    }
}

impl Slip {
    /// What the operation does when it is run eagerly.
    fn meaning(self) -> Kind {
        match self {
            Self::LocalVec => Kind::Upload,
            Self::CopyIntoInput | Self::Stream0 | Self::CudaMalloc => Kind::Copy,
            _ => Kind::Kernel,
        }
    }

    fn issue(
        self,
        q: &mut Queue<'_>,
        mix: &Kernel,
        to: cuda_graph::ViewMut<'_, u32>,
        from: cuda_graph::View<'_, u32>,
        value: u32,
    ) -> Result<NodeId> {
        let (len, target, source) = (to.len(), to.as_raw(), from.as_raw());
        let (config, n) = (LaunchConfig::for_elements(len), len as u32);
        let kind = cuda_graph::sys::cudaMemcpyKind::cudaMemcpyDefault;
        // SAFETY: each breaks its contract on purpose, in a way that the library must mend or refuse.
        unsafe {
            let copy = |raw, to: *mut u32, from: *const u32| {
                call!(cudaMemcpyAsync(to.cast(), from.cast(), 4 * len, kind, raw))
            };
            match self {
                Self::KernelByAddress => q.launch(
                    mix,
                    config,
                    (target as usize, source as usize, FACTOR, value, n),
                ),
                Self::FloatForInteger => q.launch(mix, config, (to, from, FACTOR, value as f32, n)),
                Self::ScratchAddress => {
                    let mut scratch = q.scratch(len)?;
                    q.copy(&from, &mut scratch)?;
                    let address = scratch.as_raw() as usize;
                    q.launch(mix, config, (to, address, FACTOR, value, n))
                }
                Self::ForeignByAddress => {
                    q.foreign((), |raw, ()| raw_mix(raw, mix, target, source, len, value))
                }
                Self::CopyIntoInput => {
                    q.foreign((to.view(..)?, from), |raw, _| copy(raw, target, source))
                }
                Self::LocalVec => q.foreign((to,), |raw, _| {
                    let mut local = ramp(value).to_vec();
                    let copied = copy(raw, target, local.as_ptr());
                    local.fill(0);
                    copied
                }),
                Self::Stream0 => q.foreign((to, from), |raw, _| {
                    raw_mix(raw, mix, target, source, 0, 0)?;
                    copy(ptr::null_mut(), target, source)
                }),
                Self::CudaMalloc => q.foreign((to, from), |raw, _| {
                    let temporary = made(|address| call!(cudaMalloc(address, 4 * len)))?;
                    copy(raw, temporary.cast(), source)?;
                    copy(raw, target, temporary.cast())?;
                    call!(cudaFree(temporary))
                }),
            }
        }
    }
}

impl Mistake {
    /// What the tally calls a step with this mistake that was right, and one that was refused.
    fn names(&self) -> [&'static str; 2] {
        match self {
            Self::HostWrite(..) => ["harmless host write", "refused host write"],
            Self::Download(_) => ["harmless download", "refused download"],
            Self::Eager(_) => ["harmless eager work", "refused eager work"],
            Self::Launch(_) => ["harmless launch", "refused launch"],
            Self::Sleep(_) => ["harmless sleep", "refused sleep"],
            Self::Miswritten(..) => ["mended slip", "refused slip"],
        }
    }
}
