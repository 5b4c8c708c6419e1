//! An operation's arguments with their types erased.
//!
//! They borrow from the caller, so that issuing or comparing an operation touches no reference
//! count, and become `'static` when a graph keeps them.

use std::ops::{Deref, Range};
use std::sync::Arc;

use crate::device::{Resource, ResourceUse, SharedUse, UseOf};
use crate::memory::Region;
use crate::track::Access;

const INLINE: usize = 22;

/// The bytes of a value.
#[derive(Clone)]
pub(crate) enum ValueBytes<'a> {
    Borrowed(&'a [u8]),
    Inline(u8, [u8; INLINE]),
    Heap(Box<[u8]>),
}

impl ValueBytes<'static> {
    pub(crate) fn copy_of(bytes: &[u8]) -> Self {
        let mut inline = [0; INLINE];
        match inline.get_mut(..bytes.len()) {
            Some(start) => start.copy_from_slice(bytes),
            None => return Self::Heap(bytes.into()),
        }
        Self::Inline(bytes.len() as u8, inline)
    }
}

impl Deref for ValueBytes<'_> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match self {
            Self::Borrowed(bytes) => bytes,
            Self::Inline(len, bytes) => &bytes[..usize::from(*len)],
            Self::Heap(bytes) => bytes,
        }
    }
}

