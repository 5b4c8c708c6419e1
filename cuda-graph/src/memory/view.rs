//! Parts of buffers.

use std::any::type_name;
use std::marker::PhantomData;
use std::ops::RangeBounds;

use bytemuck::Pod;

use super::element::{byte_len, within};
use super::{Region, sealed};
use crate::error::{Result, bail};
use crate::track::Span;

/// Part of a buffer, for work to read. The library orders work by byte range, so work on disjoint
/// parts of one buffer can run at the same time.
///
/// ```
/// # use cuda_graph::prelude::*;
/// # cuda_graph_sim::init();
/// # let stream = Stream::new(&Device::new(0)?)?;
/// let bytes = stream.upload(&[0u8, 0, 1, 1, 2, 2])?;
/// assert_eq!(stream.download(&bytes.view(2..)?.cast::<u16>()?)?, [0x101, 0x202]);
/// assert!(bytes.view(1..5)?.cast::<u16>().is_err()); // misaligned
/// # Ok::<(), cuda_graph::Error>(())
/// ```
pub struct View<'a, T>(Region<'a>, PhantomData<&'a [T]>);

/// Part of a buffer, for work to write.
pub struct ViewMut<'a, T>(Region<'a>, PhantomData<&'a mut [T]>);

fn check_holds<U>(region: &Region<'_>) -> Result<()> {
    let (size, bytes, name) = (byte_len::<U>(1)?, region.span.len(), type_name::<U>());
    if !bytes.is_multiple_of(size) {
        bail!(
            InvalidArgument,
            "the view's {bytes} bytes are not a whole number of {name}, which has {size}"
        );
    }
    // Scratch has no address yet, and will start at one that suits every element type.
    let (start, alignment) = (
        region.address().unwrap_or(region.span.start),
        align_of::<U>(),
    );
    if !start.is_multiple_of(alignment) {
        bail!(
            InvalidArgument,
            "the view is not aligned to the {alignment} bytes that {name} needs"
        );
    }
    Ok(())
}

impl<'a, T> View<'a, T> {
    /// Returns a view of the elements in `range`.
    ///
    /// # Errors
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if `range` is out of bounds.
    pub fn view(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        Self::of(self.0.clone(), range)
    }

    /// Converts the view into one that work may write, for cases that borrows cannot express: a
    /// kernel that is passed one buffer twice, or a binding to another language. The work is
    /// ordered as always.
    ///
    /// # Safety
    /// It is not passed to a [host function](crate::Queue::host) together with a view that overlaps it.
    pub unsafe fn assume_mut(self) -> ViewMut<'a, T> {
        ViewMut(self.0, PhantomData)
    }
}

impl<'a, T> ViewMut<'a, T> {
    /// Splits the view before element `mid`. The two parts borrow the buffer rather than this view.
    ///
    /// # Errors
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if `mid` is more than the length.
    pub fn split_at(self, mid: usize) -> Result<(Self, Self)> {
        Ok((Self::of(self.0.clone(), ..mid)?, Self::of(self.0, mid..)?))
    }
}

/// The methods that everything with a length has.
macro_rules! length_methods {
    () => {
        /// The number of elements.
        #[inline]
        pub fn len(&self) -> usize {
            $crate::memory::sealed::Memory::region(self).span.len() / size_of::<T>()
        }

        /// Whether there are no elements.
        pub fn is_empty(&self) -> bool {
            self.len() == 0
        }
    };
}

/// The methods that everything writable has.
macro_rules! view_methods {
    () => {
        /// Returns a view of the elements in `range`, for work to read.
        ///
        /// # Errors
        /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if `range` is out of bounds.
        #[inline]
        pub fn view(
            &self,
            range: impl std::ops::RangeBounds<usize>,
        ) -> $crate::error::Result<$crate::memory::View<'_, T>> {
            $crate::memory::View::of($crate::memory::sealed::Memory::region(self), range)
        }

        /// Returns a view of the elements in `range`, for work to write.
        ///
        /// # Errors
        /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if `range` is out of bounds.
        #[inline]
        pub fn view_mut(
            &mut self,
            range: impl std::ops::RangeBounds<usize>,
        ) -> $crate::error::Result<$crate::memory::ViewMut<'_, T>> {
            $crate::memory::ViewMut::of($crate::memory::sealed::Memory::region(self), range)
        }

        /// Returns a view of the elements before `mid` and a view of the rest, which independent
        /// work can write at the same time.
        ///
        /// # Errors
        /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if `mid` is more than the length.
        pub fn split_at_mut(
            &mut self,
            mid: usize,
        ) -> $crate::error::Result<(
            $crate::memory::ViewMut<'_, T>,
            $crate::memory::ViewMut<'_, T>,
        )> {
            self.view_mut(..)?.split_at(mid)
        }
    };
}
pub(super) use {length_methods, view_methods};

impl<T> Clone for View<'_, T> {
    fn clone(&self) -> Self {
        Self::whole(self.0.clone())
    }
}

impl<T> View<'_, T> {
    length_methods!();
}

impl<T> ViewMut<'_, T> {
    length_methods!();
    view_methods!();
}

macro_rules! views {
    ($($view:ident)*) => {$(
        impl<'a, T> $view<'a, T> {
            #[inline]
            pub(crate) fn whole(region: Region<'a>) -> Self {
                Self(region, PhantomData)
            }

            #[inline]
            pub(super) fn of(mut region: Region<'a>, range: impl RangeBounds<usize>) -> Result<Self> {
                let range = within(range, region.span.len() / size_of::<T>())?;
                let start = region.span.start + range.start * size_of::<T>();
                region.span = Span::new(start, range.len() * size_of::<T>());
                Ok(Self::whole(region))
            }
        }

        impl<'a, T: Pod> $view<'a, T> {
            /// Views the same bytes as elements of another type. To cast a whole buffer, first get
            /// a view of it with [`as_view`](crate::Source::as_view) or
            /// [`as_view_mut`](crate::Target::as_view_mut).
            ///
            /// # Errors
            /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) unless the bytes are aligned
            /// for `U`, and make a whole number of `U`s.
            pub fn cast<U: Pod>(self) -> Result<$view<'a, U>> {
                check_holds::<U>(&self.0).map(|()| $view::whole(self.0))
            }

            /// Returns the address of the first element, as
            /// [`DeviceBuffer::as_raw`](crate::DeviceBuffer::as_raw) does.
            pub fn as_raw(&self) -> *mut T {
                self.0.expose() as *mut T
            }
        }

        impl<T> sealed::Memory for $view<'_, T> {
            #[inline]
            fn region(&self) -> Region<'_> {
                self.0.clone()
            }
        }

        debug_as!(<T> $view<'_, T>, |this| start: this.0.span.start / size_of::<T>(), len: this.len());
    )*};
}

views!(View ViewMut);
