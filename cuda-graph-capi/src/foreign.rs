//! The caller's own code inside a step: foreign work on the device, and functions on the host.

use std::ffi::{CStr, c_char, c_void};
use std::panic::resume_unwind;

use cuda_graph::binding::{Addresses, WithAddresses, with_cuda_code};
use cuda_graph::sys::CUstream_st;
use cuda_graph::{Error, ForeignOptions};

use crate::handle::get;
use crate::owner::{Owner, cgr_destructor};
use crate::queue::{cgr_queue, issue, on_queue};
use crate::status::{CGR_CALLBACK_FAILED, Failure, Result, cgr_status};
use crate::stream::cgr_stream;

/// Issues work on `stream`, a `cudaStream_t`. Any result but 0 abandons the step.
///
/// If a CUDA call fails, return its `cudaError_t`, and the message will give the cause. The library cannot take it
/// from your copy of the CUDA runtime.
pub type cgr_foreign_work =
    Option<unsafe extern "C" fn(stream: *mut CUstream_st, user: *mut c_void) -> i32>;

/// The same, given the address of each declared buffer, in order.
pub type cgr_addressed_work = Option<
    unsafe extern "C" fn(
        stream: *mut CUstream_st,
        addresses: *const *mut c_void,
        user: *mut c_void,
    ) -> i32,
>;

/// Runs on the host, given the address of each declared buffer, in order. It returns null, or else why it failed,
/// in text that lasts until its next call.
pub type cgr_host_function =
    Option<unsafe extern "C" fn(addresses: *const *mut c_void, user: *mut c_void) -> *const c_char>;

/// A sum of the choices for foreign work.
pub type cgr_foreign_flags = u32;
/// It shares nothing but its declared buffers with other foreign work, so it need not keep its order with that.
pub const CGR_FOREIGN_UNORDERED: cgr_foreign_flags = 1;
/// It may issue nothing.
pub const CGR_FOREIGN_MAY_BE_EMPTY: cgr_foreign_flags = 2;
/// It is an error if it would have to be captured, as for a collective that the other ranks do not capture again.
pub const CGR_FOREIGN_NO_CAPTURE: cgr_foreign_flags = 4;
/// It may copy from or to pageable host memory, which you keep allocated for as long as the graph.
pub const CGR_FOREIGN_ALLOW_PAGEABLE: cgr_foreign_flags = 8;

/// What it means that foreign or imported work has `returned` this.
pub(crate) fn result_of_work(returned: i32) -> cuda_graph::Result<()> {
    let Err(failure) = Failure::unless_zero(returned) else {
        return Ok(());
    };
    let code = returned as u32;
    let meaning = Error::from_cuda("a CUDA call", code).to_string();
    if returned < 0 || !meaning.contains("with cudaError") {
        return Err(Error::other(failure));
    }
    let message = format!("{failure}. If that is a cudaError_t, {meaning}");
    let failure = Failure::new(CGR_CALLBACK_FAILED, message);
    Err(with_cuda_code(Error::other(failure), code))
}

pub(crate) fn options_of(
    options: ForeignOptions,
    key: u64,
    flags: cgr_foreign_flags,
) -> Result<ForeignOptions> {
    if flags >= 2 * CGR_FOREIGN_ALLOW_PAGEABLE {
        return Err(Failure::invalid(format!(
            "the flags, {flags}, are not a sum of cgr_foreign_flags"
        )));
    }
    let options = options
        .unordered(flags & CGR_FOREIGN_UNORDERED != 0)
        .may_be_empty(flags & CGR_FOREIGN_MAY_BE_EMPTY != 0)
        .allow_pageable(flags & CGR_FOREIGN_ALLOW_PAGEABLE != 0)
        .may_capture(flags & CGR_FOREIGN_NO_CAPTURE == 0);
    Ok(if key == 0 { options } else { options.key(key) })
}

