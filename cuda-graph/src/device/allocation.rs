//! Allocations as the driver knows them, whoever made them.

use std::ffi::c_void;
use std::ptr;

use cuda_graph_sys::driver::CUpointer_attribute as Attribute;

use crate::error::Result;
use crate::runtime::driver;
use crate::track::Span;

/// One call of `cudaMalloc` or of a relative, for device, pinned or managed memory; or one mapping of pages in a
/// reserved range of addresses, as the pools of PyTorch and ggml use.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Allocation {
    /// Unlike an address, it is never given to another allocation.
    pub(crate) id: u64,
    /// The address at which it was found. The start of a reserved range may belong to another mapping.
    found_at: usize,
    /// For a mapping this is the whole reserved range, since an array there may run on into other mappings.
    span: Span,
}

impl Allocation {
    /// The allocation that holds `address` now. It is gone as soon as its free has been called, even
    /// if that has yet to run.
    pub(crate) fn at(address: usize) -> Result<Option<Self>> {
        let (mut id, mut start, mut bytes) = (0u64, 0usize, 0usize);
        let attributes = [
            Attribute::CU_POINTER_ATTRIBUTE_BUFFER_ID,
            Attribute::CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
            Attribute::CU_POINTER_ATTRIBUTE_RANGE_SIZE,
        ];
        let outputs = [
            ptr::from_mut(&mut id).cast(),
            ptr::from_mut(&mut start).cast(),
            ptr::from_mut(&mut bytes).cast(),
        ];
        // SAFETY: each output has its attribute's type.
        unsafe { ask(address, attributes, outputs) }?;
        Ok((id != 0).then(|| Self {
            id,
            found_at: address,
            span: Span::new(start, bytes),
        }))
    }

    /// Whether the memory at `address` came from `cudaMalloc`, and not from a pool or a reserved range. Only such
    /// memory can be shared in CUDA's old way.
    pub(crate) fn is_plain(address: usize) -> Result<bool> {
        let mut is_plain = 0u64;
        let attribute = Attribute::CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE;
        // SAFETY: the output has room for a boolean of any width.
        unsafe { ask(address, [attribute], [ptr::from_mut(&mut is_plain).cast()]) }?;
        Ok(is_plain != 0)
    }

    /// The addresses that a pointer into it can reach. Two pointers may lead to the same bytes only if they
    /// have the same span.
    pub(crate) fn span(self) -> Span {
        self.span
    }

    /// Whether the allocation has not been freed. Another allocation at the same address does not count.
    pub(crate) fn is_live(self) -> Result<bool> {
        let mut id = 0u64;
        // SAFETY: the output has the attribute's type.
        unsafe {
            ask(
                self.found_at,
                [Attribute::CU_POINTER_ATTRIBUTE_BUFFER_ID],
                [ptr::from_mut(&mut id).cast()],
            )
        }?;
        Ok(id == self.id)
    }
}

/// # Safety
/// Each output is a place of its attribute's type. The address may be any number.
unsafe fn ask<const N: usize>(
    address: usize,
    mut attributes: [Attribute; N],
    mut outputs: [*mut c_void; N],
) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        driver!(cuPointerGetAttributes(
            N as _,
            attributes.as_mut_ptr(),
            outputs.as_mut_ptr(),
            address as _
        ))
    }
}
