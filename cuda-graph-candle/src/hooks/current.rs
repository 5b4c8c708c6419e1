//! The wrapped call that this thread is in, and what the hooks do with it or without one.

use std::cell::{Cell, RefCell};
use std::ffi::{CStr, c_char};
use std::hash::Hash;
use std::mem::ManuallyDrop;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread;

use super::call::{Call, Ended};
use super::gate::Gate;
use super::log::{Extent, Trace};
use super::operation::Operation;
use super::stream::{Context, PER_THREAD};
use super::symbols::Forward;
use super::{
    Address, CAPTURE_INVALIDATED, Handle, OUT_OF_MEMORY, SUCCESS, Status, events, heap, outside,
};
use crate::NotGraphable;
use crate::program::{Access, Product};

thread_local! {
    /// It has no destructor, so hooks can use it while the thread ends.
    static CALL: RefCell<ManuallyDrop<Option<Call>>> = const { RefCell::new(ManuallyDrop::new(None)) };
    static HAS_FREED: Cell<bool> = const { Cell::new(false) };
}

/// Whether the hooks see the free of what `allocate` gives.
pub(super) fn see<T, E>(allocate: impl FnOnce() -> Result<T, E>) -> Result<bool, E> {
    HAS_FREED.set(false);
    drop(allocate()?);
    Ok(HAS_FREED.get())
}

/// Gives `None` outside a call, and inside this function, so that the calls that we make ourselves are only forwarded.
#[inline]
fn with_call<T>(action: impl FnOnce(&mut Call) -> T) -> Option<T> {
    CALL.with(|call| call.try_borrow_mut().ok()?.as_mut().map(action))
}

/// Runs `work` inside `call`, and ends that even after a panic. This thread is in no other call.
pub(crate) fn run<T>(call: Call, work: impl FnOnce() -> T) -> (thread::Result<T>, Ended) {
    CALL.with_borrow_mut(|current| **current = Some(call));
    let result = catch_unwind(AssertUnwindSafe(work));
    let call = CALL.with_borrow_mut(|current| current.take());
    (result, call.expect("it was put there above").end())
}

/// Starts the log of this thread's call, which records nothing. `inputs` are taken to be temporaries of the call.
pub(crate) fn start_log(inputs: &[Extent], is_guarded: bool) -> cuda_graph::Result<()> {
    with_call(|call| call.start_log(inputs, is_guarded)).expect("this thread is in a call")
}

/// `outputs` are the whole of some tensors that were made since the log's start.
pub(crate) fn finish_log(outputs: &[Extent]) -> Trace {
    (with_call(|call| call.finish_log(outputs)).flatten()).expect("this thread has started a log")
}

/// Makes the driver serve the rest of this call's allocations.
pub(crate) fn leave_heap() {
    with_call(Call::leave_heap);
}

#[inline]
pub(super) fn end_hook() {
    with_call(Call::keep_guard);
}

/// Notes that this thread's call has done something that a replay would lack.
fn refuse(reason: impl FnOnce() -> NotGraphable) {
    with_call(|call| call.refuse(reason));
}

pub(crate) fn is_in_call() -> bool {
    with_call(|_| ()).is_some()
}

/// Runs `work` with this thread's call, if it has one, recording nothing.
pub(crate) fn without_recording<T>(work: impl FnOnce() -> T) -> T {
    struct Restore(bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            with_call(|call| call.set_recording(self.0));
        }
    }
    refuse(|| NotGraphable::other("it calls a wrapper from Traced::without_graphs"));
    let _restore = with_call(|call| Restore(call.set_recording(false)));
    work()
}

/// Issues the work that this thread's call has recorded, if it has one.
pub(super) fn flush() {
    with_call(Call::flush);
}

/// Makes a call once all earlier work has been issued. It only sets something up or asks something, so a replay can do
/// without it.
pub(super) fn after_flush(forward: Forward<'_>) -> Status {
    flush();
    forward()
}

/// The same for a call that a replay would lack.
pub(super) fn unrepeatable(forward: Forward<'_>) -> Status {
    refuse(|| {
        NotGraphable::other(
            "it waits for the GPU, or uses events, graphs or memory of its own; use Traced",
        )
    });
    after_flush(forward)
}

/// The same for a call after which the GPU is idle.
pub(super) fn wait(forward: Forward<'_>) -> Status {
    with_call(Call::start_with_short_chunks);
    unrepeatable(forward)
}

/// The same for a download. It fails once work has been lost, so that the closure never sees junk.
pub(super) fn download(forward: Forward<'_>) -> Status {
    refuse(|| NotGraphable::Downloads);
    wait(&|| unless_failed(forward, CAPTURE_INVALIDATED))
}

/// The same for a call of cuRAND.
pub(super) fn random(forward: Forward<'_>) -> Status {
    refuse(|| NotGraphable::RandomNumbers);
    with_call(Call::note_random);
    after_flush(forward)
}

/// The same for a call of a library that uses only its operands, and that `issue` makes again with other ones.
/// `describe` gives its stream and its operands, and `settings` tells it from other calls.
pub(super) fn library<const N: usize>(
    forward: Forward<'_>,
    describe: impl FnOnce() -> (Handle, [(Address, Access); N]),
    settings: impl Hash,
    issue: impl Fn([Address; N]) -> Status,
) -> Status {
    with_call(|call| call.log_library(describe, settings, issue));
    after_flush(forward)
}

/// The same for an allocation that no stream orders.
pub(super) fn allocate_now(forward: Forward<'_>) -> Status {
    unrepeatable(&|| taking_memory(forward))
}

