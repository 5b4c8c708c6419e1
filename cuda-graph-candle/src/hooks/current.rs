//! The wrapped call that this thread is in, and what the hooks do with it or without one.

use std::cell::{Cell, RefCell};
use std::ffi::{CStr, c_char};
use std::mem::ManuallyDrop;

use super::call::Call;
use super::gate::Gate;
use super::products::Product;
use super::recorder::Recorder;
use super::stream::{Context, PER_THREAD};
use super::symbols::Forward;
use super::{Address, CAPTURE_INVALIDATED, Handle, OUT_OF_MEMORY, SUCCESS, Status, events, heap};

thread_local! {
    /// It has no destructor, so hooks can use it while the thread ends.
    static CALL: RefCell<ManuallyDrop<Option<Call>>> = const { RefCell::new(ManuallyDrop::new(None)) };
    static HAS_FREED: Cell<bool> = const { Cell::new(false) };
}

/// Whether the hooks see the free of what `allocate` gives.
pub(crate) fn see<T, E>(allocate: impl FnOnce() -> Result<T, E>) -> Result<bool, E> {
    HAS_FREED.set(false);
    drop(allocate()?);
    Ok(HAS_FREED.get())
}

/// Gives `None` outside a call, and inside this function, so that the calls that we make ourselves are only forwarded.
#[inline]
fn with_call<T>(action: impl FnOnce(&mut Call) -> T) -> Option<T> {
    CALL.with(|call| call.try_borrow_mut().ok()?.as_mut().map(action))
}

/// Makes `call` this thread's, and gives the one that was.
pub(crate) fn replace_call(call: Option<Call>) -> Option<Call> {
    CALL.with_borrow_mut(|current| std::mem::replace(&mut **current, call))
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
    let _restore = with_call(|call| Restore(call.set_recording(false)));
    work()
}

/// Issues the work that this thread's call has recorded, if it has one.
pub(super) fn flush() {
    with_call(Call::flush);
}

/// Makes a call once all earlier work has been issued.
pub(super) fn after_flush(forward: Forward<'_>) -> Status {
    flush();
    forward()
}

/// The same for a call after which the GPU is idle.
pub(super) fn wait(forward: Forward<'_>) -> Status {
    with_call(Call::start_with_short_chunks);
    after_flush(forward)
}

/// The same for a download. It fails once work has been lost, so that the closure never sees junk.
pub(super) fn download(forward: Forward<'_>) -> Status {
    wait(&|| unless_failed(forward, CAPTURE_INVALIDATED))
}

/// The same for a call of cuRAND.
pub(super) fn random(forward: Forward<'_>) -> Status {
    with_call(Call::note_random);
    after_flush(forward)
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

/// Records an operation of the driver's if `add` can, and otherwise forwards it.
#[inline]
pub(super) fn record(
    stream: Handle,
    forward: Forward<'_>,
    add: impl FnOnce(&mut Recorder) -> bool,
) -> Status {
    match with_call(|call| call.record(stream, add)) {
        None => forward(),
        Some(true) => SUCCESS,
        Some(false) => unless_failed(forward, CAPTURE_INVALIDATED),
    }
}

/// The same for the runtime. Once work has been lost, the operation is left out, since its inputs may be junk.
pub(super) fn record_quietly(
    stream: Handle,
    forward: Forward<'_>,
    add: impl FnOnce(&mut Recorder) -> bool,
) -> Status {
    match with_call(|call| call.record(stream, add)) {
        Some(true) => SUCCESS,
        _ => unless_failed(forward, SUCCESS),
    }
}

/// `describe` gives the product and its stream.
pub(super) fn multiply(
    forward: Forward<'_>,
    describe: impl FnOnce() -> Option<(Product, Handle)>,
) -> Status {
    match with_call(|call| call.multiply(describe)) {
        Some(true) => SUCCESS,
        _ => forward(),
    }
}

pub(super) fn allocate(
    address: &mut Address,
    bytes: usize,
    stream: Handle,
    forward: Forward<'_>,
) -> Status {
    if let Some(block) = with_call(|call| call.allocate(bytes, stream)).flatten() {
        *address = block;
        return SUCCESS;
    }
    taking_memory(forward)
}

pub(super) fn free(address: Address, stream: Handle, forward: Forward<'_>) -> Status {
    HAS_FREED.set(true);
    if with_call(|call| call.free(address, stream)) == Some(true) {
        return SUCCESS;
    }
    heap::give_back(address, stream).unwrap_or_else(forward)
}

/// A free that names no stream. For memory that was allocated in a stream's order, CUDA takes its work to be done.
pub(super) fn free_now(address: Address, forward: Forward<'_>) -> Status {
    flush();
    heap::give_back(address, PER_THREAD).unwrap_or_else(forward)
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
