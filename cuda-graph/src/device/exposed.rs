//! The buffers whose addresses the program knows, and which it can therefore use without naming them.
//!
//! A buffer is *exposed* once `as_raw` or foreign work has been given its address, or if it wraps other code's
//! memory. This table leads from an address back to the buffer, so that work which is given only the address is
//! ordered and keeps the buffer alive all the same. Other buffers cost nothing here.
//!
//! The table's lock may be taken in a host function, so no CUDA call is made and no other lock is taken under it.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

use super::{Device, Resource};
use crate::runtime::{forked, lock, lock_unless_forked};
use crate::track::Span;

/// The exposed buffers, by their first addresses. No two overlap.
static EXPOSED: Mutex<BTreeMap<usize, Exposure>> = Mutex::new(BTreeMap::new());

/// The lowest exposed address and the end of the highest, which tell most numbers from addresses with no lock.
/// The driver's pools lie near the bottom of the address space and all else near the top, so each has its own pair.
static BOUNDS: [[AtomicUsize; 2]; 2] =
    [const { [AtomicUsize::new(usize::MAX), AtomicUsize::new(0)] }; 2];

#[inline]
fn bounds_around(address: usize) -> &'static [AtomicUsize; 2] {
    &BOUNDS[usize::from(address >> 44 != 0)]
}

/// Some addresses of one resource.
#[derive(Clone)]
pub(crate) struct Exposure {
    pub(crate) addresses: Span,
    /// Gone if the resource has been dropped, and its last work has yet to finish.
    pub(crate) resource: Weak<Resource>,
    pub(crate) device: Device,
    /// The resource's slot, which lasts until that work has finished.
    pub(crate) slot: u32,
}

fn overlapping(table: &BTreeMap<usize, Exposure>, addresses: Span) -> Vec<Exposure> {
    let earlier = table.range(..addresses.end).rev().map(|(_, entry)| entry);
    let overlaps = |entry: &&Exposure| entry.addresses.overlaps(addresses);
    earlier.take_while(overlaps).cloned().collect()
}

/// Whether `word` is an address in an exposed buffer. Two small numbers side by side can lie within the bounds.
#[inline]
pub(crate) fn is_exposed(word: usize) -> bool {
    let [lowest, end] = bounds_around(word);
    lowest.load(Relaxed) <= word && word < end.load(Relaxed) && look_up(word).is_some()
}

#[cold]
fn look_up(address: usize) -> Option<Weak<Resource>> {
    let table = lock_unless_forked(&EXPOSED)?;
    let (_, entry) = table.range(..=address).next_back()?;
    (address < entry.addresses.end).then(|| entry.resource.clone())
}

impl Exposure {
    /// The entries that share any of `addresses`.
    pub(crate) fn of(addresses: Span) -> Vec<Self> {
        overlapping(&lock(&EXPOSED), addresses)
    }
}

impl Resource {
    /// The exposed resource in which `address` lies.
    pub(crate) fn exposed_at(address: usize) -> Option<Arc<Self>> {
        let resource = look_up(address)?.upgrade()?;
        // Wrapped memory that has been freed may since have been given to something else.
        resource.check_allocated().is_ok().then_some(resource)
    }

    /// Enters the resource in the table, in place of whatever had its addresses before.
    #[inline]
    pub(crate) fn expose(self: &Arc<Self>) {
        if !self.exposed.load(Relaxed) && self.kind.is_memory() && self.bytes > 0 && !forked() {
            self.enter_as_exposed();
        }
    }

    #[cold]
    fn enter_as_exposed(self: &Arc<Self>) {
        let (own, mut table) = (self.addresses(), lock(&EXPOSED));
        for old in overlapping(&table, own) {
            table.remove(&old.addresses.start);
            for addresses in old.addresses.without(own) {
                let rest = Exposure {
                    addresses,
                    ..old.clone()
                };
                table.insert(addresses.start, rest);
            }
        }
        let entry = Exposure {
            addresses: own,
            resource: Arc::downgrade(self),
            device: self.device,
            slot: self.slot,
        };
        table.insert(own.start, entry);
        for [lowest, end] in [own.start, own.end].map(bounds_around) {
            lowest.fetch_min(own.start, Relaxed);
            end.fetch_max(own.end, Relaxed);
        }
        self.exposed.store(true, Relaxed);
    }
}

/// Takes a dropped resource out of the table when this is dropped.
pub(super) struct EndedExposure {
    addresses: Span,
    /// The address of the resource itself. The table's entry keeps it from being reused.
    identity: usize,
}

impl EndedExposure {
    pub(super) fn of(resource: &Resource) -> Option<Self> {
        resource.exposed.load(Relaxed).then(|| Self {
            addresses: resource.addresses(),
            identity: std::ptr::from_ref(resource).addr(),
        })
    }
}

impl Drop for EndedExposure {
    fn drop(&mut self) {
        if forked() {
            return;
        }
        let mut table = lock(&EXPOSED);
        for entry in overlapping(&table, self.addresses) {
            if entry.resource.as_ptr().addr() == self.identity && entry.resource.strong_count() == 0
            {
                table.remove(&entry.addresses.start);
            }
        }
    }
}
