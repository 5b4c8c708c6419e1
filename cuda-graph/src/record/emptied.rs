//! Copies and fills of nothing, under a manager.
//!
//! CUDA has no node for one, and cannot patch a node into another kind. So that an empty batch between full ones
//! costs no rebuild, the node is given harmless work on *sinks*, which are a few bytes that nothing else uses.

use std::sync::Arc;

use crate::device::{Device, MemoryKind, Resource};
use crate::error::Result;
use crate::memory::{Region, allocate_pinned};
use crate::op::{Action, Arg, Op, regions};
use crate::plan::NodeWork;
use crate::track::Access;

/// The widest element of CUDA's own fills.
const SINK_BYTES: usize = 4;

/// A sink that a node can be set to in place of `operand`. CUDA allows only memory on the same side.
pub(crate) fn sink_for(device: Device, operand: &Region<'_>) -> Result<Arc<Resource>> {
    match operand.kind().is_on_device() {
        true => (device.pool()?).allocate(device.service()?, SINK_BYTES, MemoryKind::Device),
        false => allocate_pinned(device, MemoryKind::Pinned, SINK_BYTES),
    }
}

/// The work that a node of `old` does in place of `empty`, which is of the same kind.
pub(super) fn emptied(device: Device, old: Op<'_>, empty: Op<'_>) -> Result<NodeWork> {
    let sink = |at, access| {
        let sink = sink_for(device, old.region(at))?;
        Result::<_>::Ok(Arg::Direct(Region::whole(&sink).to_static(), access))
    };
    let [first, second] = match old.action {
        Action::Copy(_) => [sink(0, Access::Read)?, sink(1, Access::Write)?],
        _ => [sink(0, Access::Write)?, Arg::value(&[0u8; SINK_BYTES])],
    };
    // The third argument marks it. After that come its temporaries, which must live as long as they did.
    let mut args = vec![first, second, Arg::NOTHING];
    let scratch = regions(empty.args).filter(|(region, _)| region.resource().is_none());
    args.extend(scratch.map(|(region, access)| Arg::Indirect(region.to_static(), access)));
    Ok(NodeWork {
        action: old.action.to_static(),
        args,
        child: None,
    })
}

/// Whether a copy or a fill is one that [`emptied`] made.
pub(super) fn is_emptied(op: Op<'_>) -> bool {
    op.args.len() > 2
}
