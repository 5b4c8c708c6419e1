//! The steps that change an exec. One that is refused must leave it as it was.

use std::mem::discriminant;

use cuda_graph::{ErrorKind, GraphExec, Result, Source};

use super::buffers::{Buffer, Real};
use super::issue::can_be_child;
use super::program::*;
use super::sequential::{Effect, FACTOR, Write, count, rename, with_node};
use super::world::{Lane, Modelled, World};
use crate::rig::swap_shared;

fn is_patchable(effect: &Effect) -> bool {
    matches!(effect, Effect::Write(Write { node: Some(_), .. }))
}

/// The two may be one buffer.
fn rebind(exec: &GraphExec, old: &impl Source<u32>, new: &impl Source<u32>) -> Result<()> {
    // SAFETY: no host function is handed the views.
    let (old, mut new) = unsafe { (old.as_view().assume_mut(), new.as_view().assume_mut()) };
    exec.rebind(&old, &mut new)
}

/// Rebinds or swaps. Buffers of two kinds have two types, so they are not tried. Nor are those that can grow.
fn exchange(exec: &GraphExec, a: &Buffer, b: &Buffer, swap: bool) -> Option<Result<()>> {
    let can = discriminant(&a.real) == discriminant(&b.real) && !matches!(a.real, Real::Growing(_));
    can.then(|| match swap {
        true => swap_shared(exec, &a.view()?, &b.view()?),
        false => rebind(exec, &a.view()?, &b.view()?),
    })
}

impl World<'_> {
    pub fn change(&mut self, step: &Step, lane: Lane<'_>) -> Result<()> {
        let index = match *step {
            Step::Tamper(key, a, b) => {
                let swap = |exec| exchange(&exec, self.buffers.get(a), self.buffers.get(b), true);
                return match self.shared.manager.get(&key).and_then(swap) {
                    Some(Err(error))
                        if !matches!(
                            error.kind(),
                            ErrorKind::Refused | ErrorKind::InvalidArgument
                        ) =>
                    {
                        Err(error)
                    }
                    _ => Ok(()),
                };
            }
            Step::Overwrite(key, script) => {
                let graph = self.remake(script, &Edit::Nothing, lane)?.real;
                return self
                    .shared
                    .manager
                    .get(&key)
                    .map_or(Ok(()), |exec| exec.update_or_rebuild(&graph).map(drop));
            }
            Step::Patch(exec, ..)
            | Step::SetChild(exec, ..)
            | Step::Toggle(exec, _)
            | Step::RebindToNew(exec, _)
            | Step::Rebind(exec, ..)
            | Step::Swap(exec, ..)
            | Step::Update(exec, _)
            | Step::UpdateOrRebuild(exec, _) => exec,
            _ => unreachable!(),
        };
        let mut exec = self.exec(index, lane)?;
        let may_refuse = !matches!(step, Step::Toggle(..) | Step::UpdateOrRebuild(..));
        match self.attempt(index % SCRIPTS, &mut exec, step, lane) {
            Err(error) if may_refuse && error.kind() == ErrorKind::Refused => {
                self.shared.note("refusal")
            }
            result => {
                if let Some(what) = result? {
                    self.shared.note(what);
                    self.execs[index] = Some(exec);
                }
            }
        }
        Ok(())
    }

    /// Names what was done, if the exec had anything to do it to.
    fn attempt(
        &mut self,
        script: usize,
        exec: &mut Modelled<GraphExec>,
        step: &Step,
        lane: Lane<'_>,
    ) -> Result<Option<&'static str>> {
        let Modelled { real, effects } = exec;
        match *step {
            Step::Patch(_, node, leaf) => with_node(effects, node, is_patchable, |effect| {
                self.patch(real, effect, leaf)
            })
            .transpose(),
            Step::Toggle(_, node) => {
                with_node(effects, node, is_patchable, |effect| toggle(real, effect)).transpose()
            }
            Step::SetChild(_, node, ref edit) => {
                let set = |effect: &mut Effect| {
                    let Effect::Child(node, script, inner) = effect else {
                        unreachable!()
                    };
                    let mut graph = self.remake(*script, edit, lane)?;
                    if can_be_child(&mut graph.effects, false) {
                        real.set_child(*node, &graph.real)?;
                        *inner = graph.effects;
                    }
                    Ok("set_child")
                };
                with_node(
                    effects,
                    node,
                    |effect| matches!(effect, Effect::Child(..)),
                    set,
                )
                .transpose()
            }
            Step::RebindToNew(_, slot) => {
                let old = self.allocate(slot, lane)?.unwrap();
                substitute(exec, &old, self.buffers.get(slot), false)
            }
            Step::Rebind(_, a, b) => {
                substitute(exec, self.buffers.get(a), self.buffers.get(b), false)
            }
            Step::Swap(_, a, b) => substitute(exec, self.buffers.get(a), self.buffers.get(b), true),
            Step::Update(_, ref edit) | Step::UpdateOrRebuild(_, ref edit) => {
                let graph = self.remake(script, edit, lane)?;
                *effects = graph.effects;
                match step {
                    Step::Update(..) => real.update(&graph.real),
                    _ => real.update_or_rebuild(&graph.real).map(drop),
                }
                .map(|()| Some("update"))
            }
            _ => unreachable!(),
        }
    }

    fn patch(&mut self, exec: &GraphExec, effect: &mut Effect, leaf: Leaf) -> Result<&'static str> {
        let Effect::Write(old) = effect else {
            unreachable!()
        };
        let (node, kind) = (
            old.node.unwrap(),
            if old.kind == Kind::Upload {
                Kind::Copy
            } else {
                old.kind
            },
        );
        let leaf = Leaf { kind, ..leaf }.within(0..FIRST_SCRATCH);
        self.buffers
            .with_operands(leaf, |mut to, from| match kind {
                Kind::Copy => exec.set_copy(node, &from, &mut to),
                Kind::Fill => exec.set_fill(node, &mut to, leaf.value),
                // SAFETY: the kernel keeps to the two views, with any launch shape.
                _ => unsafe {
                    exec.set_args(node, (to, from, FACTOR, leaf.value, leaf.len as u32))
                },
            })?;
        *old = Write {
            enabled: old.enabled,
            ..self.buffers.effect(leaf, node)
        };
        Ok("patch")
    }
}

