//! [`Source`] and [`Target`]: the buffers and views that work can read and write.

use bytemuck::Pod;

use super::{DeviceBuffer, GrowingBuffer, ManagedBuffer, PinnedBuffer, View, ViewMut};

pub(crate) mod sealed {
    use crate::memory::Region;

    pub(crate) trait Memory {
        fn region(&self) -> Region<'_>;

        /// What work may come to reach that is given only its address.
        #[inline]
        fn reachable_region(&self) -> Region<'_> {
            self.region()
        }
    }

    /// Names the element type, or users could implement the public traits for their own.
    pub(crate) trait Readable<T>: Memory {}

    pub(crate) trait Writable<T> {}
}

/// A buffer or a view that work can read.
#[expect(private_bounds, reason = "it is sealed")]
pub trait Source<T>: sealed::Readable<T> {
    /// Returns a view of all the elements, which generic code can pass to a kernel.
    fn as_view(&self) -> View<'_, T> {
        View::whole(self.region())
    }
}

/// A buffer or a view that work can write.
#[expect(private_bounds, reason = "it is sealed")]
pub trait Target<T>: Source<T> + sealed::Writable<T> {
    /// Returns a view of all the elements, for work to write.
    fn as_view_mut(&mut self) -> ViewMut<'_, T> {
        ViewMut::whole(self.region())
    }
}

macro_rules! mark {
    ($public:ident, $seal:ident: $($memory:ty),*) => {$(
        impl<T: Pod> sealed::$seal<T> for $memory {}
        impl<T: Pod> $public<T> for $memory {}
    )*};
}

mark!(Source, Readable: DeviceBuffer<T>, GrowingBuffer<T>, ManagedBuffer<T>, PinnedBuffer<T>, ViewMut<'_, T>, View<'_, T>);
mark!(Target, Writable: DeviceBuffer<T>, GrowingBuffer<T>, ManagedBuffer<T>, PinnedBuffer<T>, ViewMut<'_, T>);
