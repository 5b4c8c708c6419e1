//! Putting one buffer in another's place, wherever an exec uses it.

use std::collections::BTreeSet;
use std::sync::Arc;

use bytemuck::Pod;

use super::GraphExec;
use super::exec::ExecState;
use crate::device::Resource;
use crate::error::{Error, Refusal, Result, bail};
use crate::graph::Graph;
use crate::memory::{ALIGNMENT, MemoryRef, Region, SharedRef, Source, Target};
use crate::op::{Action, Arg, HostCall};
use crate::plan::{NodeChange, NodeWork, Plan};
use crate::track::Access;

/// Pairs of what is used now and what takes its place.
type Replacements<'a> = [(&'a Arc<Resource>, &'a Arc<Resource>)];

impl GraphExec {
    /// Makes later launches use `new` wherever they used `old`, so that new data needs no copy.
    ///
    /// Both must be whole buffers of the same length. The exec must not use `new` already, unless
    /// it only reads both. A buffer that [foreign](crate#terms) work or an
    /// [`indirect`](crate::indirect) argument uses cannot be rebound, because the library cannot
    /// see where its address is stored. Foreign work that was [imported](Graph::import) is an
    /// exception.
    ///
    /// A `GrowingBuffer` counts as a whole buffer only once it has reached its capacity.
    ///
    /// ```
    /// # use cuda_graph::prelude::*;
    /// # cuda_graph_sim::init();
    /// # let device = Device::new(0)?;
    /// # let stream = Stream::new(&device)?;
    /// let (first, second) = (stream.upload(&[1u8])?, stream.upload(&[2u8])?);
    /// let (mut out, mut next) = (stream.alloc(1)?, stream.alloc(1)?);
    /// let exec = Graph::record(&device, |q| q.copy(&first, &mut out))?.instantiate()?;
    /// exec.rebind_input(&first, &second)?;
    /// exec.rebind(&out, &mut next)?;
    /// exec.launch(&stream)?;
    /// assert_eq!(stream.download(&next)?, [2]);
    /// # Ok::<(), cuda_graph::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if the exec does not use `old`, if
    /// either is not a whole buffer, or if their sizes differ.
    /// [`Refused`](crate::ErrorKind::Refused) if the exec already uses `new`, if `new` is another
    /// kind of memory or is less aligned, or if `old` cannot be rebound.
    pub fn rebind<T: Pod, B: Target<T>>(&self, old: &B, new: &mut B) -> Result<()> {
        self.replace(&old.region(), &new.region(), Access::Write)
    }

    /// [Rebinds](Self::rebind) a buffer that the exec only reads. It takes `new` by `&`, so `new`
    /// can be shared.
    ///
    /// # Errors
    /// As for [`rebind`](Self::rebind), and [`InvalidArgument`](crate::ErrorKind::InvalidArgument)
    /// if the exec writes `old`.
    pub fn rebind_input<T: Pod, B: Source<T>>(&self, old: &B, new: &B) -> Result<()> {
        self.replace(&old.region(), &new.region(), Access::Read)
    }

    fn replace(&self, old: &Region<'_>, new: &Region<'_>, granted: Access) -> Result<()> {
        let (old, new) = self.exchangeable(old, new)?;
        self.change(|state| {
            let footprint = state.uses.footprint();
            let access = |resource: &Resource| Some(footprint.get(resource.slot)?.1.access());
            match (access(old), access(new)) {
                (None, _) => bail!(
                    InvalidArgument,
                    "the exec does not use the buffer to be replaced"
                ),
                (Some(Access::Write), _) if granted == Access::Read => bail!(
                    InvalidArgument,
                    "the exec writes the buffer to be replaced; use rebind"
                ),
                _ if Arc::ptr_eq(old, new) => Ok(()),
                (_, None) | (Some(Access::Read), Some(Access::Read)) => {
                    state.substitute(&[(old, new)])
                }
                _ => Err(Error::refused(
                    Refusal::MissingEdge,
                    "the exec already uses the new buffer; swap the two, or record again",
                )),
            }
        })
    }

    /// Makes later launches use `a` wherever they used `b`, and `b` wherever they used `a`, as
    /// iterative solvers need.
    ///
    /// Each of the two Rust values keeps its own memory, so swap the variables too if their names
    /// should go on matching their roles. The rules of [`rebind`](Self::rebind) apply.
    pub fn swap<T: Pod, B: Target<T>>(&self, a: &mut B, b: &mut B) -> Result<()> {
        let (a, b) = (a.region(), b.region());
        let ((a, b), _) = (self.exchangeable(&a, &b)?, self.exchangeable(&b, &a)?);
        self.change(|state| {
            let footprint = state.uses.footprint();
            if footprint.get(a.slot).is_none() && footprint.get(b.slot).is_none() {
                bail!(InvalidArgument, "the exec uses neither buffer");
            }
            state.substitute(&[(a, b), (b, a)])
        })
    }

