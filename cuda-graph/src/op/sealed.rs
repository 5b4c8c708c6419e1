//! The private halves of the public traits for arguments, which keep users from implementing them.

use super::Arg;
use crate::kernel::Number;

pub(crate) trait KernelArg {
    const FILLS_PARAMETER: bool = true;
    /// Whether [`fields`](Self::fields) can have any. Launches without such an argument pay nothing for them.
    const HAS_FIELDS: bool = false;

    fn kernel_arg(&self) -> Arg<'_>;

    /// The buffers whose addresses lie inside it.
    #[inline]
    fn fields(&self) -> &[Arg<'static>] {
        &[]
    }

    /// As a field of a struct.
    fn alignment(&self) -> usize {
        align_of::<usize>()
    }

    fn number(&self) -> Option<Number> {
        None
    }

    /// Appends itself, and then its fields.
    fn add_to<'s>(&'s self, args: &mut Vec<Arg<'s>>) {
        args.push(self.kernel_arg());
        args.extend_from_slice(self.fields());
    }
}

pub(crate) trait KernelArgs {
    fn with_kernel_args<R>(&self, f: impl FnOnce(&[Arg<'_>]) -> R) -> R;

    /// Whether `test` holds for the position of each argument. A tuple has no loop here, so
    /// that each test is compiled for the one kind of argument that it meets.
    fn all_positions(&self, test: impl FnMut(usize) -> bool) -> bool;

    /// The kind of what is passed for each parameter. Only asked when checking is on.
    fn numbers(&self) -> Vec<Option<Number>>;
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
