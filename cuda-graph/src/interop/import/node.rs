//! One node of the capture that is being imported, with its edges.

use std::fmt;
use std::ops::Deref;

use cuda_graph_sys::cudaGraphNodeType as Type;
use smallvec::SmallVec;

use crate::error::{Error, ErrorKind};
use crate::kernel::readable_name;
use crate::raw::{ForeignNode, ForeignWork};

/// What CUDA rounds the size and the address of an allocation node to.
pub(super) const GRANULE: usize = 512;

pub(super) struct CapturedNode {
    /// The node's position in the order of issue.
    pub(super) index: usize,
    pub(super) node: ForeignNode,
    /// The edges into the node, in the order in which their sources were issued.
    pub(super) sources: SmallVec<[CapturedEdge; 2]>,
}

/// An edge into a node.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct CapturedEdge {
    pub(super) from: usize,
    pub(super) is_programmatic: bool,
}

impl Deref for CapturedNode {
    type Target = ForeignNode;

    fn deref(&self) -> &ForeignNode {
        &self.node
    }
}

impl CapturedNode {
    /// The nodes that may still be running when this one starts.
    pub(super) fn early_sources(&self) -> impl Iterator<Item = usize> {
        let early = self.sources.iter().filter(|edge| edge.is_programmatic);
        early.map(|edge| edge.from)
    }

    /// Says why the node cannot be imported.
    pub(super) fn refusal(&self, reason: impl fmt::Display) -> Error {
        let (index, what) = (self.index, self.title());
        let message = format!("cannot import node {index} of the capture ({what}): {reason}");
        Error::new(ErrorKind::Unsupported, message)
    }

    /// Says that the node shows the work to differ from call to call, in this way.
    pub(super) fn varies(&self, how: impl fmt::Display) -> Error {
        self.refusal(format_args!(
            "{how}. The work differs from call to call, and any one graph would repeat a single call. Issue it on \
             every call through a manager: with GraphManager::run, or with GraphManager::capture if it allocates. \
             If only its first call differs, because that loads or caches something, run it once before the import"
        ))
        .with_kind(ErrorKind::Varies)
    }

    pub(super) fn title(&self) -> String {
        let title = match &self.work {
            ForeignWork::Kernel(kernel) => {
                return format!("kernel {:?}", readable_name(&kernel.function.name));
            }
            ForeignWork::Allocate { bytes, .. } => {
                return format!("an allocation of {bytes} bytes");
            }
            ForeignWork::Copy(_) => "a copy",
            ForeignWork::Fill(_) => "a fill",
            ForeignWork::Free => "a free",
            ForeignWork::Empty => "an empty node",
            ForeignWork::Child(_) => "a child graph",
            ForeignWork::Other(Type::cudaGraphNodeTypeHost) => "a host function",
            ForeignWork::Other(
                Type::cudaGraphNodeTypeEventRecord | Type::cudaGraphNodeTypeWaitEvent,
            ) => "an external event",
            ForeignWork::Other(Type::cudaGraphNodeTypeConditional) => "a conditional",
            ForeignWork::Other(_) => {
                "a semaphore, a stream memory operation, or a node that CUDA does not describe"
            }
        };
        title.into()
    }
}
