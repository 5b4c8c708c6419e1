//! Keeping memory from going to sleep while CUDA is given its address.
//!
//! The driver looks an address up when a node is made or set. It takes one with no pages behind it for pageable
//! host memory, and crashes at the launch. The tracker keeps launches from sleeping memory; this does the same for
//! the calls that build, copy and patch graphs.

use std::sync::{RwLockReadGuard, TryLockError};

use smallvec::SmallVec;

use super::{Resource, may_be_recording};
use crate::error::{Result, bail};

/// A guard under which some resources keep their pages.
pub(crate) struct KeptAwake<'a> {
    _guards: SmallVec<[RwLockReadGuard<'a, ()>; 2]>,
}

impl<'a> KeptAwake<'a> {
    /// Fails if any of `resources` is asleep, or is about to be. It never waits.
    #[inline]
    pub(crate) fn all(resources: impl Iterator<Item = &'a Resource>) -> Result<Self> {
        let mut guards = SmallVec::new();
        for resource in resources {
            if let Some(pages) = resource.pages_lock() {
                guards.push(pages.try_read().map_err(|_| resource.asleep_error())?);
            }
            resource.check_awake()?;
        }
        Ok(Self { _guards: guards })
    }
}

impl Resource {
    /// Waits until nothing keeps the resource awake. It is already marked as asleep, so nothing new can.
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
