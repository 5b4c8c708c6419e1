//! Keeping memory from going to sleep while CUDA is given its address.
//!
//! The driver looks an address up when a node is made or set. It takes one with no pages behind it for pageable
//! host memory, and crashes at the launch. The tracker keeps launches from sleeping memory; this does the same for
//! the calls that build, copy and patch graphs.

use std::sync::{RwLockReadGuard, TryLockError};

use smallvec::SmallVec;

use super::{Resource, may_be_recording};
use crate::error::{Result, bail};

/// While this lives, the resources that it was made for keep their pages.
pub(crate) struct KeptAwake<'a>(SmallVec<[RwLockReadGuard<'a, ()>; 2]>);

impl<'a> KeptAwake<'a> {
    /// Fails if any of `resources` is asleep, or is about to be. It never waits.
    #[inline]
    pub(crate) fn all(resources: impl Iterator<Item = &'a Resource>) -> Result<Self> {
        let mut kept = Self(SmallVec::new());
        for resource in resources {
            kept.add(resource)?;
        }
        Ok(kept)
    }

    #[inline]
    pub(crate) fn add(&mut self, resource: &'a Resource) -> Result<()> {
        if let Some(pages) = resource.pages_lock() {
            match pages.try_read() {
                Ok(guard) => self.0.push(guard),
                Err(_) => return Err(resource.asleep_error()),
            }
        }
        resource.check_awake()
    }
}

impl Resource {
    /// Waits until nothing keeps it awake. It is already marked as asleep, so nothing new can.
    pub(super) fn wait_until_not_kept_awake(&self) -> Result<()> {
        let Some(pages) = self.pages_lock() else {
            return Ok(());
        };
        if matches!(pages.try_write(), Err(TryLockError::WouldBlock)) {
            // Foreign work keeps its buffers awake for its whole closure, which may be the caller.
            if may_be_recording() {
                bail!(
                    Busy,
                    "{} cannot go to sleep while a graph is being made of it; try again after the step",
                    self.describe()
                );
            }
            drop(pages.write());
        }
        Ok(())
    }
}
