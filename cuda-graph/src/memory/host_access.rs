//! How the host gets a guard on pinned or managed memory.

use std::sync::{Arc, Mutex};

use super::guard::GuardClaim;
use crate::device::{Completion, Point, Points, Resource};
use crate::error::{Result, bail};
use crate::runtime::lock;
use crate::track::Access;

/// Memory that the host reaches through guards.
pub(super) struct GuardedMemory {
    pub(super) resource: Arc<Resource>,
    /// Work whose host panic a guard has reported. Reporting it again would lock the host out.
    reported: Mutex<Points>,
}

impl GuardedMemory {
    pub(super) fn new(resource: Arc<Resource>) -> Self {
        Self {
            resource,
            reported: Mutex::default(),
        }
    }

    fn check_accessible(&self) -> Result<()> {
        if !self.resource.kind.is_host_accessible() {
            bail!(
                Unsupported,
                "on this device the host may not touch managed memory while any kernel runs, so no guard would be \
                 safe; upload and download instead"
            );
        }
        Ok(())
    }

    fn claim(&self, access: Access) -> Result<(GuardClaim<'_>, Points)> {
        self.resource.device.usable()?;
        self.resource.check_allowed(access)?;
        self.check_accessible()?;
        self.resource.device.context()?;
        // A guard's slice has an address that other code can be given.
        self.resource.expose();
        let points = self.resource.device.add_guard(&self.resource, access)?;
        Ok((GuardClaim(&self.resource, access), points))
    }

    pub(super) fn wait_for(&self, access: Access) -> Result<GuardClaim<'_>> {
        let (claim, points) = self.claim(access)?;
        self.has_finished(points, true).map(|_| claim)
    }

    pub(super) fn poll_for(&self, access: Access) -> Result<Option<GuardClaim<'_>>> {
        let (claim, points) = self.claim(access)?;
        Ok(self.has_finished(points, false)?.then_some(claim))
    }

    /// Whether the work so far that conflicts with `access` is done, after waiting for it if asked to.
    pub(super) fn is_free(&self, access: Access, wait: bool) -> Result<bool> {
        self.check_accessible()?;
        let device = self.resource.device;
        let points = device.run(|| device.work_before_host(&self.resource, access))?;
        self.has_finished(points, wait)
    }

    fn has_finished(&self, points: Points, wait: bool) -> Result<bool> {
        let is_done = self.resource.device.run(|| {
            if wait {
                Point::wait_all(&points).map(|()| true)
            } else {
                Point::poll_all(&points)
            }
        })?;
        if is_done {
            self.report(points)?;
        }
        Ok(is_done)
    }

    pub(super) async fn await_for(&self, access: Access) -> Result<GuardClaim<'_>> {
        let (claim, points) = self.claim(access)?;
        Completion::of(self.resource.device, points.clone()).await?;
        self.report(points).map(|()| claim)
    }

    fn report(&self, mut points: Points) -> Result<()> {
        let mut reported = lock(&self.reported);
        points.retain(|point| {
            !reported
                .iter()
                .any(|told| told.line.id() == point.line.id() && told.seq >= point.seq)
        });
        let result = self.resource.device.report_panics(&points);
        if result.is_err() {
            for point in &points {
                point.join(&mut reported);
            }
        }
        result
    }
}

impl Drop for GuardedMemory {
    fn drop(&mut self) {
        self.resource.outlive_steps();
    }
}

/// The methods of a buffer whose field `memory` is a [`GuardedMemory`].
macro_rules! guard_methods {
    () => {
        /// Waits for the work that writes the buffer, and returns a guard through which the host
        /// can read it.
        pub fn read(&self) -> Result<ReadGuard<'_, T>> {
            self.memory.wait_for(Access::Read).map(ReadGuard::of)
        }

        /// Waits for all work that uses the buffer, and returns a guard through which the host can
        /// write it.
        pub fn write(&mut self) -> Result<WriteGuard<'_, T>> {
            self.memory.wait_for(Access::Write).map(WriteGuard::of)
        }

        /// Returns a guard as [`read`](Self::read) does, or `None` if that would mean waiting.
        pub fn try_read(&self) -> Result<Option<ReadGuard<'_, T>>> {
            Ok(self.memory.poll_for(Access::Read)?.map(ReadGuard::of))
        }

        /// Returns a guard as [`write`](Self::write) does, or `None` if that would mean waiting.
        pub fn try_write(&mut self) -> Result<Option<WriteGuard<'_, T>>> {
            Ok(self.memory.poll_for(Access::Write)?.map(WriteGuard::of))
        }

        /// Returns a guard as [`read`](Self::read) does, but waits asynchronously. From its first
        /// poll, the future keeps work from the buffer just as the guard does.
        pub async fn read_async(&self) -> Result<ReadGuard<'_, T>> {
            self.memory.await_for(Access::Read).await.map(ReadGuard::of)
        }

        /// Returns a guard as [`write`](Self::write) does, but waits asynchronously. From its first
        /// poll, the future keeps work from the buffer just as the guard does.
        pub async fn write_async(&mut self) -> Result<WriteGuard<'_, T>> {
            self.memory
                .await_for(Access::Write)
                .await
                .map(WriteGuard::of)
        }
    };
}
pub(super) use guard_methods;

/// What such a buffer has whatever its element type.
macro_rules! guarded_buffer_impls {
    ($buffer:ident) => {
        impl<T> $buffer<T> {
            length_methods!();
            view_methods!();

            /// The device whose work uses the buffer.
            pub fn device(&self) -> Device {
                self.memory.resource.device
            }

            /// Gives the buffer a name for [`Graph::to_dot`](crate::Graph::to_dot) and for error
            /// messages.
            pub fn named(self, name: &str) -> Self {
                self.memory.resource.set_name(name);
                self
            }

            /// Returns the buffer's address, which is the same on the host and on the device. The
            /// library does not see the host's accesses through it. For the device's, see
            /// [`DeviceBuffer::as_raw`](crate::DeviceBuffer::as_raw).
            pub fn as_raw(&self) -> *mut T {
                Region::whole(&self.memory.resource).expose() as *mut T
            }
        }

        impl<T> sealed::Memory for $buffer<T> {
            #[inline]
            fn region(&self) -> Region<'_> {
                Region::whole(&self.memory.resource)
            }
        }

        debug_as!(<T> $buffer<T>, |this| len: this.len(), device: this.device());
    };
}
pub(super) use guarded_buffer_impls;
