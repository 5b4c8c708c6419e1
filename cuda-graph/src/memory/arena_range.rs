//! The reserved range in which the graphs of an arena lay their scratch over each other's.
//!
//! Each graph has a *lease* on the bytes that it uses. The range has memory up to the end of the highest
//! lease, so it holds what the largest graph needs, in whatever order the graphs come and go.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use super::MemoryPool;
use super::range::ReservedRange;
use crate::device::{MemoryKind, ReleaseAfter, Resource, SharedUse};
use crate::error::Result;
use crate::runtime::lock;
use crate::track::{Access, Span};

/// The most address space that all arenas take, which is a quarter of what a process has.
const MOST_RESERVED: usize = 32 << 40;

static RESERVED: AtomicUsize = AtomicUsize::new(0);

pub(crate) struct ArenaRange {
    /// The resource's share is the last to go, since that one is released and not just dropped.
    range: Arc<ReservedRange>,
    pub(crate) resource: Arc<Resource>,
    /// For each end, how many leases have it.
    leases: Mutex<BTreeMap<usize, usize>>,
}

/// A graph's hold on some bytes of the range.
pub(crate) struct Lease {
    pub(crate) range: Arc<ArenaRange>,
    pub(crate) span: Span,
}

impl ArenaRange {
    /// A range as large as the pool could ever fill, or `None` if arenas have their share of addresses.
    pub(super) fn reserve(pool: &MemoryPool, page: usize) -> Result<Option<Arc<Self>>> {
        let bytes = pool.0.capacity().next_multiple_of(page);
        if RESERVED.load(Ordering::Relaxed) + bytes > MOST_RESERVED {
            return Ok(None);
        }
        let (range, resource) = ReservedRange::reserve(pool, MemoryKind::Arena, bytes, page)?;
        RESERVED.fetch_add(bytes, Ordering::Relaxed);
        resource.leave_to_graphs();
        Ok(Some(Arc::new(Self {
            range,
            resource,
            leases: Mutex::default(),
        })))
    }

    pub(crate) fn lease(self: &Arc<Self>, span: Span) -> Result<Lease> {
        self.range.pool.0.with_room(span.end, || {
            let mut leases = lock(&self.leases);
            self.resource.check_awake()?;
            self.range.grow_to(span.end)?;
            *leases.entry(span.end).or_default() += 1;
            Ok(Lease {
                range: self.clone(),
                span,
            })
        })
    }

    /// Stops counting a lease, once the launches that used it have finished.
    fn end_lease(&self, end: usize) {
        let mut leases = lock(&self.leases);
        if let Entry::Occupied(mut count) = leases.entry(end) {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
        // SAFETY: all work in the range lies within a lease, which counts until that work has finished.
        unsafe { self.range.shrink_to(highest(&leases)) };
    }

    /// The end of the highest lease.
    pub(super) fn needed(&self) -> usize {
        highest(&lock(&self.leases))
    }

    /// # Safety
    /// The resource is asleep, and the work that came before has finished.
    pub(super) unsafe fn unmap(&self) {
        let _leases = lock(&self.leases);
        // SAFETY: the caller's promise.
        unsafe { self.range.shrink_to(0) };
    }

    pub(super) fn wake(&self) -> Result<()> {
        let leases = lock(&self.leases);
        self.range.grow_to(highest(&leases))?;
        self.resource.set_asleep(false);
        Ok(())
    }
}

fn highest(leases: &BTreeMap<usize, usize>) -> usize {
    leases.last_key_value().map_or(0, |(&end, _)| end)
}

impl Drop for ArenaRange {
    fn drop(&mut self) {
        RESERVED.fetch_sub(self.resource.bytes, Ordering::Relaxed);
    }
}

impl Lease {
    pub(crate) fn addresses(&self) -> Span {
        Span::new(
            self.range.resource.address + self.span.start,
            self.span.len(),
        )
    }

    /// How its graph uses the range. It ends at a page, so that graphs of many sizes leave the tracker few
    /// different spans to remember.
    pub(crate) fn as_use(&self) -> SharedUse<'_> {
        let end = self.span.end.next_multiple_of(self.range.range.page);
        SharedUse {
            resource: &self.range.resource,
            span: Span { end, ..self.span },
            access: Access::Write,
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        // Every launch of its graph counts as writing the last byte, and no smaller graph's does.
        let (resource, last_byte) = (&self.range.resource, Span::new(self.span.end - 1, 1));
        let after = ReleaseAfter::Uses(resource.slot, last_byte);
        let (range, end) = (self.range.clone(), self.span.end);
        resource
            .device
            .run_after(after, move || range.end_lease(end));
    }
}
