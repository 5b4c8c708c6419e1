//! Operands as cudarc slices that free nothing.

use std::mem::ManuallyDrop;
use std::sync::Arc;

use ::cudarc::driver::{CudaSlice, CudaStream};
use bytemuck::Pod;

use crate::op::{Operands, for_tuples, sealed::ClosureArgs};

/// [`Operands`] that [`Queue::cudarc`](crate::Queue::cudarc) can lend to cudarc as slices. All
/// operands can be lent, but generic code needs this bound.
pub trait CudarcOperands: Operands<ClosureArgs: Lend> {}

impl<B: Operands<ClosureArgs: Lend>> CudarcOperands for B {}

/// A tuple with `&CudaSlice<T>` for each `&` of the operands `B`, and `&mut CudaSlice<T>` for each `&mut`.
pub type CudaSlices<'a, B> = <<B as Operands>::ClosureArgs as Lend>::Lent<'a>;

/// A slice over memory that stays ours.
pub struct Loan<T>(ManuallyDrop<CudaSlice<T>>);

impl<T> Drop for Loan<T> {
    fn drop(&mut self) {
        // SAFETY: this is the slice's last use.
        unsafe { ManuallyDrop::take(&mut self.0) }.leak();
    }
}

/// Turns a foreign closure's pointers into `&CudaSlice` and `&mut CudaSlice`.
pub trait Lend: ClosureArgs {
    type Loans;
    type Lent<'a>;

    /// # Safety
    /// Each pointer is to as many bytes of device-accessible memory as `bytes` gives for it.
    unsafe fn lend(
        pointers: Self::Pointers,
        bytes: &mut impl Iterator<Item = usize>,
        stream: &Arc<CudaStream>,
    ) -> Self::Loans;

    fn lent(loans: &mut Self::Loans) -> Self::Lent<'_>;
}

macro_rules! pointers {
    ($($pointer:ty => $lent:ty;)*) => {$(
        impl<T: Pod> Lend for $pointer {
            type Loans = Loan<T>;
            type Lent<'a> = $lent;

            unsafe fn lend(
                pointer: Self,
                bytes: &mut impl Iterator<Item = usize>,
                stream: &Arc<CudaStream>,
            ) -> Loan<T> {
                let len = bytes.next().expect("one length for each operand") / size_of::<T>();
                // SAFETY: the caller's promise. Any bytes are a valid `T`, and the loan never frees.
                Loan(ManuallyDrop::new(unsafe { stream.upgrade_device_ptr(pointer as _, len) }))
            }

            fn lent(loan: &mut Loan<T>) -> Self::Lent<'_> {
                &mut loan.0
            }
        }
    )*};
}

pointers! {
    *const T => &'a CudaSlice<T>;
    *mut T => &'a mut CudaSlice<T>;
}

macro_rules! tuple {
    ($($name:ident)*) => {
        #[allow(non_snake_case, unused_variables, unused_unsafe, clippy::unused_unit)]
        impl<$($name: Lend),*> Lend for ($($name,)*) {
            type Loans = ($($name::Loans,)*);
            type Lent<'a> = ($($name::Lent<'a>,)*);

            unsafe fn lend(
                ($($name,)*): Self::Pointers,
                bytes: &mut impl Iterator<Item = usize>,
                stream: &Arc<CudaStream>,
            ) -> Self::Loans {
                // SAFETY: the caller's promise.
                unsafe { ($($name::lend($name, bytes, stream),)*) }
            }

            fn lent(($($name,)*): &mut Self::Loans) -> Self::Lent<'_> {
                ($($name::lent($name),)*)
            }
        }
    };
}

for_tuples!(tuple);
