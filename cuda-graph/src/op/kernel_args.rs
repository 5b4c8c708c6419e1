//! What can be passed to a kernel.

use std::marker::PhantomData;
use std::mem::ManuallyDrop;

use bytemuck::NoUninit;
use smallvec::SmallVec;

use super::{Arg, Operand, Operands, ValueBytes, for_tuples, sealed};
use crate::error::Result;
use crate::kernel::{ArgKind, Kernel, KernelInfo, KindSet};
use crate::track::Access;

/// One argument of a kernel.
///
/// | Rust | CUDA C |
/// |---|---|
/// | `&buffer`, `&view` | `const T*` |
/// | `&mut buffer`, `&mut view` | `T*` |
/// | a number, or any [`bytemuck::NoUninit`] struct or array | the same, by value |
/// | [`&StructArg`](crate::StructArg) | a struct or an array that holds pointers, by value |
/// | [`&ConditionHandle`](crate::ConditionHandle) | `cudaGraphConditionalHandle` |
/// | [`optional`]`(Some(&buffer))`, `optional(None)` | `const T*`, which may be null |
/// | [`indirect`]`(&buffer)` | no parameter |
#[expect(private_bounds, reason = "it is sealed")]
pub trait KernelArg: sealed::KernelArg {}

/// All the arguments of a kernel: a tuple of up to 16 [`KernelArg`]s, an [`&ArgList`](ArgList), or [`PackedArgs`].
#[expect(private_bounds, reason = "it is sealed")]
pub trait KernelArgs: sealed::KernelArgs {}

impl<T: sealed::KernelArg> KernelArg for T {}
impl<T: sealed::KernelArgs> KernelArgs for T {}

impl<T: NoUninit> sealed::KernelArg for T {
    #[inline]
    fn kernel_arg(&self) -> Arg<'_> {
        Arg::value(self)
    }

    fn alignment(&self) -> usize {
        align_of::<T>()
    }

    #[inline(always)]
    fn kind(&self) -> Option<ArgKind> {
        ArgKind::of_value::<T>()
    }
}

/// A buffer that a kernel uses without being passed it; see [`indirect`].
#[derive(Debug)]
pub struct Indirect<B>(B);

/// Declares a buffer that a kernel is not passed, such as one whose address is stored in device memory. For an
/// address inside an argument, use a [`StructArg`](crate::StructArg). The [variables](crate::Module::global) of a
/// kernel's own module need no declaring.
///
/// The result fills none of the kernel's parameters, but the buffer is kept alive and ordered like
/// any other.
pub fn indirect<B: Operand>(buffer: B) -> Indirect<B> {
    Indirect(buffer)
}

impl<B: Operand> sealed::KernelArg for Indirect<B> {
    const FILLS_PARAMETER: bool = false;

    #[inline]
    fn kernel_arg(&self) -> Arg<'_> {
        self.0.arg().into_indirect()
    }
}

/// A buffer or a null pointer; see [`optional`].
#[derive(Debug)]
pub struct Optional<B>(Option<B>);

/// Passes a buffer, or a null pointer for `None`.
pub fn optional<B: Operand>(buffer: Option<B>) -> Optional<B> {
    Optional(buffer)
}

impl<B: Operand> sealed::KernelArg for Optional<B> {
    #[inline]
    fn kernel_arg(&self) -> Arg<'_> {
        self.0.as_ref().map_or(Arg::value(&0usize), B::arg)
    }

    #[inline]
    fn kind(&self) -> Option<ArgKind> {
        matches!(self.kernel_arg(), Arg::Direct(_, Access::Read)).then_some(ArgKind::Input)
    }
}

macro_rules! tuple {
    ($($name:ident)*) => {
        impl<$($name: KernelArg),*> sealed::KernelArgs for ($($name,)*) {
            #[inline(always)]
            #[allow(non_snake_case)]
            fn with_kernel_args<R>(&self, f: impl FnOnce(&[Arg<'_>]) -> R) -> R {
                let ($($name,)*) = self;
                if $($name::HAS_FIELDS ||)* false {
                    #[allow(unused_mut)]
                    let mut args = Vec::new();
                    $($name.add_to(&mut args);)*
                    return f(&args);
                }
                // They only borrow, so there is nothing to drop.
                f(&*ManuallyDrop::new([$($name.kernel_arg()),*]))
            }

            #[inline(always)]
            #[allow(dead_code, non_snake_case, unused_mut, unused_variables)]
            fn all_positions(&self, mut test: impl FnMut(usize) -> bool) -> bool {
                enum Position { $($name),* }
                if $($name::HAS_FIELDS ||)* false {
                    let ($($name,)*) = self;
                    return (0..$(1 + $name.fields().len() +)* 0).all(test);
                }
                $(test(Position::$name as usize) &&)* true
            }

            #[allow(non_snake_case)]
            fn check_kinds(&self, kernel: &KernelInfo) -> Result<()> {
                let ($($name,)*) = self;
                let all: &[Option<_>] = &[$($name::FILLS_PARAMETER.then(|| $name.kind())),*];
                check_kinds(kernel, all.iter().flatten())
            }

            #[inline(always)]
            #[allow(non_snake_case, unused_assignments, unused_mut, unused_variables)]
            fn kinds_fit(&self, kernel: &KernelInfo) -> bool {
                let ($($name,)*) = self;
                let (mut given, mut parameter) = (KindSet::default(), 0usize);
                $(
                    given.add(parameter, $name.kind());
                    parameter += usize::from($name::FILLS_PARAMETER);
                )*
                given.is_disjoint(kernel.refused_kinds)
            }
        }
    };
}

for_tuples!(tuple);

#[inline]
fn check_kinds<'a>(
    kernel: &KernelInfo,
    given: impl Iterator<Item = &'a Option<ArgKind>>,
) -> Result<()> {
    (given.enumerate()).try_for_each(|(parameter, &kind)| kernel.check_kind(parameter, kind))
}

/// Kernel arguments whose number or types are known only at run time.
///
/// ```
/// # use cuda_graph::{prelude::*, ArgList};
/// # cuda_graph_sim::init();
/// # let stream = Stream::new(&Device::new(0)?)?;
/// let mut values = stream.zeroed::<f32>(64)?;
/// let mut args = ArgList::new();
/// args.push(&mut values).push(2.0f32).push_bytes(&64u32.to_ne_bytes());
/// # Ok::<(), cuda_graph::Error>(())
/// ```
#[derive(Default)]
pub struct ArgList<'a> {
    /// The arguments past `len` own nothing but memory for later values.
    args: Vec<Arg<'static>>,
    len: usize,
    /// The kind of what is passed for each parameter.
    kinds: SmallVec<[Option<ArgKind>; 16]>,
    borrows: PhantomData<&'a mut ()>,
}

