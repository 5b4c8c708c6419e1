//! Buffers together with their access, as host functions and foreign work declare them.

use bytemuck::Pod;

use super::{Arg, sealed};
use crate::kernel::ArgKind;
use crate::memory::{DeviceBuffer, GrowingBuffer, ManagedBuffer, PinnedBuffer, View, ViewMut};
use crate::track::Access;

/// A borrowed buffer or view, whose borrow says how work uses it: `&` to read, `&mut` to write.
#[expect(private_bounds, reason = "it is sealed")]
pub trait Operand: sealed::Operand {
    #[doc(hidden)]
    type ClosureArgs: sealed::ClosureArgs;
}

/// A tuple of up to 16 [`Operand`]s.
///
/// A [host function](crate::Queue::host) is handed them as [`Slices`], and
/// [foreign work](crate::Queue::foreign) as [`Pointers`].
#[expect(private_bounds, reason = "it is sealed")]
pub trait Operands: sealed::Operands {
    #[doc(hidden)]
    type ClosureArgs: sealed::ClosureArgs;
}

/// A tuple with `*const T` for each `&` of the operands `B`, and `*mut T` for each `&mut`.
pub type Pointers<B> = <<B as Operands>::ClosureArgs as sealed::ClosureArgs>::Pointers;

/// A tuple with `&[T]` for each `&` of the operands `B`, and `&mut [T]` for each `&mut`.
pub type Slices<'a, B> = <<B as Operands>::ClosureArgs as sealed::ClosureArgs>::Slices<'a>;

fn next<T>(spans: &mut impl Iterator<Item = (usize, usize)>) -> *mut [T] {
    let (address, bytes) = spans.next().expect("one span for each operand");
    let start = if address == 0 {
        std::ptr::dangling_mut()
    } else {
        address as *mut T
    };
    std::ptr::slice_from_raw_parts_mut(start, bytes / size_of::<T>())
}

impl<T: Pod> sealed::ClosureArgs for *const T {
    type Pointers = Self;
    type Slices<'a> = &'a [T];

    fn pointers(spans: &mut impl Iterator<Item = (usize, usize)>) -> Self {
        next::<T>(spans).cast_const().cast()
    }

    unsafe fn slices<'a>(spans: &mut impl Iterator<Item = (usize, usize)>) -> &'a [T] {
        // SAFETY: the caller's promise.
        unsafe { &*next(spans) }
    }
}

impl<T: Pod> sealed::ClosureArgs for *mut T {
    type Pointers = Self;
    type Slices<'a> = &'a mut [T];

    fn pointers(spans: &mut impl Iterator<Item = (usize, usize)>) -> Self {
        next::<T>(spans).cast()
    }

    unsafe fn slices<'a>(spans: &mut impl Iterator<Item = (usize, usize)>) -> &'a mut [T] {
        // SAFETY: the caller's promise.
        unsafe { &mut *next(spans) }
    }
}

macro_rules! operands {
    ($($operand:ty => $access:ident, $shape:ty;)*) => {$(
        impl<T: Pod> sealed::Operand for $operand {
            #[inline]
            fn arg(&self) -> Arg<'_> {
                use crate::memory::sealed::Memory;
                Arg::Direct(self.reachable_region(), Access::$access)
            }
        }

        impl<T: Pod> Operand for $operand {
            type ClosureArgs = $shape;
        }

        impl<T: Pod> sealed::KernelArg for $operand {
            #[inline]
            fn kernel_arg(&self) -> Arg<'_> {
                sealed::Operand::arg(self)
            }

            #[inline(always)]
            fn kind(&self) -> Option<ArgKind> {
                matches!(Access::$access, Access::Read).then_some(ArgKind::Input)
            }
        }
    )*};
}

operands! {
    &DeviceBuffer<T> => Read, *const T;
    &GrowingBuffer<T> => Read, *const T;
    &ManagedBuffer<T> => Read, *const T;
    &PinnedBuffer<T> => Read, *const T;
    &View<'_, T> => Read, *const T;
    &ViewMut<'_, T> => Read, *const T;
    View<'_, T> => Read, *const T;
    &mut DeviceBuffer<T> => Write, *mut T;
    &mut GrowingBuffer<T> => Write, *mut T;
    &mut ManagedBuffer<T> => Write, *mut T;
    &mut PinnedBuffer<T> => Write, *mut T;
    &mut ViewMut<'_, T> => Write, *mut T;
    ViewMut<'_, T> => Write, *mut T;
}

/// Calls a macro once for each length of tuple, with names for its elements.
macro_rules! for_tuples {
    ($implement:ident) => {
        $crate::op::for_tuples!($implement: A B C D E F G H I J K L M N O P);
    };
    ($implement:ident:) => {
        $implement!();
    };
    ($implement:ident: $first:ident $($rest:ident)*) => {
        $implement!($first $($rest)*);
        $crate::op::for_tuples!($implement: $($rest)*);
    };
}
pub(crate) use for_tuples;

macro_rules! tuple {
    ($($name:ident)*) => {
        impl<$($name: Operand),*> sealed::Operands for ($($name,)*) {
            #[allow(non_snake_case)]
            fn with_args<R>(&self, f: impl FnOnce(&[Arg<'_>]) -> R) -> R {
                let ($($name,)*) = self;
                f(&[$($name.arg()),*])
            }
        }

        impl<$($name: Operand),*> Operands for ($($name,)*) {
            type ClosureArgs = ($($name::ClosureArgs,)*);
        }

        #[allow(unused_variables, unused_unsafe, clippy::unused_unit)]
        impl<$($name: sealed::ClosureArgs),*> sealed::ClosureArgs for ($($name,)*) {
            type Pointers = ($($name::Pointers,)*);
            type Slices<'a> = ($($name::Slices<'a>,)*);

            fn pointers(spans: &mut impl Iterator<Item = (usize, usize)>) -> Self::Pointers {
                ($($name::pointers(spans),)*)
            }

            unsafe fn slices<'a>(spans: &mut impl Iterator<Item = (usize, usize)>) -> Self::Slices<'a> {
                // SAFETY: the caller's promise.
                unsafe { ($($name::slices(spans),)*) }
            }
        }
    };
}

for_tuples!(tuple);
