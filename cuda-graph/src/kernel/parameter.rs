//! What a kernel's parameter takes, so that an argument of the right size and the wrong kind can be refused.

use std::any::TypeId;

/// The kinds of argument that some parameter refuses.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub(crate) enum ArgKind {
    Integer,
    Float,
    /// A buffer that is passed as `&`.
    Input,
}

/// What the PTX tells about a parameter.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub(super) enum Parameter {
    Unknown,
    /// An integer or a pointer, which PTX declares alike.
    Integer,
    Float,
    /// A pointer that the kernel stores through.
    Output,
}

/// Kinds of argument for the first 16 parameters, which are all that a tuple fills. A tuple's set is a constant, so
/// checking a launch takes one test.
#[derive(Clone, Copy, Default)]
pub(crate) struct KindSet(u64);

impl ArgKind {
    #[inline(always)]
    pub(crate) fn of_value<T: 'static>() -> Option<Self> {
        macro_rules! is_among {
            ($($type:ty),*) => { $(TypeId::of::<T>() == TypeId::of::<$type>())||* };
        }
        if is_among!(f32, f64) {
            Some(Self::Float)
        } else {
            is_among!(i32, u32, i64, u64, isize, usize).then_some(Self::Integer)
        }
    }
}

impl Parameter {
    /// Says what is wrong with an argument of this kind, if anything is.
    #[inline]
    pub(super) fn objection(self, given: ArgKind) -> Option<&'static str> {
        match (given, self) {
            (ArgKind::Integer, Self::Float) => Some(
                "is an integer, but the parameter is a float, so the kernel would misread its bits; \
                 give it the parameter's type",
            ),
            (ArgKind::Float, Self::Integer | Self::Output) => Some(
                "is a float, but the parameter is an integer or a pointer, so the kernel would misread its bits; \
                 give it the parameter's type",
            ),
            (ArgKind::Input, Self::Output) => Some(
                "is passed as `&`, but the kernel's code writes to it; pass it as `&mut`, \
                 or pass a null pointer if this launch does not use it",
            ),
            _ => None,
        }
    }
}

impl KindSet {
    const PARAMETERS: usize = 16;

    pub(super) fn refused_by(parameters: &[Parameter]) -> Self {
        let mut set = Self::default();
        for (index, parameter) in parameters.iter().take(Self::PARAMETERS).enumerate() {
            for kind in [ArgKind::Integer, ArgKind::Float, ArgKind::Input] {
                set.add(index, parameter.objection(kind).map(|_| kind));
            }
        }
        set
    }

    #[inline(always)]
    pub(crate) fn add(&mut self, parameter: usize, kind: Option<ArgKind>) {
        if let Some(kind) = kind {
            self.0 |= 1 << (kind as usize * Self::PARAMETERS + parameter);
        }
    }

    #[inline(always)]
    pub(crate) fn is_disjoint(self, other: Self) -> bool {
        self.0 & other.0 == 0
    }
}
