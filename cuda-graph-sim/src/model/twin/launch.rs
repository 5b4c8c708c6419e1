//! What a twin sees of its launch and of memory.

use std::cell::{Cell, RefCell};
use std::ops::{Deref, DerefMut};
use std::panic::resume_unwind;
use std::time::Duration;

use bytemuck::Pod;

use super::Ending;
use crate::model::history::{Actor, Mode};
use crate::model::kernel::KernelLaunch;
use crate::model::memory::{Memory, Space, reused};
use crate::model::schedule::Origin;
use crate::{Violation, ViolationKind};

/// One launch of a kernel, as seen by its *twin*: the Rust function that
/// [stands in](crate::register) for the kernel on the simulator.
///
/// A device address is a `u64`. The simulator checks every access for races, so ask for exactly the
/// memory that the real kernel touches. An invalid access is a [`Violation`], and ends the twin.
pub struct Launch<'a> {
    pub(super) kernel: &'a KernelLaunch,
    pub(super) origin: &'a Origin,
    pub(super) by: Actor<'a>,
    pub(super) state: RefCell<(&'a mut Memory, &'a mut Vec<Violation>)>,
    pub(super) nanoseconds: Cell<u64>,
}

fn stop(violation: Violation) -> ! {
    resume_unwind(Box::new(Ending::Broke(violation)))
}

