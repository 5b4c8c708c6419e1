//! The reserved range in which the graphs of an arena lay their scratch over each other's.
//!
//! Each graph has a *lease* on the bytes that it uses. The range has memory up to the end of the highest
//! lease, so it holds what the largest graph needs, in whatever order the graphs come and go.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use super::MemoryPool;
use super::pages::Reservation;
use super::pool::{Demand, Eviction};
use super::range::ReservedRange;
use crate::device::{Holds, IdleScratch, MemoryKind, ReleaseAfter, Resource, SharedUse};
use crate::error::{ErrorKind, Result};
use crate::runtime::lock;
use crate::track::{Access, Span};

/// The most address space that all arenas take, which is a quarter of what a process has.
const MOST_RESERVED: usize = 32 << 40;

static RESERVED: AtomicUsize = AtomicUsize::new(0);

pub(crate) struct ArenaRange {
    /// The resource's share is the last to go, since that one is released and not just dropped.
    range: Arc<ReservedRange>,
    pub(crate) resource: Arc<Resource>,
    leases: Mutex<Leases>,
}

/// Where the leases end, and how many bytes the pool counts for each.
#[derive(Default)]
struct Leases {
    ends: Holds,
    counts: Holds,
}

/// A graph's hold on some bytes of the range.
pub(crate) struct Lease {
    pub(crate) range: Arc<ArenaRange>,
    pub(crate) span: Span,
    /// What the pool counts for the range up to the end of `span`.
    counted: usize,
}

impl ArenaRange {
    /// The size that a range in `pool` needs at most. That is more than the pool's limit, which counts no gaps.
    pub(super) fn most_bytes(pool: &MemoryPool) -> usize {
        (pool.0.limit.saturating_mul(4)).min(pool.device().properties().totalGlobalMem)
    }

    /// A range for at least `bytes`, and for all that its arena could come to need if there are addresses enough.
    /// `None` if there are too few even for `bytes`.
    pub(super) fn reserve(
        pool: &MemoryPool,
        page: usize,
        bytes: usize,
        is_for_one_graph: bool,
    ) -> Result<Option<Arc<Self>>> {
        let mut size = Self::most_bytes(pool);
        let mut left = MOST_RESERVED.saturating_sub(RESERVED.load(Ordering::Relaxed));
        if is_for_one_graph {
            // There may be thousands of these, and they leave half of the addresses to the shared arenas.
            left = left.saturating_sub(MOST_RESERVED / 2);
            size = size.min(bytes.saturating_mul(16).max(left / 1024));
        }
        if size > left {
            return Ok(None);
        }
        let reserve = |size: usize| {
            let size = size.next_multiple_of(page);
            unless_short(ReservedRange::reserve(pool, MemoryKind::Arena, size, page))
        };
        let mut reserved = reserve(size)?;
        // Addresses are short under `ulimit -v`, on Jetson and in WSL. It takes only a part of what is left.
        while reserved.is_none() && size > bytes {
            size = bytes.max(size / 2);
            let probe = Reservation::new(pool.device(), size.next_multiple_of(page));
            if unless_short(probe)?.is_some() {
                reserved = reserve(bytes.max(size / 4))?;
            }
        }
        Ok(reserved.map(|(range, resource)| {
            RESERVED.fetch_add(resource.bytes, Ordering::Relaxed);
            resource.leave_to_graphs();
            Arc::new(Self {
                range,
                resource,
                leases: Mutex::default(),
            })
        }))
    }

    /// Puts memory behind `span`, of which at most `live` bytes are in use at one time. A pool with a limit counts
    /// only those, as it would if they were allocated eagerly.
    pub(crate) fn lease(
        self: &Arc<Self>,
        span: Span,
        live: usize,
        eviction: Eviction,
    ) -> Result<Lease> {
        let counted = self.counted(span, live);
        let demand = Demand {
            bytes: counted,
            eviction,
            growing: Some((self.resource.slot, lock(&self.leases).counts.largest())),
        };
        self.range.pool.0.with_room_for(demand, || {
            let mut leases = lock(&self.leases);
            self.resource.check_awake()?;
            self.range.grow_counting(span.end, counted)?;
            leases.ends.add(span.end);
            leases.counts.add(counted);
            Ok(Lease {
                range: self.clone(),
                span,
                counted,
            })
        })
    }

    fn counted(&self, span: Span, live: usize) -> usize {
        match self.range.pool.0.limit {
            usize::MAX => span.end,
            _ => span.start + live.min(span.len()),
        }
    }

    /// Stops counting a lease, once the launches that used it have finished.
    fn end_lease(&self, end: usize, counted: usize) {
        let leases = &mut *lock(&self.leases);
        leases.ends.remove(end);
        leases.counts.remove(counted);
        // SAFETY: all work in the range lies within a lease, which counts until that work has finished.
        unsafe { (self.range).shrink_to(leases.ends.largest(), leases.counts.largest()) };
    }

    /// What the pool counts for the range while it is awake.
    pub(super) fn needed(&self) -> usize {
        lock(&self.leases).counts.largest()
    }

    /// # Safety
    /// The resource is asleep, and the work that came before has finished.
    pub(super) unsafe fn unmap(&self) {
        let _leases = lock(&self.leases);
        // SAFETY: the caller's promise.
        unsafe { self.range.shrink_to(0, 0) };
    }

    pub(super) fn wake(&self) -> Result<()> {
        let leases = lock(&self.leases);
        (self.range).grow_counting(leases.ends.largest(), leases.counts.largest())?;
        self.resource.set_asleep(false);
        Ok(())
    }
}

/// `None` in place of the error that there are too few addresses.
fn unless_short<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::OutOfMemory => Ok(None),
        result => result.map(Some),
    }
}

impl Drop for ArenaRange {
    fn drop(&mut self) {
        RESERVED.fetch_sub(self.resource.bytes, Ordering::Relaxed);
    }
}

impl Lease {
    /// Whether this is the lease that [`ArenaRange::lease`] would give.
    pub(crate) fn is(&self, span: Span, live: usize) -> bool {
        (self.span, self.counted) == (span, self.range.counted(span, live))
    }

    /// Whether the range would shrink, or count for less, without this lease and those like it.
    pub(crate) fn is_largest(&self) -> bool {
        let leases = lock(&self.range.leases);
        self.as_use().span.end >= leases.ends.largest() || self.counted >= leases.counts.largest()
    }

    pub(crate) fn add_to(&self, idle: &mut IdleScratch) {
        let all = || lock(&self.range.leases).counts.clone();
        idle.add(self, &self.range.resource, self.counted, all);
    }

    pub(crate) fn addresses(&self) -> Span {
        Span::new(
            self.range.resource.address + self.span.start,
            self.span.len(),
        )
    }

    /// How the lease's graph uses the range. The use ends at a page, so that graphs of many sizes leave the tracker
    /// few different spans to remember.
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
        let (range, end, counted) = (self.range.clone(), self.span.end, self.counted);
        resource
            .device
            .run_after(after, move || range.end_lease(end, counted));
    }
}
