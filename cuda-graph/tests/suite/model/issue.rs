//! Sends operations to a queue, and notes what they mean.

use std::ffi::c_void;

use cuda_graph::prelude::*;
use cuda_graph::{Condition, Error, ForeignOptions, Result, StructArg, View, ViewMut, sys};

use super::buffers::{Buffers, Real};
use super::program::*;
use super::sequential::{Effect, FACTOR, Write, count, mix, ramp};
use super::world::{Modelled, Shared};

/// Graphs can hold their own predecessors, which would otherwise grow exponentially.
const LARGEST_CHILD: usize = 60;

pub struct Issuer<'a> {
    pub shared: &'a Shared<'a>,
    pub buffers: &'a mut Buffers,
    pub graphs: &'a mut [Option<Modelled<Graph>>],
    pub in_body: bool,
    /// The length of the longest scratch.
    pub longest: usize,
}

impl Issuer<'_> {
    /// Issues `ops`, and then drops the scratch that they made.
    pub fn scope(&mut self, q: &mut Queue<'_>, ops: &[Op]) -> Result<Vec<Effect>> {
        let (first, mut effects) = (self.buffers.memory.0.len(), Vec::new());
        let result = self.ops(q, ops, &mut effects);
        for slot in &mut self.buffers.slots[FIRST_SCRATCH..] {
            slot.take_if(|scratch| scratch.id >= first);
        }
        result.map(|()| effects)
    }

    fn ops(&mut self, q: &mut Queue<'_>, ops: &[Op], effects: &mut Vec<Effect>) -> Result<()> {
        ops.iter().try_for_each(|op| match op {
            Op::Leaf(leaf) => self.leaf(q, *leaf, effects),
            Op::DropScratch(slot) => {
                self.buffers.slots[*slot] = None;
                Ok(())
            }
            Op::Child(script) => self.child(q, *script, effects),
            Op::Fork(ops) => q.fork(|q| self.ops(q, ops, effects)),
            Op::Join => q.join(),
            Op::Branch(form, test, bodies) => self.branch(q, *form, *test, bodies, effects),
        })
    }

    /// Makes and fills the slot's scratch, unless the slot has a buffer.
    fn provide(&mut self, q: &mut Queue<'_>, slot: usize, effects: &mut Vec<Effect>) -> Result<()> {
        if self.buffers.slots[slot].is_none() {
            let (mut scratch, value) = (
                q.scratch([LEN, LEN, self.longest][slot - FIRST_SCRATCH])?,
                effects.len() as u32,
            );
            let node = q.fill(&mut scratch, value)?;
            self.buffers.put(slot, Real::Device(scratch), [0; LEN]);
            let (kind, to) = (Kind::Fill, Part(slot, 0));
            let fill = self.buffers.effect(
                Leaf {
                    kind,
                    to,
                    from: to,
                    len: LEN,
                    value,
                },
                node,
            );
            effects.push(Effect::Write(Write { node: None, ..fill }));
        }
        Ok(())
    }

    fn leaf(&mut self, q: &mut Queue<'_>, mut leaf: Leaf, effects: &mut Vec<Effect>) -> Result<()> {
        if leaf.kind == Kind::Host && self.in_body {
            leaf.kind = Kind::Kernel;
        }
        let leaf = leaf.within(if leaf.kind == Kind::Host {
            FIRST_PINNED..FIRST_SCRATCH
        } else {
            0..SLOTS
        });
        self.provide(q, leaf.to.0, effects)?;
        if leaf.kind.has_source() {
            self.provide(q, leaf.from.0, effects)?;
        }
        let (
            Shared {
                rig, mix: kernel, ..
            },
            value,
            options,
        ) = (self.shared, leaf.value, ForeignOptions::new());
        let node = self
            .buffers
            .with_operands(leaf, |mut to, from| match leaf.kind {
                Kind::Kernel if value % 2 == 1 => mix_through_structs(q, kernel, to, from, value),
                Kind::Kernel => rig.mix(q, &mut to, &from, FACTOR, value),
                Kind::Copy => q.copy(&from, &mut to),
                Kind::Fill => q.fill(&mut to, value),
                Kind::SlowFill => rig.slow_fill(q, &mut to, value, 1),
                Kind::Upload => q.upload(&ramp(value)[..leaf.len], &mut to),
                Kind::Host => q.host((to, from), move |(to, from): (&mut [u32], &[u32])| {
                    mix(to, from, value)
                }),
                Kind::Foreign => foreign_mix(q, options, kernel, to, from, value),
                Kind::KeyedForeign => {
                    foreign_mix(q, options.key(value.into()), kernel, to, from, value)
                }
                Kind::UnorderedForeign => {
                    foreign_mix(q, options.unordered(true), kernel, to, from, value)
                }
            })?;
        effects.push(Effect::Write(self.buffers.effect(leaf, node)));
        Ok(())
    }

    fn child(&mut self, q: &mut Queue<'_>, script: usize, effects: &mut Vec<Effect>) -> Result<()> {
        if let Some(graph) = &mut self.graphs[script]
            && can_be_child(&mut graph.effects, self.in_body)
        {
            effects.push(Effect::Child(
                q.child(&graph.real)?,
                script,
                graph.effects.clone(),
            ));
        }
        Ok(())
    }

    fn branch(
        &mut self,
        q: &mut Queue<'_>,
        form: Form,
        test: Part,
        ops: &[Vec<Op>; 2],
        effects: &mut Vec<Effect>,
    ) -> Result<()> {
        self.provide(q, test.0, effects)?;
        let place = self.buffers.place(test);
        let condition = Condition::from(
            &self
                .buffers
                .get_mut(test.0)
                .view_mut()?
                .view(test.1..=test.1)?,
        );
        let was_in_body = std::mem::replace(&mut self.in_body, true);
        let mut bodies = Vec::new();
        let mut body = |q: &mut Queue<'_>, case: usize| {
            self.scope(q, &ops[case]).map(|body| bodies.push(body))
        };
        match form {
            Form::If => q.if_then(condition, |q| body(q, 0)),
            Form::IfElse => q.if_else(condition, |q, taken| body(q, usize::from(!taken))),
            Form::Switch => q.switch(condition, 2, body),
            Form::While(cap) => q.while_loop(condition, Some(cap), |q| body(q, 0)),
        }?;
        self.in_body = was_in_body;
        effects.push(Effect::Branch(form, place, bodies));
        Ok(())
    }
}

