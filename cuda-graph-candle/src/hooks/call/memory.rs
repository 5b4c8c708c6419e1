//! A call's allocations and frees.

use super::Call;
use crate::hooks::heap::{Request, SMALLEST};
use crate::hooks::log::Extent;
use crate::hooks::{Address, Handle, outside};

/// A larger tensor comes from the driver, which can move its pages about. Its kernels outlast any launch.
const LARGEST_BLOCK: usize = 32 << 20;

impl Call {
    /// Gives `None` if the driver is to allocate it. All earlier work has then been issued.
    pub(in crate::hooks) fn allocate(&mut self, bytes: usize, stream: Handle) -> Option<Address> {
        self.catch_up();
        if bytes > LARGEST_BLOCK
            || !self.uses_heap
            || !self.is_own(stream)
            || self.is_captured_by_others()
        {
            self.flush();
            return None;
        }
        let request = Request::new(bytes, self.tracer.lives.expected());
        let address = self.take_block(request)?;
        self.tracer.lives.allocated(address);
        if let Some(log) = &mut self.log {
            log.allocated(
                Extent {
                    start: address,
                    bytes,
                },
                true,
            );
        }
        if self.is_recording {
            let small = (bytes <= SMALLEST).then_some(address);
            self.tracer.graphs().recorder.set_untouched(small);
        }
        Some(address)
    }

    pub(super) fn take_block(&mut self, request: Request) -> Option<Address> {
        self.tracer.heap.allocate(request).or_else(|| {
            self.flush();
            self.tracer.heap.grow(request, self.stream).ok()
        })
    }

    /// Notes an allocation that the driver has made.
    pub(in crate::hooks) fn note_allocation(&mut self, start: Address, bytes: usize) {
        if let Some(log) = &mut self.log {
            log.allocated(Extent { start, bytes }, false);
        }
    }

    pub(in crate::hooks) fn leave_heap(&mut self) {
        self.uses_heap = false;
    }

    /// Says whether the call has taken care of it. If not, all earlier work has been issued.
    pub(in crate::hooks) fn free(&mut self, address: Address, stream: Handle) -> bool {
        self.catch_up();
        if let Some(log) = &mut self.log {
            log.freed(address);
        }
        if !self.tracer.lives.freed(address) {
            outside::note_free(address);
        }
        let is_guarded = self.guard.is_some();
        match self.tracer.heap.is_smallest(address) {
            Some(is_smallest) if stream == self.stream.handle => {
                if is_smallest && is_guarded {
                    self.small_frees.push(address);
                } else {
                    self.tracer.heap.free([address]);
                }
            }
            None if is_guarded && self.is_own(stream) => self.outside_frees.push(address),
            _ => {
                self.flush();
                return false;
            }
        }
        true
    }

    /// Gives the workspace and the heap's empty segments back when the GPU is full, and waits until others can have them.
    pub(in crate::hooks) fn release_spare(&mut self) {
        self.flush();
        self.give_up_workspace();
        self.context().run(|| {
            self.tracer.heap.release_spare(self.stream);
            self.stream.wait();
        });
    }
}
