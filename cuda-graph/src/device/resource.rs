//! Anything whose uses are ordered: a buffer's memory, or a token that stands for shared state.

use std::mem;
use std::sync::atomic::{AtomicIsize, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use super::{After, Device, Point, Timeline};
use crate::error::{Result, bail};
use crate::runtime::{forked, lock};
use crate::track::Access;

/// In place of a timeline's id: more than one has used the resource.
const MANY: u64 = u64::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Place {
    Device,
    /// Device memory that holds scratch.
    Arena,
    /// Host memory that guards reach.
    Pinned,
    /// Host memory that was written once, before its first use.
    Snapshot,
    /// No memory at all.
    Token,
}

/// Memory together with its ordering state, which its next owner inherits.
pub(crate) struct Block {
    pub(crate) slot: u32,
    pub(crate) address: usize,
    pub(crate) capacity: usize,
    /// The one timeline that may still have work on it: 0 for none, or [`MANY`].
    user: u64,
}

/// Where a block returns to. It may be called from a callback.
pub(crate) trait Home: Send + Sync {
    fn take_back(&self, block: Block, bytes: usize);
}

enum Origin {
    Block {
        home: Arc<dyn Home>,
        capacity: usize,
    },
    Owner(Box<dyn Send + Sync>),
}

pub(crate) struct Resource {
    pub(crate) device: Device,
    pub(crate) place: Place,
    pub(crate) address: usize,
    pub(crate) bytes: usize,
    /// Its entry in the device's tracker.
    pub(crate) slot: u32,
    name: Mutex<Option<Box<str>>>,
    /// Host guards: the number of readers, or -1 for a writer. Rises only under the tracker's lock.
    guards: AtomicIsize,
    user: AtomicU64,
    origin: Origin,
}

impl Block {
    /// A block that can be used once `ready` has passed.
    pub(crate) fn new(
        device: Device,
        address: usize,
        capacity: usize,
        ready: Option<Point>,
    ) -> Self {
        let user = ready.as_ref().map_or(0, |point| point.line.id());
        Self {
            slot: lock(&device.0.tracker).add_slot(ready),
            address,
            capacity,
            user,
        }
    }

    /// Whether it is known, with no lock or call, that work on `line` would wait for nothing.
    #[inline]
    pub(crate) fn is_only_on(&self, line: &Timeline) -> bool {
        self.user == line.id() || self.user == 0
    }

    /// Asks CUDA whether all its work has finished, leaving aside that on `line`.
    pub(crate) fn is_free_for(&mut self, device: Device, line: Option<&Timeline>) -> bool {
        let id = line.map_or(0, Timeline::id);
        let points = lock(&device.0.tracker).outstanding(self.slot);
        let free = points
            .iter()
            .all(|point| point.line.id() == id || matches!(point.poll(), Ok(true)));
        if free {
            self.user = id;
        }
        free
    }
}

impl Resource {
    #[inline]
    pub(crate) fn of_block(
        device: Device,
        place: Place,
        block: Block,
        bytes: usize,
        home: Arc<dyn Home>,
    ) -> Arc<Self> {
        let origin = Origin::Block {
            home,
            capacity: block.capacity,
        };
        Self::new(device, place, &block, bytes, origin)
    }

    /// Memory that `owner` keeps alive. The owner is dropped after the last use has finished.
    pub(crate) fn of_owner(
        device: Device,
        place: Place,
        address: usize,
        bytes: usize,
        owner: impl Send + 'static,
    ) -> Arc<Self> {
        let origin = Origin::Owner(Box::new(Mutex::new(owner)));
        Self::new(
            device,
            place,
            &Block::new(device, address, bytes, None),
            bytes,
            origin,
        )
    }

    pub(crate) fn token(device: Device) -> Arc<Self> {
        Self::of_owner(device, Place::Token, 0, 1, ())
    }

    #[inline]
    fn new(device: Device, place: Place, block: &Block, bytes: usize, origin: Origin) -> Arc<Self> {
        Arc::new(Self {
            device,
            place,
            address: block.address,
            bytes,
            slot: block.slot,
            name: Mutex::new(None),
            guards: AtomicIsize::new(0),
            user: AtomicU64::new(block.user),
            origin,
        })
    }

    pub(crate) fn name(&self) -> Option<Box<str>> {
        if forked() {
            None
        } else {
            lock(&self.name).clone()
        }
    }

    pub(crate) fn set_name(&self, name: &str) {
        if !forked() {
            *lock(&self.name) = Some(name.into());
        }
    }

    /// Called under the tracker's lock.
    #[inline]
    pub(super) fn note_user(&self, line: &Timeline) {
        match self.user.load(Ordering::Relaxed) {
            0 => self.user.store(line.id(), Ordering::Relaxed),
            user if user != line.id() => self.user.store(MANY, Ordering::Relaxed),
            _ => {}
        }
    }

    #[inline]
    pub(super) fn check_guards(&self, access: Access) -> Result<()> {
        let guards = self.guards.load(Ordering::Acquire);
        if guards < 0 || (guards > 0 && access == Access::Write) {
            let name = self
                .name()
                .map_or(String::new(), |name| format!(" {name:?}"));
            bail!(
                Busy,
                "a host guard holds the pinned buffer{name} that this work uses; drop the guard first"
            );
        }
        Ok(())
    }

    /// The borrow checker keeps guards from conflicting with each other, so any that seem to were
    /// forgotten, and are written off.
    pub(super) fn add_guard(&self, access: Access) {
        let _ = self
            .guards
            .fetch_update(Ordering::AcqRel, Ordering::Acquire, |guards| {
                Some(if access == Access::Write {
                    -1
                } else {
                    guards.max(0).saturating_add(1)
                })
            });
    }

    pub(crate) fn drop_guard(&self, access: Access) {
        self.guards.fetch_add(
            if access == Access::Write { 1 } else { -1 },
            Ordering::Release,
        );
    }
}

impl Drop for Resource {
    #[inline]
    fn drop(&mut self) {
        match &mut self.origin {
            Origin::Block { .. } if forked() => {}
            Origin::Block { home, capacity } => {
                let block = Block {
                    slot: self.slot,
                    address: self.address,
                    capacity: *capacity,
                    user: *self.user.get_mut(),
                };
                home.take_back(block, self.bytes);
            }
            Origin::Owner(owner) => self
                .device
                .retire(After::Slot(self.slot), mem::replace(owner, Box::new(()))),
        }
    }
}
