//! Reuses events. cudarc makes two for each tensor, and on candle's default device never uses them.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use rustc_hash::{FxBuildHasher, FxHashMap};

use super::current::context_of_call;
use super::stream::Context;
use super::symbols::Forward;
use super::{Handle, SUCCESS, Status};
use crate::lock;

/// The flags of cudarc's events.
const DISABLE_TIMING: u32 = 2;

/// For each context. A training step can have a few thousand tensors at once.
const MOST_SPARE: usize = 1 << 14;

struct Events {
    /// The events that were made inside wrapped calls, whether in use or spare.
    contexts: FxHashMap<Handle, Context>,
    spare: BTreeMap<Context, Vec<Handle>>,
}

static EVENTS: Mutex<Events> = Mutex::new(Events {
    contexts: FxHashMap::with_hasher(FxBuildHasher),
    spare: BTreeMap::new(),
});

/// Spares a program that wraps nothing the lock.
static IS_USED: AtomicBool = AtomicBool::new(false);

/// # Safety
/// `event` is valid for writes, and `forward` writes it.
pub(super) unsafe fn create(event: *mut Handle, flags: u32, forward: Forward<'_>) -> Status {
    // A heap keeps the context of a call alive, and so its events. Another context could be destroyed.
    let Some(context) = context_of_call().filter(|_| flags == DISABLE_TIMING) else {
        return forward();
    };
    let mut events = lock(&EVENTS);
    if let Some(spare) = events.spare.entry(context).or_default().pop() {
        // SAFETY: the caller's promise.
        unsafe { event.write(spare) };
        return SUCCESS;
    }
    let status = forward();
    if status == SUCCESS {
        IS_USED.store(true, Ordering::Relaxed);
        // SAFETY: the caller's promise.
        events.contexts.insert(unsafe { event.read() }, context);
    }
    status
}

pub(super) fn destroy(event: Handle, forward: Forward<'_>) -> Status {
    if IS_USED.load(Ordering::Relaxed) {
        let events = &mut *lock(&EVENTS);
        if let Some(&context) = events.contexts.get(&event) {
            let spare = events.spare.entry(context).or_default();
            if spare.len() < MOST_SPARE {
                spare.push(event);
                return SUCCESS;
            }
            events.contexts.remove(&event);
        }
    }
    forward()
}
