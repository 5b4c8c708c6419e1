//! What `cuda-graph-capi` needs because C has no borrows, tuples or element types.
//!
//! It is no part of the API. That crate is built from the same checkout, so this may change at any time.

use smallvec::SmallVec;

use crate::error::{Error, Result, bail};
use crate::limits::MAX_NODES;
use crate::memory::sealed::Memory;
use crate::op::{Arg, sealed};
use crate::queue::FillElement;
use crate::runtime::{Owned, cuda};
use crate::track::Access;
use crate::{
    ArgList, ConditionHandle, Device, GraphExec, LaunchConfig, ManagedBuffer, NodeId, Operand,
    Operands, PinnedBuffer, Priority, Queue, Stream, StructArg, View, ViewMut, sys,
};

/// The bytes that `buffer` stands for as a kernel's argument, with no borrow. For a growing buffer
/// that is its whole capacity.
///
/// # Safety
/// It is given to no host function that takes slices, and to no copy or fill past a growing buffer's length.
pub unsafe fn unborrowed(buffer: impl Operand) -> View<'static, u8> {
    let arg = buffer.arg();
    let (region, _) = arg.memory().expect("an operand is memory");
    View::whole(region.to_static())
}

/// A struct argument of these bytes, which is not to be a field of another.
pub fn struct_of_bytes<'a>(bytes: &[u8]) -> StructArg<'a> {
    StructArg::from_bytes(bytes, 1)
}

/// Declares a list of buffers, for a closure that is handed the address of each.
#[derive(Debug)]
pub struct WithAddresses<'a, 'b>(pub &'a ArgList<'b>);

/// The addresses of [`WithAddresses`], in order.
pub type Addresses = SmallVec<[usize; 16]>;

impl sealed::Operands for WithAddresses<'_, '_> {
    fn with_args<R>(&self, f: impl FnOnce(&[Arg<'_>]) -> R) -> R {
        sealed::Operands::with_args(&self.0, f)
    }
}

impl Operands for WithAddresses<'_, '_> {
    type ClosureArgs = Addresses;
}

impl sealed::ClosureArgs for Addresses {
    type Pointers = Self;
    type Slices<'a> = Self;

    fn pointers(spans: &mut impl Iterator<Item = (usize, usize)>) -> Self {
        spans.map(|(address, _)| address).collect()
    }

    unsafe fn slices<'a>(spans: &mut impl Iterator<Item = (usize, usize)>) -> Self::Slices<'a> {
        Self::pointers(spans)
    }
}

/// Whether the host can now read, or write, `pinned`, after waiting for that if asked to. It takes no guard, which
/// would make other threads' work on the buffer fail.
pub fn is_free(pinned: &PinnedBuffer<u8>, writes: bool, wait: bool) -> Result<bool> {
    pinned.is_free(if writes { Access::Write } else { Access::Read }, wait)
}

/// [`is_free`] for managed memory.
pub fn is_managed_free(managed: &ManagedBuffer<u8>, writes: bool, wait: bool) -> Result<bool> {
    managed.is_free(if writes { Access::Write } else { Access::Read }, wait)
}

/// A stream that waits for stream 0 and holds it up, as one from `cudaStreamCreate` does.
pub fn blocking_stream(device: &Device, priority: Priority) -> Result<Stream> {
    let (level, flags) = (priority.level(*device)?, sys::cudaStreamDefault);
    // SAFETY: the output takes a new stream, which the result then owns.
    device.run_relaxed(|| unsafe {
        let raw = Owned::create(|raw| cuda!(cudaStreamCreateWithPriority(raw, flags, level)))?;
        let stream = Stream::from_raw(raw.raw())?;
        raw.into_raw();
        Ok(stream)
    })
}

/// Says that a callback's `error` may stand for this `cudaError_t`, so that a capture can name the cause.
pub fn with_cuda_code(error: Error, code: u32) -> Error {
    error.with_call("the callback", code)
}

/// A second handle to a condition.
pub fn share_condition(handle: &ConditionHandle) -> ConditionHandle {
    ConditionHandle(handle.0.clone())
}

/// [`Queue::fill`] with an element of any size.
pub fn fill(queue: &mut Queue<'_>, target: &ViewMut<'_, u8>, element: &[u8]) -> Result<NodeId> {
    queue.fill_region(target.region(), element_for(target, element)?)
}

/// [`GraphExec::set_fill`] with an element of any size.
pub fn set_fill(
    exec: &GraphExec,
    node: NodeId,
    target: &ViewMut<'_, u8>,
    element: &[u8],
) -> Result<()> {
    exec.set_fill_region(node, target.region(), element_for(target, element)?)
}

fn element_for<'a>(target: &ViewMut<'_, u8>, bytes: &'a [u8]) -> Result<FillElement<'a>> {
    let (region, size) = (target.region(), bytes.len());
    if size == 0 || !target.len().is_multiple_of(size) {
        bail!(
            InvalidArgument,
            "the buffer's {} bytes are not a whole number of elements of {size}",
            target.len()
        );
    }
    // Scratch has no address yet, and will start at one that suits every element.
    let start = region.address().unwrap_or(region.span.start);
    let alignment = 1 << (start | size).trailing_zeros();
    Ok(FillElement { bytes, alignment })
}

/// [`GraphExec::set_config`] that keeps the options which cannot change.
///
/// # Safety
/// As for that function.
pub unsafe fn set_shape(exec: &GraphExec, node: NodeId, mut shape: LaunchConfig) -> Result<()> {
    exec.change_config(node, |current| {
        shape.attributes = current.attributes;
        *current = shape;
    })
}

/// A node's number has its index in these low bits, and its graph in the rest.
const INDEX_BITS: u32 = MAX_NODES.ilog2() + 1;

/// A node's id as one number. It is 0 for eager work.
pub fn node_to_number(node: NodeId) -> Result<u64> {
    if node.graph.leading_zeros() < INDEX_BITS {
        bail!(
            LimitExceeded,
            "the process has recorded too many graphs to number their nodes"
        );
    }
    Ok(node.graph << INDEX_BITS | u64::from(node.index))
}

/// The reverse. Any number will do, since an id is checked wherever it is used.
pub fn node_from_number(number: u64) -> NodeId {
    NodeId {
        graph: number >> INDEX_BITS,
        index: (number % (1 << INDEX_BITS)) as u32,
    }
}