fn toggle(exec: &GraphExec, effect: &mut Effect) -> Result<&'static str> {
    let Effect::Write(write) = effect else {
        unreachable!()
    };
    write.enabled = !write.enabled;
    match write.kind {
        // SAFETY: no kernel's bounds depend on another's result, and every loop has a cap.
        Kind::Kernel => unsafe { exec.set_kernel_enabled(write.node.unwrap(), write.enabled) },
        _ => exec.set_enabled(write.node.unwrap(), write.enabled),
    }
    .map(|()| "toggle")
}

fn substitute(
    exec: &mut Modelled<GraphExec>,
    a: &Buffer,
    b: &Buffer,
    swap: bool,
) -> Result<Option<&'static str>> {
    let uses = count(&mut exec.effects, |effect| match effect {
        Effect::Write(write) => {
            write.len > 0
                && write
                    .from
                    .iter()
                    .chain([&write.to])
                    .any(|place| place.0 == a.id)
        }
        Effect::Branch(_, test, _) => test.0 == a.id,
        Effect::Child(..) => false,
    });
    match exchange(&exec.real, a, b, swap) {
        None => return Ok(None),
        Some(Err(error)) if error.kind() == ErrorKind::InvalidArgument && uses == 0 => {
            return Ok(None);
        }
        Some(result) => result?,
    }
    rename(&mut exec.effects, |id| match id {
        _ if id == a.id => b.id,
        _ if id == b.id && swap => a.id,
        _ => id,
    });
    Ok(Some(if swap { "swap" } else { "rebind" }))
}
