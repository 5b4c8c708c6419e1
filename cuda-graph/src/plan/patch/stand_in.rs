//! The harmless work that a node is given when it is to do nothing.
//!
//! CUDA cannot patch a node into another kind, has no node for a copy or a fill of nothing, and on driver 580 runs a
//! disabled node's neighbours out of order. So a kernel that is turned off launches an idle one. A copy or a fill
//! that is off, or that a manager finds to have become empty, writes a *sink*: a few bytes that nothing reads.

use std::sync::Arc;

use crate::device::{Allocation, Device, MemoryKind, Resource, SharedUse};
use crate::error::Result;
use crate::kernel::{Builtin, Dim3, Kernel, LaunchConfig};
use crate::memory::{Region, allocate_pinned};
use crate::op::{Action, Arg, Op, regions};
use crate::plan::{Node, NodeWork};
use crate::track::{Access, Span};

/// The widest element of CUDA's own fills.
const SINK_BYTES: usize = 4;

#[derive(Clone)]
pub(crate) enum StandIn {
    Idle(&'static Kernel),
    Sink(Arc<Resource>),
}

impl StandIn {
    pub(crate) fn new(device: Device, node: &Node) -> Result<Self> {
        let op = node.work.op();
        match op.action {
            Action::Copy(_) => sink_for(device, op.region(1)).map(Self::Sink),
            Action::Fill(_) => sink_for(device, op.region(0)).map(Self::Sink),
            _ if node.starts_early() => Builtin::Relay.on(device).map(Self::Idle),
            _ => Builtin::Idle.on(device).map(Self::Idle),
        }
    }

    /// The use of the sink, which is ordered and released as any buffer of the exec's is.
    pub(crate) fn sink(&self) -> Option<SharedUse<'_>> {
        match self {
            Self::Sink(sink) => Some(SharedUse::writing(sink)),
            Self::Idle(_) => None,
        }
    }

    /// What to set a node of `op` to, or `None` if CUDA cannot change such a node.
    pub(crate) fn work(&self, op: Op<'_>) -> Option<NodeWork> {
        let (action, args) = match (self, op.action) {
            (Self::Idle(idle), Action::Kernel(function, config)) => {
                // The node keeps its cluster size, which the grid must be a multiple of.
                let grid = function.attributes(config).cluster.unwrap_or(Dim3([1; 3]));
                (idle.action(LaunchConfig::new(grid, 1)), Vec::new())
            }
            (Self::Sink(sink), Action::Copy(None)) => {
                let target = first_byte(&Region::whole(sink), Access::Write);
                (
                    Action::Copy(None),
                    vec![first_byte(op.region(0), Access::Read), target],
                )
            }
            (Self::Sink(sink), &Action::Fill(kernel)) => {
                let target = Arg::Direct(Region::whole(sink).to_static(), Access::Write);
                (
                    Action::Fill(kernel),
                    vec![target, Arg::value(&[0u8; SINK_BYTES])],
                )
            }
            _ => return None,
        };
        Some(NodeWork {
            action,
            args,
            is_stand_in: true,
            ..NodeWork::empty()
        })
    }

    /// The work for `node` in place of `empty`, a copy or a fill of nothing. It uses none of the node's old buffers.
    pub(crate) fn for_empty(
        device: Device,
        node: &Node,
        empty: Op<'_>,
    ) -> Result<Option<NodeWork>> {
        let Some(mut work) = Self::new(device, node)?.work(node.work.op()) else {
            return Ok(None);
        };
        if let Action::Copy(_) = work.action {
            let source = sink_for(device, work.op().region(0))?;
            work.args[0] = first_byte(&Region::whole(&source), Access::Read);
        }
        // Its temporaries must live as long as they did.
        let scratch = regions(empty.args).filter(|(region, _)| region.resource().is_none());
        work.args
            .extend(scratch.map(|(region, access)| Arg::Indirect(region.to_static(), access)));
        Ok(Some(work))
    }
}

/// A sink that a node can be set to in place of `operand`. CUDA allows only memory on the same side, and a copy
/// cannot go from the memory of `cudaMalloc` to a pool's.
fn sink_for(device: Device, operand: &Region<'_>) -> Result<Arc<Resource>> {
    if operand.kind().is_on_device() {
        let pool = match operand
            .resource()
            .filter(|resource| resource.pool().is_none())
        {
            Some(outside) if device.run(|| Allocation::is_plain(outside.address))? => {
                device.plain_pool()
            }
            _ => device.pool(),
        };
        return pool?.allocate(device.service()?, SINK_BYTES);
    }
    allocate_pinned(device, MemoryKind::Pinned, SINK_BYTES)
}

fn first_byte(region: &Region<'_>, access: Access) -> Arg<'static> {
    let span = Span::new(region.span.start, 1);
    Arg::Direct(
        Region {
            span,
            ..region.to_static()
        },
        access,
    )
}