pub fn can_be_child(effects: &mut [Effect], in_body: bool) -> bool {
    let forbidden = |effect: &Effect| match effect {
        Effect::Write(write) => in_body && write.kind == Kind::Host,
        effect => matches!(effect, Effect::Branch(..)),
    };
    count(effects, forbidden) == 0 && count(effects, |_| true) <= LARGEST_CHILD
}

fn foreign_mix(
    q: &mut Queue<'_>,
    options: ForeignOptions,
    kernel: &Kernel,
    to: ViewMut<'_, u32>,
    from: View<'_, u32>,
    value: u32,
) -> Result<NodeId> {
    let len = to.len();
    // SAFETY: the kernel keeps to the two views, its module outlives every graph, and `value` is all
    // that a key must cover.
    unsafe {
        q.foreign_with(options, (to, from), |stream, (to, from)| {
            raw_mix(stream, kernel, to, from, len, value)
        })
    }
}

/// Launches the kernel `mix` as C code would.
///
/// # Safety
/// The stream is live, and both pointers are to `len` elements.
pub unsafe fn raw_mix(
    stream: sys::cudaStream_t,
    mix: &Kernel,
    mut to: *mut u32,
    mut from: *const u32,
    len: usize,
    value: u32,
) -> Result<()> {
    let mut numbers = [FACTOR, value, len as u32];
    let [a, b, n] = numbers
        .each_mut()
        .map(|number| std::ptr::from_mut(number).cast());
    let mut args: [*mut c_void; 5] = [(&raw mut to).cast(), (&raw mut from).cast(), a, b, n];
    let size = |x| sys::dim3 { x, y: 1, z: 1 };
    // SAFETY: the caller's promise; the arguments have the kernel's types.
    let status = unsafe {
        sys::cudaLaunchKernel(
            mix.as_raw(),
            size(1),
            size(32),
            args.as_mut_ptr(),
            0,
            stream,
        )
    };
    Error::check_cuda("cudaLaunchKernel", status.0)
}

/// What [`Rig::mix`](crate::rig::Rig::mix) does, with each pointer in a struct of its own.
fn mix_through_structs(
    q: &mut Queue<'_>,
    mix: &Kernel,
    to: ViewMut<'_, u32>,
    from: View<'_, u32>,
    value: u32,
) -> Result<NodeId> {
    let (len, mut dst, mut src) = (to.len(), StructArg::new(), StructArg::new());
    let args = (&*dst.push(to), &*src.push(from), FACTOR, value, len as u32);
    // SAFETY: the kernel reads `len` elements of `from`, and writes as many of `to`.
    unsafe { q.launch(mix, LaunchConfig::for_elements(len), args) }
}
