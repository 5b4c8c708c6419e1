//! The private halves of the public traits for arguments, which keep users from implementing them.

use super::Arg;

pub(crate) trait KernelArg {
    fn kernel_arg(&self) -> Arg<'_>;
}

pub(crate) trait KernelArgs {
    fn with_kernel_args<R>(&self, f: impl FnOnce(&[Arg<'_>]) -> R) -> R;

    /// Whether `test` holds for the position of each argument. A tuple has no loop here, so
    /// that each test is compiled for the one kind of argument that it meets.
    fn all_positions(&self, test: impl FnMut(usize) -> bool) -> bool;
}

pub(crate) trait Operand {
    fn arg(&self) -> Arg<'_>;
}

pub(crate) trait Operands {
    fn with_args<R>(&self, f: impl FnOnce(&[Arg<'_>]) -> R) -> R;
}

/// Turns addresses and byte lengths back into typed values.
pub trait Shape: 'static {
    type Pointers;
    type Slices<'a>;

    fn pointers(spans: &mut impl Iterator<Item = (usize, usize)>) -> Self::Pointers;

    /// # Safety
    /// The spans are aligned, initialised host memory, which for `'a` nothing else accesses in
    /// a conflicting way.
    unsafe fn slices<'a>(spans: &mut impl Iterator<Item = (usize, usize)>) -> Self::Slices<'a>;
}