/// The same for a call of the driver or the runtime that takes memory on the GPU.
pub(super) fn taking_memory(forward: Forward<'_>) -> Status {
    retry_if_full(OUT_OF_MEMORY, forward)
}

/// Makes a call after a flush. If its status is `full`, the heaps give back what they can spare, and it is made again.
pub(super) fn retry_if_full(full: Status, forward: Forward<'_>) -> Status {
    let status = after_flush(forward);
    if status != full || !heap::is_used() {
        return status;
    }
    with_call(Call::release_spare);
    heap::release_all_spare();
    forward()
}

fn unless_failed(forward: Forward<'_>, otherwise: Status) -> Status {
    if with_call(|call| call.has_failed()) == Some(true) {
        otherwise
    } else {
        forward()
    }
}

/// Records an operation of the driver's if it can, and otherwise forwards it.
///
/// # Safety
/// The operation's pointers are valid, and its function is loaded.
#[inline]
pub(super) unsafe fn record(stream: Handle, forward: Forward<'_>, operation: Operation) -> Status {
    // SAFETY: the caller's promise.
    match with_call(|call| unsafe { call.record(stream, operation) }) {
        None => forward(),
        Some(true) => SUCCESS,
        Some(false) => unless_failed(forward, CAPTURE_INVALIDATED),
    }
}

/// The same for the runtime. Once work has been lost, the operation is left out, since its inputs may be junk.
///
/// # Safety
/// As for [`record`].
pub(super) unsafe fn record_quietly(
    stream: Handle,
    forward: Forward<'_>,
    operation: Operation,
) -> Status {
    // SAFETY: the caller's promise.
    match with_call(|call| unsafe { call.record(stream, operation) }) {
        Some(true) => SUCCESS,
        _ => unless_failed(forward, SUCCESS),
    }
}

/// `describe` gives the product and its stream, and `addresses` are those of its matrices.
///
/// # Safety
/// The program has asked for that product.
pub(super) unsafe fn multiply(
    forward: Forward<'_>,
    addresses: [Address; 3],
    describe: impl FnOnce() -> Option<(Product, Handle)>,
) -> Status {
    // SAFETY: the caller's promise.
    match with_call(|call| unsafe { call.multiply(addresses, describe) }) {
        Some(true) => SUCCESS,
        _ => forward(),
    }
}

/// # Safety
/// `address` is valid for writes, and `forward` writes it.
pub(super) unsafe fn allocate(
    address: *mut Address,
    bytes: usize,
    stream: Handle,
    forward: Forward<'_>,
) -> Status {
    if let Some(block) = with_call(|call| call.allocate(bytes, stream)).flatten() {
        // SAFETY: the caller's promise.
        unsafe { address.write(block) };
        return SUCCESS;
    }
    let status = taking_memory(forward);
    if status == SUCCESS {
        // SAFETY: the caller's promise.
        with_call(|call| call.note_allocation(unsafe { address.read() }, bytes));
    }
    status
}

pub(super) fn free(address: Address, stream: Handle, forward: Forward<'_>) -> Status {
    HAS_FREED.set(true);
    if with_call(|call| call.free(address, stream)) == Some(true) {
        return SUCCESS;
    }
    outside::note_free(address);
    heap::give_back(address, stream).unwrap_or_else(forward)
}

/// A free that names no stream. For memory that was allocated in a stream's order, CUDA takes its work to be done.
pub(super) fn free_now(address: Address, forward: Forward<'_>) -> Status {
    outside::note_free(address);
    unrepeatable(&|| heap::give_back(address, PER_THREAD).unwrap_or_else(forward))
}

/// Destroys something, which makes CUDA wait for the whole device, as soon as that breaks no guard.
pub(super) fn destroy(job: impl FnOnce() -> Status + Send + 'static) -> Status {
    flush();
    let context = Context::current();
    Gate::of(context).once_unguarded(move || _ = context.run(job));
    SUCCESS
}

/// # Safety
/// `event` is valid for writes, and `forward` writes it.
pub(super) unsafe fn create_event(event: *mut Handle, flags: u32, forward: Forward<'_>) -> Status {
    // SAFETY: the caller's promise.
    let create = || (forward() == SUCCESS).then(|| unsafe { event.read() });
    let taken = with_call(|call| {
        let context = call.context();
        let fits = flags == events::DISABLE_TIMING && context == Context::current();
        fits.then(|| call.tracer().events.take(context, create))?
    });
    let Some(taken) = taken.flatten() else {
        return forward();
    };
    // SAFETY: the caller's promise.
    unsafe { event.write(taken) };
    SUCCESS
}

pub(super) fn destroy_event(event: Handle, forward: Forward<'_>) -> Status {
    if with_call(|call| call.tracer().events.keep(event)) == Some(true) {
        return SUCCESS;
    }
    events::destroy(event, forward)
}

/// candle looks each kernel up by its name before every launch.
///
/// # Safety
/// As for `cuModuleGetFunction`, which `forward` calls with these arguments.
pub(super) unsafe fn find_function(
    function: *mut Handle,
    module: Handle,
    name: *const c_char,
    forward: Forward<'_>,
) -> Status {
    // SAFETY: the caller's promise.
    unsafe {
        let look_up = || (forward() == SUCCESS).then(|| function.read());
        let found = with_call(|call| {
            call.tracer()
                .names
                .find(module, CStr::from_ptr(name), look_up)
        });
        let Some(found) = found.flatten() else {
            return forward();
        };
        function.write(found);
    }
    SUCCESS
}
