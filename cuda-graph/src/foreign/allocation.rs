//! Allocations as the driver knows them, whoever made them.

use std::ffi::c_void;
use std::ptr;

use cuda_graph_sys::driver::CUpointer_attribute as Attribute;
use rustc_hash::FxHashSet;

use super::{Fact, Finding, FindingKind};
use crate::error::Result;
use crate::node_id::NodeId;
use crate::runtime::driver;
use crate::track::{Access, Span, Usage};

/// One call of `cudaMalloc` or of a relative, for device, pinned or managed memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Allocation {
    /// Unlike an address, it is never given to another allocation.
    id: u64,
    start: usize,
    bytes: usize,
}

impl Allocation {
    /// The allocation that holds `address` now. It is gone as soon as its free has been called, even
    /// if that has yet to run.
    pub(crate) fn at(address: usize) -> Result<Option<Self>> {
        let (mut id, mut start, mut bytes) = (0u64, 0usize, 0usize);
        let mut attributes = [
            Attribute::CU_POINTER_ATTRIBUTE_BUFFER_ID,
            Attribute::CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
            Attribute::CU_POINTER_ATTRIBUTE_RANGE_SIZE,
        ];
        let mut outputs: [*mut c_void; 3] = [
            ptr::from_mut(&mut id).cast(),
            ptr::from_mut(&mut start).cast(),
            ptr::from_mut(&mut bytes).cast(),
        ];
        // SAFETY: each output has its attribute's type. The call accepts any address.
        unsafe {
            driver!(cuPointerGetAttributes(
                3,
                attributes.as_mut_ptr(),
                outputs.as_mut_ptr(),
                address as _
            ))
        }?;
        Ok((id != 0).then_some(Self { id, start, bytes }))
    }
}

/// The allocations that a graph points at and does not keep alive, each with its first node.
#[derive(Default)]
pub(crate) struct OutsideAllocations(Vec<(NodeId, Allocation)>);

impl OutsideAllocations {
    /// `owned` gives the addresses that the graph keeps alive.
    pub(crate) fn of(facts: &[(NodeId, Fact)], owned: impl Iterator<Item = Span>) -> Self {
        let owned = Usage::of(owned.map(|span| (span, Access::Write)));
        let mut seen = FxHashSet::default();
        let outside = facts.iter().filter_map(|&(node, fact)| match fact {
            Fact::PointsInto {
                address,
                allocation,
            } if !owned.conflicts(Span::new(address, 1), Access::Read) => Some((node, allocation)),
            _ => None,
        });
        Self(outside.filter(|(_, one)| seen.insert(one.id)).collect())
    }

    /// Asks the driver about each, and gives a node and a size for the live ones and for the freed.
    pub(super) fn split_by_liveness(&self) -> Result<[Vec<(NodeId, usize)>; 2]> {
        let (mut live, mut freed) = (Vec::new(), Vec::new());
        for &(node, allocation) in &self.0 {
            let list = if is_live(allocation)? {
                &mut live
            } else {
                &mut freed
            };
            list.push((node, allocation.bytes));
        }
        Ok([live, freed])
    }

    /// Fails if any has been freed, even if another allocation now has its address.
    pub(crate) fn check(&self) -> Result<()> {
        for &(_, allocation) in &self.0 {
            if !is_live(allocation)? {
                let [_, freed] = self.split_by_liveness()?;
                return Finding::of(FindingKind::FreedAllocation, freed)
                    .map_or(Ok(()), |finding| Err(finding.into_error()));
            }
        }
        Ok(())
    }
}

fn is_live(allocation: Allocation) -> Result<bool> {
    Ok(Allocation::at(allocation.start)?.is_some_and(|now| now.id == allocation.id))
}
