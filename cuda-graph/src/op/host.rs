//! Closures that run on the host, in a stream or as a node.

use std::collections::VecDeque;
use std::ffi::c_void;
use std::sync::{Arc, Mutex};

use super::Arg;
use crate::device::{Device, Resource, Timeline, UserValue};
use crate::runtime::{lock, run_callback};

type Closure = Box<dyn FnMut(&[(usize, usize)]) + Send>;

pub(crate) struct HostFn {
    /// Every graph that holds the closure writes this, so its runs come in program order.
    pub(crate) token: Arc<Resource>,
    closure: Mutex<UserValue<Closure>>,
    /// The timeline and number of each launch that has yet to run it, to blame a panic on.
    expected: Mutex<VecDeque<(u64, u64)>>,
}

impl HostFn {
    pub(crate) fn new(device: Device, closure: Closure) -> Arc<Self> {
        let closure = Mutex::new(UserValue::new(device, closure));
        Arc::new(Self {
            token: Resource::token(device),
            closure,
            expected: Mutex::default(),
        })
    }

    /// Announces a run by the next operation on `line`.
    pub(crate) fn expect_run(&self, line: &Timeline) {
        lock(&self.expected).push_back((line.id(), line.issued() + 1));
    }

    pub(crate) fn cancel_run(&self) {
        lock(&self.expected).pop_back();
    }
}

/// A closure with the pinned memory that it is handed. A patch makes a new one.
pub(crate) struct HostCall {
    pub(crate) function: Arc<HostFn>,
    spans: Box<[(usize, usize)]>,
}

impl HostCall {
    pub(crate) fn new(function: Arc<HostFn>, args: &[Arg<'_>]) -> Arc<Self> {
        let uses = args.iter().filter_map(Arg::as_use);
        let spans = uses.map(|one| (one.address(), one.span.len())).collect();
        Arc::new(Self { function, spans })
    }

    pub(super) fn user_data(self: &Arc<Self>) -> *mut c_void {
        Arc::as_ptr(self).cast_mut().cast()
    }

    /// # Safety
    /// `data` is the [`user_data`](Self::user_data) of a call that outlives this.
    pub(super) unsafe extern "C" fn trampoline(data: *mut c_void) {
        // SAFETY: the caller's promise.
        let Self { function, spans } = unsafe { &*data.cast::<Self>() };
        let at = lock(&function.expected).pop_front();
        if let Err(message) = run_callback(|| lock(&function.closure).get_mut()(spans)) {
            function.token.device.log_panic(at, &message);
        }
    }
}
