//! A copy on the host of the memory that imported work points at.

use std::ffi::c_void;

use cuda_graph_sys::{self as sys, cudaMemcpyKind};

use super::pointers::PAGE;
use crate::device::Allocation;
use crate::error::{Error, ErrorKind, Result};
use crate::raw::WORD;
use crate::runtime::cuda;
use crate::track::{Span, Usage};

/// Pieces of memory, each with its address. None is longer than a page.
pub(super) struct Contents(Vec<(usize, Vec<u8>)>);

impl Contents {
    /// Reads those of `addresses` that have memory, which in a reserved range need not be all.
    ///
    /// # Safety
    /// `stream` is live, and the memory is not freed or used by other work while the result is in use.
    pub(super) unsafe fn read(addresses: &Usage, stream: sys::cudaStream_t) -> Result<Self> {
        let mut pieces = Vec::new();
        for (span, _) in addresses.iter() {
            let mut start = span.start;
            while start < span.end {
                let mut end = span.end.min((start + 1).next_multiple_of(PAGE));
                if let Some(allocation) = Allocation::at(start)? {
                    // No copy may run from one allocation into the next.
                    end = end.min(allocation.span().end);
                    // SAFETY: the caller's promise.
                    pieces.push((start, unsafe {
                        download(Span::new(start, end - start), stream)
                    }?));
                }
                start = end;
            }
        }
        Ok(Self(pieces))
    }

    /// Whether the memory still holds these contents, apart from the words that `are_alike`.
    ///
    /// # Safety
    /// As for [`read`](Self::read).
    pub(super) unsafe fn are_current(
        &self,
        stream: sys::cudaStream_t,
        are_alike: impl Fn(usize, usize) -> bool,
    ) -> Result<bool> {
        for (start, old) in &self.0 {
            // SAFETY: the caller's promise.
            let new = unsafe { download(Span::new(*start, old.len()), stream) }?;
            let is_same = |(old, new): (&[u8], &[u8])| match (old.try_into(), new.try_into()) {
                _ if old == new => true,
                (Ok(old), Ok(new)) => {
                    are_alike(usize::from_ne_bytes(old), usize::from_ne_bytes(new))
                }
                _ => false,
            };
            if *old != new && !old.chunks(WORD).zip(new.chunks(WORD)).all(is_same) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Writes back the pieces that have changed. The others may be read-only.
    ///
    /// # Safety
    /// As for [`read`](Self::read).
    pub(super) unsafe fn restore(&self, stream: sys::cudaStream_t) -> Result<()> {
        for (start, old) in &self.0 {
            // SAFETY: the caller's promise, and both sides are as long as the piece.
            unsafe {
                if download(Span::new(*start, old.len()), stream)? != *old {
                    copy(
                        *start as *mut c_void,
                        old.as_ptr().cast(),
                        old.len(),
                        stream,
                    )?;
                }
            }
        }
        Ok(())
    }
}

/// # Safety
/// `stream` is live, and `span` lies in one live allocation.
unsafe fn download(span: Span, stream: sys::cudaStream_t) -> Result<Vec<u8>> {
    let mut bytes = Vec::<u8>::new();
    bytes.try_reserve_exact(span.len()).map_err(|error| {
        let message = format!("the host has no room for a copy of the work's memory: {error}");
        Error::new(ErrorKind::OutOfMemory, message)
    })?;
    bytes.resize(span.len(), 0);
    // SAFETY: the caller's promise, and the vector is as long as the span.
    unsafe {
        copy(
            bytes.as_mut_ptr().cast(),
            span.start as *const c_void,
            span.len(),
            stream,
        )
    }?;
    Ok(bytes)
}

/// # Safety
/// `stream` is live, and both sides have so many bytes.
unsafe fn copy(
    to: *mut c_void,
    from: *const c_void,
    bytes: usize,
    stream: sys::cudaStream_t,
) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        cuda!(cudaMemcpyAsync(
            to,
            from,
            bytes,
            cudaMemcpyKind::cudaMemcpyDefault,
            stream
        ))?;
        cuda!(cudaStreamSynchronize(stream))
    }
}
