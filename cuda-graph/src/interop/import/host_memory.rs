//! Telling which kind of host memory an address lies in, if any.

use cuda_graph_sys::{self as sys, cudaMemoryType};

use crate::device::Device;
use crate::error::Result;
use crate::runtime::{cuda, out};
use crate::track::Span;

/// The plain host memory that kernels can use. That is none, except on a GH200 or with HMM.
#[derive(Default)]
pub(super) struct PageableMemory {
    /// The process's mappings, in rising order.
    mapped: Vec<Span>,
    stack_top: usize,
}

impl PageableMemory {
    /// The closure's local variables lay below `stack_top`.
    pub(super) fn open_to(device: Device, stack_top: usize) -> Self {
        if device.properties().pageableMemoryAccess == 0 {
            return Self::default();
        }
        let mapping = |line: &str| {
            let (start, end) = line.split_once(' ')?.0.split_once('-')?;
            let [start, end] = [start, end].map(|hex| usize::from_str_radix(hex, 16).ok());
            Some(Span::new(start?, end? - start?))
        };
        let mapped = match std::fs::read("/proc/self/maps") {
            Ok(list) => String::from_utf8_lossy(&list)
                .lines()
                .filter_map(mapping)
                .collect(),
            // Without the list, any large number may be an address.
            Err(_) => vec![Span::new(0, usize::MAX)],
        };
        Self { mapped, stack_top }
    }

    /// Whether `word` points into the memory or just past an end. cuBLAS passes the addresses of its scalars beside
    /// their values, and those do not count if they were local variables of the closure, which no launch can use.
    pub(super) fn contains(&self, word: usize) -> bool {
        let at = self.mapped.partition_point(|span| span.end < word);
        let is_mapped = self.mapped.get(at).is_some_and(|span| span.start <= word);
        is_mapped && !(word < self.stack_top && was_on_the_stack(word))
    }
}

/// Whether `word` may be the address of a local variable of a call that this thread has since returned from.
pub(super) fn was_on_the_stack(word: usize) -> bool {
    /// Less than a thread's stack, so that no device memory lies this close.
    const REACH: usize = 1 << 19;
    let local = 0u8;
    std::ptr::from_ref(&local).addr().abs_diff(word) < REACH
}

/// Whether `address` is in pinned host memory.
pub(super) fn is_on_host(address: usize) -> Result<bool> {
    Ok(attributes(address)?.type_ == cudaMemoryType::cudaMemoryTypeHost)
}

fn attributes(address: usize) -> Result<sys::cudaPointerAttributes> {
    // SAFETY: the call accepts any address, and the output is a valid place.
    out(|attributes| unsafe { cuda!(cudaPointerGetAttributes(attributes, address as *const _)) })
}

/// Whether `address` is in pinned or managed memory that the host may read even while kernels run.
pub(super) fn is_readable(device: Device, address: usize) -> Result<bool> {
    let found = attributes(address)?;
    let is_managed = found.type_ == cudaMemoryType::cudaMemoryTypeManaged;
    Ok(found.hostPointer.addr() == address
        && (!is_managed || device.properties().concurrentManagedAccess != 0))
}
