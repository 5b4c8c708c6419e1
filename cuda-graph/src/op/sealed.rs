//! The private halves of the public traits for arguments, which keep users from implementing them.

use super::Arg;
use crate::error::Result;
use crate::kernel::{ArgKind, KernelInfo};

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

    #[inline(always)]
    fn kind(&self) -> Option<ArgKind> {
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

    /// Refuses an argument of a kind that its parameter does not take.
    fn check_kinds(&self, kernel: &KernelInfo) -> Result<()>;

    /// Refuses arguments that do not fit the kernel's parameters. One that is missing shifts the rest, so their
    /// number and sizes are checked first.
    #[cold]
    fn check(&self, kernel: &KernelInfo) -> Result<()> {
        self.with_kernel_args(|args| kernel.check_args(args.iter().filter_map(Arg::size)))
            .map_err(|error| kernel.name_in(error))?;
        self.check_kinds(kernel)
    }

    /// Whether [`check_kinds`](Self::check_kinds) would succeed. A tuple answers with one test.
    #[inline]
    fn kinds_fit(&self, kernel: &KernelInfo) -> bool {
        self.check_kinds(kernel).is_ok()
    }
}

pub(crate) trait Operand {
    fn arg(&self) -> Arg<'_>;
}

pub(crate) trait Operands {
    fn with_args<R>(&self, f: impl FnOnce(&[Arg<'_>]) -> R) -> R;
}

/// Turns addresses and byte lengths back into typed values.
pub trait ClosureArgs: 'static {
    type Pointers;
    type Slices<'a>;

    fn pointers(spans: &mut impl Iterator<Item = (usize, usize)>) -> Self::Pointers;

    /// # Safety
    /// The spans are aligned, initialised host memory, which for `'a` nothing else accesses in
    /// a conflicting way.
    unsafe fn slices<'a>(spans: &mut impl Iterator<Item = (usize, usize)>) -> Self::Slices<'a>;
}
