//! [`CapturedNode`].

use std::fmt;
use std::sync::Arc;

use cuda_graph_sys::cudaLaunchAttributeID;
use smallvec::SmallVec;

use crate::error::{Error, ErrorKind};
use crate::kernel::{KernelInfo, LaunchConfig, RawAttribute};
use crate::op::CopyRows;

pub(super) const WORD: usize = size_of::<usize>();

/// What CUDA rounds the size and the address of an allocation node to.
pub(super) const GRANULE: usize = 512;

/// One node of a capture, copied out of CUDA.
pub(super) struct CapturedNode {
    /// Its place in the order of issue.
    pub(super) index: usize,
    pub(super) work: CapturedWork,
    /// All that may hold an address: a kernel's arguments end to end, a copy's source and target, or the one
    /// address of any other node.
    pub(super) arguments: Vec<u8>,
    /// In the order of issue.
    pub(super) sources: SmallVec<[CapturedEdge; 2]>,
}

/// What a node does, without its addresses. It is the same in every capture.
#[derive(PartialEq)]
pub(super) enum CapturedWork {
    Kernel(CapturedKernel),
    Copy(CopyRows),
    Fill(FillRows),
    Allocate { bytes: usize },
    Free,
    Empty,
}

pub(super) struct CapturedKernel {
    pub(super) function: Arc<KernelInfo>,
    pub(super) config: LaunchConfig,
    /// Those that are not in `config`, and do not have their default value.
    pub(super) attributes: Vec<RawAttribute>,
}

/// A fill of `height` rows, each of `width` elements of `element` bytes. Rows start `pitch` bytes apart.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct FillRows {
    pub(super) value: u32,
    pub(super) element: u32,
    pub(super) width: usize,
    pub(super) height: usize,
    pub(super) pitch: usize,
}

/// An edge into a node.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct CapturedEdge {
    pub(super) from: usize,
    pub(super) is_programmatic: bool,
}

impl CapturedKernel {
    pub(super) fn differs_only_in_its_l2_window(&self, other: &Self) -> bool {
        let is_other = |(id, _): &&RawAttribute| {
            *id != cudaLaunchAttributeID::cudaLaunchAttributeAccessPolicyWindow
        };
        self.function.same(&other.function)
            && self.config == other.config
            && (self.attributes.iter().filter(is_other))
                .eq(other.attributes.iter().filter(is_other))
    }
}

impl PartialEq for CapturedKernel {
    fn eq(&self, other: &Self) -> bool {
        self.function.same(&other.function)
            && (self.config, &self.attributes) == (other.config, &other.attributes)
    }
}

impl CapturedNode {
    /// The word that starts at this byte of the arguments.
    pub(super) fn word(&self, at: usize) -> usize {
        let word = self.arguments[at..].first_chunk();
        usize::from_ne_bytes(*word.expect("a word lies inside the arguments"))
    }

    pub(super) fn kernel(&self) -> Option<&CapturedKernel> {
        match &self.work {
            CapturedWork::Kernel(kernel) => Some(kernel),
            _ => None,
        }
    }

    /// For each address of a copy or a fill, how many bytes lie between it and the end of the last row.
    pub(super) fn extents(&self) -> SmallVec<[usize; 2]> {
        let extent = |width, height: usize, pitch| height.saturating_sub(1) * pitch + width;
        match self.work {
            CapturedWork::Copy(rows) => [rows.source_pitch, rows.target_pitch]
                .map(|pitch| extent(rows.width, rows.height, pitch))
                .into(),
            CapturedWork::Fill(rows) => {
                let width = rows.width * rows.element as usize;
                SmallVec::from_elem(extent(width, rows.height, rows.pitch), 1)
            }
            _ => SmallVec::new(),
        }
    }

    /// The nodes that may still be running when it starts.
    pub(super) fn early_sources(&self) -> impl Iterator<Item = usize> {
        let early = self.sources.iter().filter(|edge| edge.is_programmatic);
        early.map(|edge| edge.from)
    }

    pub(super) fn refusal(&self, reason: impl fmt::Display) -> Error {
        refusal(self.index, &self.work, reason)
    }

    /// Says that the node shows the work to differ from call to call, in this way.
    pub(super) fn varies(&self, how: impl fmt::Display) -> Error {
        let message = format!(
            "cannot import node {} of the capture ({}): {how}. The work differs from call to call, and any one \
             graph would repeat a single call. Issue it on every call through a manager: with GraphManager::run, \
             or with GraphManager::capture if it allocates. If only its first call differs, because that loads or \
             caches something, run it once before the import",
            self.index, self.work
        );
        Error::new(ErrorKind::Varies, message)
    }
}

/// Says why node `index`, which is `what`, cannot be imported.
pub(super) fn refusal(index: usize, what: impl fmt::Display, reason: impl fmt::Display) -> Error {
    let message = format!("cannot import node {index} of the capture ({what}): {reason}");
    Error::new(ErrorKind::Unsupported, message)
}

impl fmt::Display for CapturedWork {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Kernel(kernel) => write!(f, "kernel {:?}", kernel.function.name),
            Self::Copy(_) => f.write_str("a copy"),
            Self::Fill(_) => f.write_str("a fill"),
            Self::Allocate { bytes } => write!(f, "an allocation of {bytes} bytes"),
            Self::Free => f.write_str("a free"),
            Self::Empty => f.write_str("an empty node"),
        }
    }
}
