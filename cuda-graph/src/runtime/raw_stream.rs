//! Streams that have no place in the library's ordering.

use cuda_graph_sys::{self as sys, CUstream_st};

use super::{Owned, cuda};
use crate::error::Result;

/// A new stream on the current device.
pub(crate) fn new_stream(flags: u32) -> Result<Owned<CUstream_st>> {
    // SAFETY: the output takes a new stream.
    unsafe { Owned::create(|raw| cuda!(cudaStreamCreateWithFlags(raw, flags))) }
}

/// Makes later work on `then` wait for the work so far on `first`. If `first` is being captured,
/// `then` joins that capture.
///
/// # Safety
/// Both streams are live, and `first` is of the current device.
pub(crate) unsafe fn order_streams(
    first: sys::cudaStream_t,
    then: sys::cudaStream_t,
) -> Result<()> {
    // SAFETY: the caller's promise; the output takes a new event, which a wait does not need to live.
    unsafe {
        let event =
            Owned::create(|raw| cuda!(cudaEventCreateWithFlags(raw, sys::cudaEventDisableTiming)))?;
        cuda!(cudaEventRecord(event.raw(), first))?;
        cuda!(cudaStreamWaitEvent(then, event.raw(), 0))
    }
}

/// Lets `work` issue on `theirs` what is to fall into place on `ours`.
///
/// # Safety
/// Both streams are live, and of the current device.
pub(crate) unsafe fn fork_to(
    ours: sys::cudaStream_t,
    theirs: sys::cudaStream_t,
    work: impl FnOnce() -> Result<()>,
) -> Result<()> {
    if theirs == ours {
        return work();
    }
    // SAFETY: the caller's promise.
    unsafe { order_streams(ours, theirs) }?;
    // SAFETY: as above.
    let join = || unsafe { order_streams(theirs, ours) };
    // A panic joins them too, since work may have been issued before it.
    let on_panic = scopeguard::guard((), |()| drop(join()));
    let result = work();
    scopeguard::ScopeGuard::into_inner(on_panic);
    result.and(join())
}
