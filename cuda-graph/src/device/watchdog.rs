//! A second way for a future to wake, since the driver can lose its callback when a kernel faults.

use std::mem;
use std::sync::{Mutex, Weak};
use std::thread;
use std::time::Duration;

use super::completion::Awaited;
use crate::runtime::lock;

/// Long enough that a future which CUDA wakes as usual costs no call.
const PERIOD: Duration = Duration::from_millis(500);

/// The futures that began to wait in this period. None while there is no thread.
static FRESH: Mutex<Option<Vec<Weak<Awaited>>>> = Mutex::new(None);

/// Polls `awaited` in every period after this one, until it is over or dropped.
pub(super) fn watch(awaited: Weak<Awaited>) {
    let mut fresh = lock(&FRESH);
    if fresh.is_none() {
        let named = thread::Builder::new().name("cuda-graph".into());
        if let Err(error) = named.spawn(patrol) {
            drop(fresh);
            return log::warn!("a future may miss a fault, since no thread could start: {error}");
        }
    }
    fresh.get_or_insert_default().push(awaited);
}

/// Ends once nothing waits.
fn patrol() {
    let mut old = Vec::<Weak<Awaited>>::new();
    loop {
        thread::sleep(PERIOD);
        old.retain(|awaited| awaited.upgrade().is_some_and(|awaited| !awaited.check()));
        let mut fresh = lock(&FRESH);
        old.extend(fresh.as_mut().map(mem::take).into_iter().flatten());
        old.retain(|awaited| awaited.strong_count() > 0);
        if old.is_empty() {
            *fresh = None;
            return;
        }
    }
}