/// One argument of an operation.
#[derive(Clone)]
pub(crate) enum Arg<'a> {
    Value(ValueBytes<'a>),
    /// Memory whose address the operation is given.
    Direct(Region<'a>, Access),
    /// Memory that it reaches some other way.
    Indirect(Region<'a>, Access),
    /// Memory that the library has found it to use, and that the caller did not name. These come last.
    Implied(Region<'a>, Access),
    /// Memory whose address is a part of the value before it, such as a pointer in a struct. The address
    /// is added to the word at this offset in the value. A value's fields follow it directly.
    Field(Region<'a>, Access, u32),
}

impl<'a> Arg<'a> {
    #[inline]
    pub(crate) fn value<T: bytemuck::NoUninit>(value: &'a T) -> Self {
        Self::Value(ValueBytes::Borrowed(bytemuck::bytes_of(value)))
    }

    #[inline]
    pub(crate) fn memory(&self) -> Option<(&Region<'a>, Access)> {
        match self {
            Self::Value(_) => None,
            Self::Direct(region, access)
            | Self::Indirect(region, access)
            | Self::Implied(region, access)
            | Self::Field(region, access, _) => Some((region, *access)),
        }
    }

    /// The bytes of the parameter that it fills, if any.
    #[inline]
    pub(crate) fn size(&self) -> Option<usize> {
        match self {
            Self::Value(bytes) => Some(bytes.len()),
            Self::Direct(..) => Some(size_of::<usize>()),
            Self::Indirect(..) | Self::Implied(..) | Self::Field(..) => None,
        }
    }

    /// The argument's use of a real resource.
    #[inline]
    pub(crate) fn as_use(&self) -> Option<ResourceUse<'_>> {
        self.use_through(|shared| &**shared)
    }

    #[inline]
    pub(crate) fn as_shared_use(&self) -> Option<SharedUse<'_>> {
        self.use_through(|shared| shared)
    }

    #[inline]
    fn use_through<'s, R>(&'s self, get: impl FnOnce(&'s Arc<Resource>) -> R) -> Option<UseOf<R>> {
        let (region, access) = self.memory()?;
        Some(UseOf {
            resource: get(region.resource()?),
            span: region.span,
            access,
        })
    }

    /// The contents of its memory, if that is a snapshot.
    pub(crate) fn snapshot(&self) -> Option<&[u8]> {
        let resource = self.as_use()?.resource;
        resource.kind.is_constant().then(|| match resource.bytes {
            0 => &[][..],
            // SAFETY: a snapshot is initialised host memory that never changes.
            bytes => unsafe { std::slice::from_raw_parts(resource.address as *const u8, bytes) },
        })
    }

    #[inline]
    pub(crate) fn into_indirect(self) -> Self {
        match self {
            Self::Direct(region, access) => Self::Indirect(region, access),
            other => other,
        }
    }

    pub(crate) fn to_static(&self) -> Arg<'static> {
        match self {
            Self::Value(bytes) => Arg::Value(ValueBytes::copy_of(bytes)),
            Self::Direct(region, access) => Arg::Direct(region.to_static(), *access),
            Self::Indirect(region, access) => Arg::Indirect(region.to_static(), *access),
            Self::Implied(region, access) => Arg::Implied(region.to_static(), *access),
            Self::Field(region, access, at) => Arg::Field(region.to_static(), *access, *at),
        }
    }

    /// Whether two arguments use the same bytes in the same way, or are both values.
    #[inline(always)]
    pub(crate) fn same_use(&self, other: &Arg<'_>) -> bool {
        match (self, other) {
            (Self::Value(_), Arg::Value(_)) => true,
            (Self::Direct(a, x), Arg::Direct(b, y))
            | (Self::Indirect(a, x), Arg::Indirect(b, y))
            | (Self::Implied(a, x), Arg::Implied(b, y)) => {
                x == y && a.span == b.span && a.same_memory(b)
            }
            (Self::Field(a, x, i), Arg::Field(b, y, j)) => {
                (x, i, a.span) == (y, j, b.span) && a.same_memory(b)
            }
            _ => false,
        }
    }

    #[inline(always)]
    pub(crate) fn same(&self, other: &Arg<'_>) -> bool {
        match (self, other) {
            // Where the new value's length is a constant, this needs no call to `memcmp`.
            (Self::Value(ValueBytes::Inline(len, a)), Arg::Value(ValueBytes::Borrowed(b))) => {
                usize::from(*len) == b.len() && a.starts_with(b)
            }
            (Self::Value(a), Arg::Value(b)) => **a == **b,
            _ => self.same_use(other),
        }
    }
}

impl Arg<'static> {
    pub(crate) const NOTHING: Self = Self::Value(ValueBytes::Borrowed(&[]));

    /// Gives up its buffer, but not the memory of its value.
    pub(crate) fn let_go(&mut self) {
        if self.memory().is_some() {
            *self = Self::NOTHING;
        }
    }

    /// Becomes a copy of `other`, in the memory that it has if that fits.
    #[inline]
    pub(crate) fn assign(&mut self, other: &Arg<'_>) {
        match (&mut *self, other) {
            (Self::Value(ValueBytes::Heap(old)), Arg::Value(new)) if old.len() == new.len() => {
                old.copy_from_slice(new)
            }
            (Self::Value(ValueBytes::Inline(8, old)), Arg::Value(new)) if new.len() == 8 => {
                old[..8].copy_from_slice(new)
            }
            _ => *self = other.to_static(),
        }
    }
}

/// The arguments that an operation's caller named.
#[inline]
pub(crate) fn given<'s, 'a>(args: &'s [Arg<'a>]) -> &'s [Arg<'a>] {
    let is_implied = |arg: &&Arg<'_>| matches!(arg, Arg::Implied(..));
    &args[..args.len() - args.iter().rev().take_while(is_implied).count()]
}

/// The places in `args` of the argument that a user counts as `index`: itself, and its fields.
pub(crate) fn positions_of(args: &[Arg<'_>], index: usize) -> Option<Range<usize>> {
    let is_field = |arg: &&Arg<'_>| matches!(arg, Arg::Field(..));
    let mut starts = args.iter().enumerate().filter(|(_, arg)| !is_field(arg));
    let (start, _) = starts.nth(index)?;
    Some(start..start + 1 + args[start + 1..].iter().take_while(is_field).count())
}

/// The regions among `args`, each with its access.
#[inline]
pub(crate) fn regions<'s, 'a>(
    args: &'s [Arg<'a>],
) -> impl Iterator<Item = (&'s Region<'a>, Access)> + Clone {
    args.iter().filter_map(Arg::memory)
}
