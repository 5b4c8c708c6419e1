//! Lending a queue to a C callback.

use std::cell::Cell;
use std::ffi::c_void;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicUsize, Ordering};

use cuda_graph::{NodeId, Queue};

use crate::handle::{get, put};
use crate::owner::{Owner, cgr_destructor};
use crate::pending::Pending;
use crate::status::{CGR_WRONG_CONTEXT, Failure, Result, boundary, catching, cgr_status};
use crate::stream::cgr_stream;

/// Where a `cgr_work` callback sends its operations: to a stream, a capture or a recording.
///
/// It is valid only in that callback, and on its thread. After one call on it fails, so do the rest,
/// and so does the call that ran the callback, with the first status and message. A callback can
/// therefore ignore the statuses.
pub struct cgr_queue(());

/// Issues a step's operations. Any result but 0 abandons the step.
pub type cgr_work = Option<unsafe extern "C" fn(queue: *mut cgr_queue, user: *mut c_void) -> i32>;

struct Loan<'a, 'q> {
    /// A number that is never reused, so that a stale handle is refused without being read.
    handle: *mut cgr_queue,
    queue: &'a mut Queue<'q>,
    pending: Pending,
    last: Option<NodeId>,
    /// Whether it is that of a conditional's body.
    is_body: bool,
    result: Result,
}

thread_local! {
    /// The loan to this thread's innermost callback. None while a call is using it.
    static LOAN: Cell<Option<NonNull<Loan<'static, 'static>>>> = const { Cell::new(None) };
}

/// Calls `work` with a handle to `queue`.
///
/// # Safety
/// `work` can be called with `user`, and returns.
pub(crate) unsafe fn lend(queue: &mut Queue<'_>, work: cgr_work, user: *mut c_void) -> Result {
    let work = work.ok_or_else(|| Failure::invalid("the work callback is null"))?;
    // SAFETY: the caller's promise.
    lend_to(queue, false, |handle| unsafe { work(handle, user) })
}

/// The same for the body of a conditional, which may be any kind of callback.
pub(crate) fn lend_to_body(
    queue: &mut Queue<'_>,
    body: impl FnOnce(*mut cgr_queue) -> i32,
) -> cuda_graph::Result<()> {
    lend_to(queue, true, body).map_err(cuda_graph::Error::other)
}

fn lend_to(
    queue: &mut Queue<'_>,
    is_body: bool,
    work: impl FnOnce(*mut cgr_queue) -> i32,
) -> Result {
    // Odd, unlike every other kind of handle.
    static NEXT: AtomicUsize = AtomicUsize::new(1);
    let handle = ptr::without_provenance_mut(NEXT.fetch_add(2, Ordering::Relaxed));
    let mut loan = Loan {
        handle,
        queue,
        pending: Pending::default(),
        last: None,
        is_body,
        result: Ok(()),
    };
    let outer = LOAN.replace(Some(NonNull::from(&mut loan).cast()));
    let returned = work(handle);
    LOAN.set(outer);
    loan.result?;
    Failure::unless_zero(returned)?;
    loan.pending.expect_none()
}

/// The whole of a function that takes a queue.
pub(crate) fn on_queue(
    handle: *mut cgr_queue,
    body: impl FnOnce(&mut Queue<'_>, &mut Pending) -> Result,
) -> cgr_status {
    unless_failed(handle, |loan| body(loan.queue, &mut loan.pending))
}

/// The whole of a function that issues one operation.
pub(crate) fn issue(
    handle: *mut cgr_queue,
    body: impl FnOnce(&mut Queue<'_>, &mut Pending) -> Result<NodeId>,
) -> cgr_status {
    unless_failed(handle, |loan| {
        loan.last = Some(body(loan.queue, &mut loan.pending)?);
        Ok(())
    })
}

/// The whole of a function that looks at the latest of those.
pub(crate) fn last_node(handle: *mut cgr_queue, body: impl FnOnce(NodeId) -> Result) -> cgr_status {
    unless_failed(handle, |loan| {
        body(
            loan.last
                .ok_or_else(|| Failure::invalid("the queue has had no operation yet"))?,
        )
    })
}

fn unless_failed(
    handle: *mut cgr_queue,
    body: impl FnOnce(&mut Loan<'_, '_>) -> Result,
) -> cgr_status {
    on_loan(handle, |loan| {
        if loan.result.is_ok() {
            loan.result = catching(|| body(loan));
        }
    })
}

fn on_loan(handle: *mut cgr_queue, body: impl FnOnce(&mut Loan<'_, '_>)) -> cgr_status {
    boundary(|| {
        if handle.is_null() {
            return Err(Failure::invalid("the cgr_queue is null"));
        }
        let taken = LOAN.take();
        // SAFETY: `lend_to` is further up this thread's stack, and taking the pointer made it unique.
        let result = match taken.map(|mut loan| unsafe { loan.as_mut() }) {
            Some(loan) if loan.handle == handle => catching(|| {
                body(loan);
                loan.result.clone()
            }),
            other => {
                let failure = Failure::new(
                    CGR_WRONG_CONTEXT,
                    "a queue can be used only by the callback that was given it, on its thread, and not \
                     from a callback inside that one",
                );
                // A loop's body that uses the queue around it would otherwise lose that operation unnoticed.
                if let Some(loan) = other.filter(|loan| loan.is_body && loan.result.is_ok()) {
                    loan.result = Err(failure.clone());
                }
                Err(failure)
            }
        };
        LOAN.set(taken);
        result
    })
}

/// Calls `work`, and issues each of its operations on `stream` at once, with no graph. Those issued
/// before a failure still run.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_stream_run(
    stream: *const cgr_stream,
    work: cgr_work,
    user: *mut c_void,
) -> cgr_status {
    // SAFETY: the contract.
    boundary(|| unsafe { get(stream)?.shared(|stream| lend(&mut stream.queue(), work, user)) })
}

/// Gives the queue's device.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_queue_device(queue: *mut cgr_queue, out: *mut i32) -> cgr_status {
    // SAFETY: the contract.
    on_queue(queue, |queue, _| unsafe {
        put(out, queue.device().ordinal() as i32)
    })
}

/// Calls `destructor(user)` once the graph, its execs and their launches are gone; with no graph,
/// once the callback has returned and its work is done.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_keep_alive(
    queue: *mut cgr_queue,
    destructor: cgr_destructor,
    user: *mut c_void,
) -> cgr_status {
    // SAFETY: the contract.
    let owner = unsafe { Owner::new(destructor, user) };
    // Also after a failure, since work issued before it may be using the object.
    on_loan(queue, |loan| loan.queue.keep_alive(owner))
}