impl Launch<'_> {
    /// Returns the kernel's argument at `index`. Take a pointer as a `u64`.
    ///
    /// `T` may be any type of the parameter's size. For a struct, use a `#[repr(C)]` one with a
    /// `u64` for each pointer, and a field for any padding.
    ///
    /// # Panics
    ///
    /// If the kernel has no such parameter, or one of another size.
    pub fn arg<T: Pod>(&self, index: usize) -> T {
        let bytes = &self.kernel.arguments[index];
        assert_eq!(bytes.len(), size_of::<T>(), "the size of argument {index}");
        bytemuck::pod_read_unaligned(bytes)
    }

    /// Returns a copy of the `count` elements at `address`.
    pub fn read<T: Pod>(&self, address: u64, count: impl TryInto<usize>) -> Vec<T> {
        self.fetch(address, count, Mode::Read).0
    }

    /// Returns a guard through which to read and change the `count` elements at `address`. The
    /// changes are stored when the guard is dropped.
    pub fn write<T: Pod>(&self, address: u64, count: impl TryInto<usize>) -> Written<'_, T> {
        let (elements, home) = self.fetch(address, count, Mode::Write);
        Written {
            elements,
            home,
            launch: std::marker::PhantomData,
        }
    }

    /// Reads the value at `address`.
    pub fn get<T: Pod>(&self, address: u64) -> T {
        self.read(address, 1)[0]
    }

    /// Writes `value` at `address`.
    pub fn set<T: Pod>(&self, address: u64, value: T) {
        self.write(address, 1)[0] = value;
    }

    /// The address of a `__device__` or `__constant__` variable of the kernel's module.
    ///
    /// # Panics
    ///
    /// If the module has none of that name.
    pub fn global(&self, name: &str) -> u64 {
        let variables = &self.kernel.function.variables;
        match variables.find(name, self.kernel.device, self.state.borrow_mut().0) {
            Ok((address, _)) => address as u64,
            Err(_) => panic!("the module has no variable `{name}`"),
        }
    }

    /// The size of the grid, in blocks.
    pub fn grid(&self) -> [u32; 3] {
        self.kernel.geometry.grid
    }

    /// The size of a block, in threads.
    pub fn block(&self) -> [u32; 3] {
        self.kernel.geometry.block
    }

    /// The size of a cluster, in blocks: one, unless the launch says otherwise.
    pub fn cluster(&self) -> [u32; 3] {
        self.kernel.cluster().unwrap_or([1; 3])
    }

    /// The number of threads in the whole grid.
    pub fn threads(&self) -> u64 {
        self.grid()
            .into_iter()
            .chain(self.block())
            .map(u64::from)
            .fold(1, u64::saturating_mul)
    }

    /// The bytes of dynamic shared memory.
    pub fn shared_bytes(&self) -> usize {
        self.kernel.geometry.shared
    }

    /// Whether the launch is cooperative.
    pub fn is_cooperative(&self) -> bool {
        self.kernel.attributes.cooperative
    }

    /// The priority that the kernel runs at. In a graph this is the stream's priority, unless the
    /// exec uses node priorities.
    pub fn priority(&self) -> i32 {
        self.origin
            .priority
            .unwrap_or(self.kernel.attributes.priority)
    }

    /// Makes the kernel take this long in simulated time, as seen by events and by
    /// `cudaStreamAddCallback`. The call itself returns at once.
    pub fn sleep(&self, duration: Duration) {
        self.nanoseconds
            .set(self.nanoseconds.get() + duration.as_nanos() as u64);
    }

    /// Faults, as `__trap()` does: the device is lost with `cudaErrorLaunchFailure`.
    pub fn trap(&self) -> ! {
        resume_unwind(Box::new(Ending::Trapped))
    }

    /// Does what `cudaGraphSetConditional` does.
    pub fn set_conditional(&self, handle: u64, value: u32) {
        let Some(condition) = self
            .origin
            .plan
            .as_ref()
            .and_then(|plan| plan.conditions.get(&handle))
        else {
            let message = format!("{handle:#x} is not a conditional handle of the running graph");
            stop(Violation::new(ViolationKind::UseAfterFree, message))
        };
        condition.set(value, self.by, self.state.borrow_mut().1);
    }

    /// Copies elements out, since a kernel's arguments may alias. Also gives where they came from.
    fn fetch<T: Pod>(
        &self,
        address: u64,
        count: impl TryInto<usize>,
        mode: Mode,
    ) -> (Vec<T>, *mut u8) {
        let (address, count) = (address as usize, count.try_into().unwrap_or(usize::MAX));
        let len = count.saturating_mul(size_of::<T>());
        if len == 0 {
            return (Vec::new(), std::ptr::dangling_mut());
        }
        let (memory, races) = &mut *self.state.borrow_mut();
        let unreachable = |why| {
            stop(Violation::new(
                ViolationKind::OutOfBounds,
                format!("{address:#x} {why}"),
            ))
        };
        match memory.space(address, len) {
            Ok(Space::Device(device))
                if device != self.kernel.device
                    && !memory.is_open_to(address, self.kernel.device) =>
            {
                unreachable("is on another device")
            }
            _ if !address.is_multiple_of(align_of::<T>()) => unreachable("is misaligned"),
            _ => {}
        }
        // A pointer that the kernel found in memory may rightly be newer than the kernel's node.
        let later = memory.allocated_after(address, self.kernel.last_id);
        if !memory.allows_reused_addresses
            && later.is_some_and(|later| self.kernel.points_into(&later))
        {
            stop(reused(address));
        }
        let home = memory
            .access(address, len, mode, self.by, races)
            .unwrap_or_else(|violation| stop(violation));
        // SAFETY: `access` found `len` initialised bytes there, which are aligned as `address` is.
        (
            unsafe { std::slice::from_raw_parts(home.cast::<T>(), count) }.to_vec(),
            home,
        )
    }
}

/// Elements that a twin is writing, from [`Launch::write`].
pub struct Written<'a, T: Pod> {
    elements: Vec<T>,
    home: *mut u8,
    launch: std::marker::PhantomData<&'a ()>,
}

impl<T: Pod> Deref for Written<'_, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.elements
    }
}

impl<T: Pod> DerefMut for Written<'_, T> {
    fn deref_mut(&mut self) -> &mut [T] {
        &mut self.elements
    }
}

impl<T: Pod> Drop for Written<'_, T> {
    fn drop(&mut self) {
        let bytes: &[u8] = bytemuck::cast_slice(&self.elements);
        // SAFETY: the bytes came from `home`, and nothing is freed while a twin runs.
        unsafe {
            self.home
                .copy_from_nonoverlapping(bytes.as_ptr(), bytes.len())
        };
    }
}