    /// Whether every launch that was sound with `old` is sound with `new`.
    fn exchangeable<'a>(
        &self,
        old: &'a Region<'_>,
        new: &'a Region<'_>,
    ) -> Result<(&'a Arc<Resource>, &'a Arc<Resource>)> {
        let whole = |region: &'a Region<'_>| match region
            .resource()
            .filter(|resource| resource.bytes == region.span.len())
        {
            Some(resource) => self
                .device()
                .expect(resource.device, "buffer")
                .map(|()| resource),
            None => bail!(
                InvalidArgument,
                "only whole buffers can be rebound, not views, scratch or a buffer that can still grow"
            ),
        };
        let (old, new) = (whole(old)?, whole(new)?);
        let alignment = |resource: &Resource| (resource.address | ALIGNMENT).trailing_zeros();
        if old.bytes != new.bytes {
            bail!(
                InvalidArgument,
                "the buffers differ in size: {} and {} bytes",
                old.bytes,
                new.bytes
            );
        }
        if old.kind != new.kind || alignment(new) < alignment(old) {
            return Err(Error::refused(
                Refusal::Parameters,
                "the new buffer is of another kind of memory, or less aligned",
            ));
        }
        Ok((old, new))
    }
}

impl ExecState {
    fn substitute(&mut self, mapping: &Replacements<'_>) -> Result<()> {
        let plan = self.description.plan();
        check_declared(plan, mapping)?;
        let index = self.uses.index(plan);
        let users = mapping
            .iter()
            .flat_map(|(old, _)| index.all_users(old.slot));
        let nodes: BTreeSet<_> = users.map(|(node, ..)| node).collect();
        let mut changes = Vec::new();
        for index in nodes {
            let work = substituted(&plan.nodes[index].work, mapping)
                .map_err(|error| error.at(plan.id_of(index)))?;
            changes.push(NodeChange { index, work });
        }
        self.make_nodes_settable()?;
        self.patch_by_hand(&mut changes)
    }
}

fn replacement<'a>(arg: &Arg<'_>, mapping: &Replacements<'a>) -> Option<&'a Arc<Resource>> {
    let slot = arg.as_use()?.resource.slot;
    let (_, new) = mapping.iter().find(|(old, _)| old.slot == slot)?;
    Some(new)
}

fn address_is_fixed() -> Error {
    Error::refused(
        Refusal::Unsupported,
        "the buffer's address is held by foreign work, or where the library cannot change it",
    )
}

fn check_declared(plan: &Plan, mapping: &Replacements<'_>) -> Result<()> {
    let mut declared = plan.declared.iter();
    match declared.find_map(|arg| replacement(arg, mapping)) {
        Some(_) => Err(address_is_fixed()),
        None => Ok(()),
    }
}

fn substituted(work: &NodeWork, mapping: &Replacements<'_>) -> Result<NodeWork> {
    let mut work = work.clone();
    let is_replaced = |arg: &Arg<'_>| replacement(arg, mapping).is_some();
    if !work.args.iter().any(is_replaced) {
        return Ok(work);
    }
    if work.op().l2_argument().is_some_and(is_replaced) {
        return Err(Error::refused(
            Refusal::Attributes,
            "an L2 window lies on the buffer, and cannot be moved",
        ));
    }
    if let Some(child) = &work.child {
        check_declared(child, mapping)?;
        if !child.is_complete() {
            return Err(address_is_fixed());
        }
        let mut plan = Plan::clone(child);
        for node in &mut plan.nodes {
            node.work = substituted(&node.work, mapping)?;
        }
        return Ok(Graph::of(plan)?.as_child());
    }
    for arg in &mut work.args {
        match (replacement(arg, mapping), arg) {
            (None, _) => {}
            (Some(new), Arg::Direct(region, _) | Arg::Field(region, ..))
                if !matches!(work.action, Action::Foreign(_)) =>
            {
                region.memory = MemoryRef::Real(SharedRef::Owned(new.clone()))
            }
            _ => return Err(address_is_fixed()),
        }
    }
    if let Action::Host(call) = &work.action {
        work.action = Action::Host(HostCall::new(call.function.clone(), &work.args));
    }
    Ok(work)
}