impl<'a> ArgList<'a> {
    /// Creates an empty list.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds an argument. A buffer stays borrowed for as long as the list.
    pub fn push(&mut self, arg: impl KernelArg + 'a) -> &mut Self {
        let own = arg.kernel_arg();
        if own.size().is_some() {
            self.kinds.push(arg.kind());
        }
        self.push_arg(&own);
        arg.fields().iter().fold(self, Self::push_arg)
    }

    /// Adds a by-value argument as its bytes. Only their number is checked against the parameter.
    pub fn push_bytes(&mut self, bytes: &[u8]) -> &mut Self {
        self.kinds.push(None);
        self.push_arg(&Arg::Value(ValueBytes::Borrowed(bytes)))
    }

    /// Empties the list and ends its borrows, but keeps its memory for the next launch.
    pub fn recycle<'b>(mut self) -> ArgList<'b> {
        for arg in &mut self.args {
            arg.let_go();
        }
        self.kinds.clear();
        ArgList {
            args: self.args,
            len: 0,
            kinds: self.kinds,
            borrows: PhantomData,
        }
    }

    fn push_arg(&mut self, arg: &Arg<'_>) -> &mut Self {
        match self.args.get_mut(self.len) {
            Some(spare) => spare.assign(arg),
            None => self.args.push(arg.to_static()),
        }
        self.len += 1;
        self
    }
}

impl sealed::KernelArgs for &ArgList<'_> {
    fn with_kernel_args<R>(&self, f: impl FnOnce(&[Arg<'_>]) -> R) -> R {
        f(&self.args[..self.len])
    }

    fn all_positions(&self, test: impl FnMut(usize) -> bool) -> bool {
        (0..self.len).all(test)
    }

    #[inline]
    fn check_kinds(&self, kernel: &KernelInfo) -> Result<()> {
        check_kinds(kernel, self.kinds.iter())
    }
}

impl sealed::Operands for &ArgList<'_> {
    fn with_args<R>(&self, f: impl FnOnce(&[Arg<'_>]) -> R) -> R {
        f(&self.args[..self.len])
    }
}

/// Declares any number of buffers, for a closure that is then handed none of them.
impl Operands for &ArgList<'_> {
    type ClosureArgs = ();
}

debug_as!(ArgList<'_>, |this| len: this.len);

/// All the arguments of a launch as bytes; see [`Kernel::packed_args`].
#[derive(Clone, Copy, Debug)]
pub struct PackedArgs<'a> {
    sizes: &'a [usize],
    bytes: &'a [u8],
}

impl Kernel {
    /// Takes `bytes` for the kernel's arguments end to end, with no padding, as a [`Launch`](crate::Launch) has them.
    /// Only their number is checked.
    pub fn packed_args<'a>(&'a self, bytes: &'a [u8]) -> PackedArgs<'a> {
        let sizes = self.parameter_sizes();
        PackedArgs { sizes, bytes }
    }
}

impl sealed::KernelArgs for PackedArgs<'_> {
    fn with_kernel_args<R>(&self, f: impl FnOnce(&[Arg<'_>]) -> R) -> R {
        // They only borrow, and dropping each in turn would take as long as making them.
        let (mut args, mut rest) = (SmallVec::<[ManuallyDrop<Arg<'_>>; 16]>::new(), self.bytes);
        let mut push =
            |bytes| args.push(ManuallyDrop::new(Arg::Value(ValueBytes::Borrowed(bytes))));
        for &size in self.sizes {
            let argument;
            (argument, rest) = rest.split_at(size.min(rest.len()));
            push(argument);
        }
        // Bytes that are left over count as one argument too many, which the launch then refuses.
        if !rest.is_empty() {
            push(rest);
        }
        // SAFETY: `ManuallyDrop` has the layout of its contents.
        f(unsafe { std::slice::from_raw_parts(args.as_ptr().cast(), args.len()) })
    }

    fn all_positions(&self, test: impl FnMut(usize) -> bool) -> bool {
        self.with_kernel_args(|args| 0..args.len()).all(test)
    }

    fn check_kinds(&self, _: &KernelInfo) -> Result<()> {
        Ok(())
    }
}
