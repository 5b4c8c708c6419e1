//! Reuses events. cudarc makes two for each tensor, and on candle's default device never uses them.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use super::stream::Context;
use super::symbols::Forward;
use super::{Handle, SUCCESS, Status};
use crate::lock;

/// The flags of cudarc's events.
pub(super) const DISABLE_TIMING: u32 = 2;

/// The events that were made inside wrapped calls. They are never destroyed, so there are twice as many as there
/// have been tensors at once. A heap keeps their context alive.
struct AllEvents {
    contexts: FxHashMap<Handle, Context>,
    /// Those that no tracer has.
    spare: BTreeMap<Context, Vec<Handle>>,
}

static ALL: Mutex<AllEvents> = Mutex::new(AllEvents {
    contexts: FxHashMap::with_hasher(FxBuildHasher),
    spare: BTreeMap::new(),
});

/// Spares a program that wraps nothing the lock.
static IS_USED: AtomicBool = AtomicBool::new(false);

/// One tracer's events, which it can use with no lock.
#[derive(Default)]
pub(super) struct Events {
    /// Every event that it has handed out.
    known: FxHashSet<Handle>,
    spare: Vec<Handle>,
}

impl Events {
    /// Gives an event of the current `context`, which `create` makes if none is spare.
    #[inline]
    pub(super) fn take(
        &mut self,
        context: Context,
        create: impl FnOnce() -> Option<Handle>,
    ) -> Option<Handle> {
        self.spare.pop().or_else(|| {
            let mut all = lock(&ALL);
            let event = all
                .spare
                .entry(context)
                .or_default()
                .pop()
                .or_else(create)?;
            all.contexts.insert(event, context);
            IS_USED.store(true, Ordering::Relaxed);
            self.known.insert(event);
            Some(event)
        })
    }

    /// Says whether it has kept `event`.
    #[inline]
    pub(super) fn keep(&mut self, event: Handle) -> bool {
        let is_known = self.known.contains(&event);
        if is_known {
            self.spare.push(event);
        }
        is_known
    }
}

impl Drop for Events {
    fn drop(&mut self) {
        for &event in &self.spare {
            destroy(event, &|| SUCCESS);
        }
    }
}

/// Keeps an event for any tracer, or destroys it if no wrapped call made it.
pub(super) fn destroy(event: Handle, forward: Forward<'_>) -> Status {
    if IS_USED.load(Ordering::Relaxed) {
        let all = &mut *lock(&ALL);
        if let Some(&context) = all.contexts.get(&event) {
            all.spare.entry(context).or_default().push(event);
            return SUCCESS;
        }
    }
    forward()
}
