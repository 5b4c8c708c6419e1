//! The few things about a graph's nodes that decide where the graph may be used.

use cuda_graph_sys::cudaGraphNodeType as Type;

use super::ForeignWork;
use crate::error::{Result, bail};
use crate::kernel::{Attributes, RawAttribute, has_priority};
use crate::limits::{MAX_NESTING, MAX_NODES};

/// A summary of a graph and its children.
#[derive(Clone, Default, PartialEq, Eq)]
pub(crate) struct GraphSummary {
    pub(crate) nodes: usize,
    pub(crate) nesting: usize,
    pub(crate) allocates: bool,
    pub(crate) conditional: bool,
    /// Whether there is a host, event or other node that a conditional's body cannot hold.
    pub(crate) leaves_device: bool,
    pub(crate) prioritized: bool,
    /// The kernels that have any attributes, by position. An update may report success and yet keep the old ones.
    pub(crate) attributes: Vec<(usize, FixedAttributes)>,
}

/// The parts of a launch that no update can change.
#[derive(Clone, Default, PartialEq, Eq)]
pub(crate) struct FixedAttributes {
    pub(crate) of_config: Attributes,
    pub(crate) raw: Vec<RawAttribute>,
    /// The nodes from which the kernel has a programmatic edge.
    pub(crate) programmatic_sources: Vec<u32>,
}

impl GraphSummary {
    /// CUDA cannot clone or nest such a graph, and allows it one exec at a time.
    pub(crate) fn is_unique(&self) -> bool {
        self.allocates || self.conditional
    }

    /// Notes the attributes of the next node, which the caller then counts.
    #[inline]
    pub(crate) fn add_attributes(&mut self, fixed: FixedAttributes) {
        if !(fixed.of_config.is_plain()
            && fixed.raw.is_empty()
            && fixed.programmatic_sources.is_empty())
        {
            self.prioritized |= has_priority(&fixed.of_config, &fixed.raw);
            self.attributes.push((self.nodes, fixed));
        }
    }

    /// Adds the nodes of `other`, which lie inside `level` children or bodies.
    pub(crate) fn append(&mut self, other: &Self, level: usize) {
        for (at, fixed) in &other.attributes {
            self.attributes.push((self.nodes + at, fixed.clone()));
        }
        self.nodes += other.nodes;
        self.nesting = self.nesting.max(level + other.nesting);
        self.allocates |= other.allocates;
        self.conditional |= other.conditional;
        self.leaves_device |= other.leaves_device;
        self.prioritized |= other.prioritized;
    }

    /// Adds a node that other code made. A child's own nodes are added separately.
    pub(super) fn add_foreign(&mut self, work: &ForeignWork) {
        match work {
            ForeignWork::Kernel(kernel) => self.add_attributes(FixedAttributes {
                of_config: kernel.config.attributes,
                raw: kernel.attributes.clone(),
                programmatic_sources: Vec::new(),
            }),
            ForeignWork::Allocate { .. } | ForeignWork::Free => self.allocates = true,
            ForeignWork::Other(Type::cudaGraphNodeTypeConditional) => self.conditional = true,
            ForeignWork::Other(Type::cudaGraphNodeTypeKernel | Type::cudaGraphNodeTypeMemcpy) => {}
            ForeignWork::Other(_) => self.leaves_device = true,
            ForeignWork::Copy(_)
            | ForeignWork::Fill(_)
            | ForeignWork::Empty
            | ForeignWork::Child(_) => {}
        }
        self.nodes += 1;
    }

    pub(crate) fn check_limits(nodes: usize, nesting: usize) -> Result<()> {
        if nodes > MAX_NODES {
            bail!(
                LimitExceeded,
                "the graph has more than {MAX_NODES} nodes, those of its children included"
            );
        }
        if nesting > MAX_NESTING {
            bail!(
                LimitExceeded,
                "child graphs and conditionals are nested more than {MAX_NESTING} deep"
            );
        }
        Ok(())
    }
}
