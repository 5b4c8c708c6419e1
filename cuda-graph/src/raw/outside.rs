//! The memory that a graph points at and does not keep alive.

use rustc_hash::FxHashSet;

use super::{Fact, Finding, FindingKind};
use crate::device::Allocation;
use crate::error::Result;
use crate::node_id::NodeId;
use crate::track::{Span, Usage};

/// The allocations that a graph points at and does not keep alive, each with its first node.
#[derive(Default)]
pub(crate) struct OutsideAllocations(Vec<(NodeId, Allocation)>);

impl OutsideAllocations {
    /// `owned` gives the addresses that the graph keeps alive.
    pub(crate) fn of(facts: &[(NodeId, Fact)], owned: impl Iterator<Item = Span>) -> Self {
        let owned = Usage::writing(owned);
        let mut seen = FxHashSet::default();
        let outside = facts.iter().filter_map(|&(node, fact)| match fact {
            Fact::PointsInto {
                address,
                allocation,
            } if !owned.writes_byte(address) => Some((node, allocation)),
            _ => None,
        });
        Self(outside.filter(|(_, one)| seen.insert(one.id)).collect())
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Asks the driver about each allocation, and gives a node and a size for the live ones and for the freed.
    pub(crate) fn split_by_liveness(&self) -> Result<[Vec<(NodeId, usize)>; 2]> {
        let (mut live, mut freed) = (Vec::new(), Vec::new());
        for &(node, allocation) in &self.0 {
            let list = if allocation.is_live()? {
                &mut live
            } else {
                &mut freed
            };
            list.push((node, allocation.span().len()));
        }
        Ok([live, freed])
    }

    /// Fails if any allocation has been freed, even if another now has its address.
    pub(crate) fn check(&self) -> Result<()> {
        for &(_, allocation) in &self.0 {
            if !allocation.is_live()? {
                let [_, freed] = self.split_by_liveness()?;
                return Finding::of(FindingKind::FreedAllocation, freed)
                    .map_or(Ok(()), |finding| Err(finding.into_error()));
            }
        }
        Ok(())
    }
}
