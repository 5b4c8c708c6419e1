//! A node that other code made, as plain data.

use std::ops::Range;
use std::sync::Arc;

use cuda_graph_sys::{cudaGraphNodeType, cudaMemcpyKind};
use smallvec::{SmallVec, smallvec};

use super::RawNode;
use crate::kernel::{DriverFunction, LaunchConfig, RawAttribute};

/// The size of an address.
pub(crate) const WORD: usize = size_of::<usize>();

#[derive(PartialEq)]
pub(crate) struct ForeignNode {
    pub(crate) handle: RawNode,
    pub(crate) work: ForeignWork,
    /// All that may hold an address: a kernel's arguments end to end, a copy's source and target, or the one
    /// address of a fill, an allocation or a free.
    pub(crate) arguments: Vec<u8>,
}

/// What a node does, without its addresses.
#[derive(PartialEq)]
pub(crate) enum ForeignWork {
    Kernel(ForeignKernel),
    Copy(ForeignCopy),
    Fill(FillRows),
    /// `device` is `None` unless the memory is for one device alone.
    Allocate {
        bytes: usize,
        device: Option<i32>,
    },
    Free,
    Empty,
    Child(Vec<ForeignNode>),
    /// A node of any other type, or one that CUDA will not describe.
    Other(cudaGraphNodeType),
}

#[derive(PartialEq)]
pub(crate) struct ForeignKernel {
    pub(crate) function: Arc<DriverFunction>,
    pub(crate) config: LaunchConfig,
    /// The attributes that `config` cannot hold, unless they have their default value.
    pub(crate) attributes: Vec<RawAttribute>,
}

/// A copy of `layers` stacks of rows. A side that is a CUDA array has the address 0.
#[derive(PartialEq)]
pub(crate) struct ForeignCopy {
    pub(crate) rows: CopyRows,
    pub(crate) layers: usize,
    /// For the source and the target, the bytes from the start of the first row to the end of the last.
    pub(super) extents: [usize; 2],
    pub(super) direction: cudaMemcpyKind,
}

/// A strided copy, in bytes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct CopyRows {
    pub(crate) width: usize,
    pub(crate) height: usize,
    pub(crate) source_pitch: usize,
    pub(crate) target_pitch: usize,
}

/// A fill of `height` rows, each of `width` elements of `element` bytes. Rows start `pitch` bytes apart.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct FillRows {
    pub(crate) value: u32,
    pub(crate) element: u32,
    pub(crate) width: usize,
    pub(crate) height: usize,
    pub(crate) pitch: usize,
}

impl ForeignNode {
    /// The word that starts at this byte of the arguments.
    pub(crate) fn word(&self, at: usize) -> usize {
        bytemuck::pod_read_unaligned(&self.arguments[at..at + WORD])
    }

    pub(crate) fn kernel(&self) -> Option<&ForeignKernel> {
        match &self.work {
            ForeignWork::Kernel(kernel) => Some(kernel),
            _ => None,
        }
    }

    /// Where each of a kernel's arguments lies in `arguments`.
    pub(crate) fn argument_bytes(&self) -> impl Iterator<Item = Range<usize>> {
        let parameters = self.kernel().map(|kernel| &kernel.function.parameters);
        parameters.into_iter().flatten().scan(0, |end, parameter| {
            *end += parameter.len();
            Some(*end - parameter.len()..*end)
        })
    }

    /// For each address of a copy or a fill, how many bytes lie between it and the end of the last row.
    pub(crate) fn extents(&self) -> SmallVec<[usize; 2]> {
        match &self.work {
            ForeignWork::Copy(copy) => copy.extents.into(),
            ForeignWork::Fill(rows) => {
                let last_row = rows.height.saturating_sub(1) * rows.pitch;
                smallvec![last_row + rows.width * rows.element as usize]
            }
            _ => SmallVec::new(),
        }
    }
}

/// Where the words of an argument start that are placed as pointers would be.
pub(crate) fn word_starts(argument: Range<usize>) -> impl Iterator<Item = usize> {
    (0..argument.len() / WORD).map(move |word| argument.start + word * WORD)
}