/// The whole of a function that issues foreign work.
///
/// # Safety
/// `work` keeps to its stream and to what was declared.
unsafe fn issue_foreign(
    queue: *mut cgr_queue,
    key: u64,
    flags: cgr_foreign_flags,
    work: Option<impl FnOnce(*mut CUstream_st, Addresses) -> i32>,
) -> cgr_status {
    issue(queue, |queue, next| {
        let work = work.ok_or_else(|| Failure::invalid("the foreign callback is null"))?;
        let own = next.stream.take();
        let options = own.as_ref().map(|own| own.as_own.clone());
        let options = options_of(options.unwrap_or_default(), key, flags)?;
        // SAFETY: the caller's promise.
        next.consume_buffers("foreign work", |buffers| unsafe {
            queue.foreign_with(options, WithAddresses(buffers), |stream, addresses| {
                result_of_work(work(stream, addresses))
            })
        })
    })
}

/// Runs `<<<>>>` launches, cuBLAS or any other stream-ordered code, on the buffers just declared
/// with `cgr_use_buffer`. Foreign operations also keep their order among themselves.
///
/// `work` is called at once, and in a graph what it issues is captured. It must issue something, and
/// only on the stream that it is given or on streams that it forks from and joins to that one.
///
/// If `key` is not 0, a manager skips `work` and replays what it captured last time while the key
/// and the buffers are unchanged. Hash into it everything else that the work depends on.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_foreign(
    queue: *mut cgr_queue,
    key: u64,
    work: cgr_foreign_work,
    user: *mut c_void,
) -> cgr_status {
    // SAFETY: the contract.
    unsafe {
        issue_foreign(
            queue,
            key,
            0,
            work.map(|work| move |stream, _| work(stream, user)),
        )
    }
}

/// `cgr_foreign` with flags. `work` is given its buffers' addresses, so they may be scratch.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_foreign_with(
    queue: *mut cgr_queue,
    key: u64,
    flags: cgr_foreign_flags,
    work: cgr_addressed_work,
    user: *mut c_void,
) -> cgr_status {
    // SAFETY: the contract.
    unsafe {
        let work = work.map(|work| {
            move |stream, addresses: Addresses| work(stream, addresses.as_ptr().cast(), user)
        });
        issue_foreign(queue, key, flags, work)
    }
}

/// Makes the next foreign work be given this stream, for code that is bound to one: it has the stream in a handle, uses
/// `cudaStreamPerThread`, or keeps a workspace for each stream. The work still takes its place in the step.
///
/// Nothing else may use the stream during that call. In a capture of another stream, the work may not allocate.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_next_stream(
    queue: *mut cgr_queue,
    stream: *const cgr_stream,
) -> cgr_status {
    on_queue(queue, |_, next| {
        // SAFETY: the contract.
        next.stream = Some(unsafe { get(stream) }?);
        Ok(())
    })
}

/// Runs `function` on the host, on each launch, in order with the other work on the pinned buffers just declared
/// with `cgr_use_buffer`. `destructor(user)` follows its last run.
///
/// It runs on a thread of CUDA's, and must not call CUDA or this library, or wait for work on the device. If it
/// fails, later work still runs, and the waits that cover it give `CGR_CALLBACK_FAILED`.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_host(
    queue: *mut cgr_queue,
    function: cgr_host_function,
    destructor: cgr_destructor,
    user: *mut c_void,
) -> cgr_status {
    // SAFETY: the contract.
    let owner = unsafe { Owner::new(destructor, user) };
    issue(queue, |queue, next| {
        let function = function.ok_or_else(|| Failure::invalid("the host function is null"))?;
        let run = move |addresses: Addresses| {
            // SAFETY: the contract, by which the result is null or a C string.
            unsafe {
                let reason = function(addresses.as_ptr().cast(), owner.user());
                if !reason.is_null() {
                    // That is how a Rust host function fails, and the library catches it.
                    resume_unwind(Box::new(
                        CStr::from_ptr(reason).to_string_lossy().into_owned(),
                    ));
                }
            }
        };
        next.consume_buffers("a host function", |buffers| {
            queue.host(WithAddresses(buffers), run)
        })
    })
}
