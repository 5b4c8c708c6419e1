//! An operation's arguments with their types erased.
//!
//! They borrow from the caller, so that issuing or comparing an operation touches no reference
//! count, and become `'static` when a graph keeps them.

use std::ops::Deref;
use std::sync::Arc;

use crate::device::{Place, Resource, Use};
use crate::track::{Access, Span};

/// A share of something, borrowed until a graph needs its own.
pub(crate) enum Held<'a, T> {
    Borrowed(&'a Arc<T>),
    Owned(Arc<T>),
}

impl<T> Held<'_, T> {
    pub(crate) fn to_static(&self) -> Held<'static, T> {
        Held::Owned(Arc::clone(self))
    }
}

impl<T> Deref for Held<'_, T> {
    type Target = Arc<T>;

    #[inline]
    fn deref(&self) -> &Arc<T> {
        match self {
            Self::Borrowed(shared) => shared,
            Self::Owned(shared) => shared,
        }
    }
}

impl<T> Clone for Held<'_, T> {
    #[inline]
    fn clone(&self) -> Self {
        match self {
            Self::Borrowed(shared) => Self::Borrowed(shared),
            Self::Owned(shared) => Self::Owned(shared.clone()),
        }
    }
}

#[derive(Clone)]
pub(crate) enum Memory<'a> {
    Real(Held<'a, Resource>),
    /// A recording's temporary, which has an address once the recording is planned.
    Scratch {
        ledger: u64,
        index: u32,
    },
    /// A recording's conditional handle, ordered as if it were one byte of memory.
    Condition {
        ledger: u64,
        index: u32,
    },
}

/// Some bytes of a buffer.
#[derive(Clone)]
pub(crate) struct Region<'a> {
    pub(crate) memory: Memory<'a>,
    pub(crate) span: Span,
}

impl<'a> Region<'a> {
    #[inline]
    pub(crate) fn whole(resource: &'a Arc<Resource>) -> Self {
        Self {
            memory: Memory::Real(Held::Borrowed(resource)),
            span: Span::new(0, resource.bytes),
        }
    }

    #[inline]
    pub(crate) fn resource(&self) -> Option<&Arc<Resource>> {
        match &self.memory {
            Memory::Real(resource) => Some(resource),
            _ => None,
        }
    }

    pub(crate) fn place(&self) -> Place {
        match &self.memory {
            Memory::Real(resource) => resource.place,
            Memory::Scratch { .. } => Place::Device,
            Memory::Condition { .. } => Place::Token,
        }
    }

    /// Its address, unless it is a recording's own.
    #[inline]
    pub(crate) fn address(&self) -> Option<usize> {
        self.resource()
            .map(|resource| resource.address + self.span.start)
    }

    /// Compares buffers by identity, not by address, and a recording's own by position.
    #[inline(always)]
    pub(crate) fn same_memory(&self, other: &Region<'_>) -> bool {
        match (&self.memory, &other.memory) {
            (Memory::Real(a), Memory::Real(b)) => Arc::ptr_eq(a, b),
            (Memory::Scratch { index: a, .. }, Memory::Scratch { index: b, .. })
            | (Memory::Condition { index: a, .. }, Memory::Condition { index: b, .. }) => a == b,
            _ => false,
        }
    }

    pub(crate) fn to_static(&self) -> Region<'static> {
        let memory = match self.memory {
            Memory::Real(ref resource) => Memory::Real(resource.to_static()),
            Memory::Scratch { ledger, index } => Memory::Scratch { ledger, index },
            Memory::Condition { ledger, index } => Memory::Condition { ledger, index },
        };
        Region {
            memory,
            span: self.span,
        }
    }
}

const INLINE: usize = 22;

/// The bytes of a value.
#[derive(Clone)]
pub(crate) enum Bytes<'a> {
    Borrowed(&'a [u8]),
    Inline(u8, [u8; INLINE]),
    Heap(Box<[u8]>),
}

impl Bytes<'static> {
    pub(crate) fn copy_of(bytes: &[u8]) -> Self {
        let mut inline = [0; INLINE];
        match inline.get_mut(..bytes.len()) {
            Some(start) => start.copy_from_slice(bytes),
            None => return Self::Heap(bytes.into()),
        }
        Self::Inline(bytes.len() as u8, inline)
    }
}

impl Deref for Bytes<'_> {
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
    Value(Bytes<'a>),
    /// Memory whose address the operation is given.
    Direct(Region<'a>, Access),
    /// Memory that it reaches some other way.
    Indirect(Region<'a>, Access),
}

impl<'a> Arg<'a> {
    #[inline]
    pub(crate) fn value<T: bytemuck::NoUninit>(value: &'a T) -> Self {
        Self::Value(Bytes::Borrowed(bytemuck::bytes_of(value)))
    }

    #[inline]
    pub(crate) fn memory(&self) -> Option<(&Region<'a>, Access)> {
        match self {
            Self::Value(_) => None,
            Self::Direct(region, access) | Self::Indirect(region, access) => {
                Some((region, *access))
            }
        }
    }

    /// The bytes of the parameter that it fills, if any.
    #[inline]
    pub(crate) fn size(&self) -> Option<usize> {
        match self {
            Self::Value(bytes) => Some(bytes.len()),
            Self::Direct(..) => Some(size_of::<usize>()),
            Self::Indirect(..) => None,
        }
    }

    /// Its use of a real resource.
    #[inline]
    pub(crate) fn as_use(&self) -> Option<Use<'_>> {
        let (region, access) = self.memory()?;
        Some(Use {
            resource: region.resource()?,
            span: region.span,
            access,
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
            Self::Value(bytes) => Arg::Value(Bytes::copy_of(bytes)),
            Self::Direct(region, access) => Arg::Direct(region.to_static(), *access),
            Self::Indirect(region, access) => Arg::Indirect(region.to_static(), *access),
        }
    }

    /// Whether both use the same bytes in the same way, or are both values.
    #[inline(always)]
    pub(crate) fn same_use(&self, other: &Arg<'_>) -> bool {
        match (self, other) {
            (Self::Value(_), Arg::Value(_)) => true,
            (Self::Direct(a, x), Arg::Direct(b, y))
            | (Self::Indirect(a, x), Arg::Indirect(b, y)) => {
                x == y && a.span == b.span && a.same_memory(b)
            }
            _ => false,
        }
    }

    #[inline(always)]
    pub(crate) fn same(&self, other: &Arg<'_>) -> bool {
        match (self, other) {
            // Where the new value's length is a constant, this needs no call to `memcmp`.
            (Self::Value(Bytes::Inline(len, a)), Arg::Value(Bytes::Borrowed(b))) => {
                usize::from(*len) == b.len() && a.starts_with(b)
            }
            (Self::Value(a), Arg::Value(b)) => **a == **b,
            _ => self.same_use(other),
        }
    }
}

impl Arg<'static> {
    pub(crate) const NOTHING: Self = Self::Value(Bytes::Borrowed(&[]));

    /// Gives up its buffer, but not the memory of its value.
    pub(crate) fn let_go(&mut self) {
        if self.memory().is_some() {
            *self = Self::NOTHING;
        }
    }

    /// Becomes a copy of `other`, in the memory that it has if that fits.
    pub(crate) fn assign(&mut self, other: &Arg<'_>) {
        match (&mut *self, other) {
            (Self::Value(Bytes::Heap(old)), Arg::Value(new)) if old.len() == new.len() => {
                old.copy_from_slice(new)
            }
            _ => *self = other.to_static(),
        }
    }
}
