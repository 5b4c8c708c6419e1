//! Some bytes of a buffer, a view or scratch, with the element type erased.

use std::ops::Deref;
use std::sync::Arc;

use crate::device::{MemoryKind, Resource, Step};
use crate::track::Span;

/// A share of something, borrowed until a graph needs its own.
pub(crate) enum SharedRef<'a, T> {
    Borrowed(&'a Arc<T>),
    Owned(Arc<T>),
}

impl<T> SharedRef<'_, T> {
    pub(crate) fn to_static(&self) -> SharedRef<'static, T> {
        SharedRef::Owned(Arc::clone(self))
    }
}

impl<T> Deref for SharedRef<'_, T> {
    type Target = Arc<T>;

    #[inline]
    fn deref(&self) -> &Arc<T> {
        match self {
            Self::Borrowed(shared) => shared,
            Self::Owned(shared) => shared,
        }
    }
}

impl<T> Clone for SharedRef<'_, T> {
    #[inline]
    fn clone(&self) -> Self {
        match self {
            Self::Borrowed(shared) => Self::Borrowed(shared),
            Self::Owned(shared) => Self::Owned(shared.clone()),
        }
    }
}

#[derive(Clone)]
pub(crate) enum MemoryRef<'a> {
    Real(SharedRef<'a, Resource>),
    /// A recording's temporary, which has an address once the recording is planned.
    Scratch {
        log: u64,
        index: u32,
    },
    /// A recording's conditional handle, ordered as if it were one byte of memory.
    Condition {
        log: u64,
        index: u32,
    },
}

/// Some bytes of a buffer.
#[derive(Clone)]
pub(crate) struct Region<'a> {
    pub(crate) memory: MemoryRef<'a>,
    pub(crate) span: Span,
}

impl<'a> Region<'a> {
    #[inline]
    pub(crate) fn whole(resource: &'a Arc<Resource>) -> Self {
        Self {
            memory: MemoryRef::Real(SharedRef::Borrowed(resource)),
            span: Span::new(0, resource.bytes),
        }
    }

    #[inline]
    pub(crate) fn resource(&self) -> Option<&Arc<Resource>> {
        match &self.memory {
            MemoryRef::Real(resource) => Some(resource),
            _ => None,
        }
    }

    pub(crate) fn kind(&self) -> MemoryKind {
        match &self.memory {
            MemoryRef::Real(resource) => resource.kind,
            MemoryRef::Scratch { .. } => MemoryKind::Device,
            MemoryRef::Condition { .. } => MemoryKind::Token,
        }
    }

    /// The region's address, unless it is a recording's scratch or condition.
    #[inline]
    pub(crate) fn address(&self) -> Option<usize> {
        self.resource()
            .map(|resource| resource.address + self.span.start)
    }

    /// The region's address, for the program to use as it likes. Scratch has none, so its recording is made to fail.
    pub(crate) fn expose(&self) -> usize {
        match &self.memory {
            MemoryRef::Real(resource) => resource.expose(),
            MemoryRef::Scratch { log, .. } | MemoryRef::Condition { log, .. } => {
                Step::note_null_address(*log);
            }
        }
        self.address().unwrap_or(0)
    }

    /// The region's length, less what a growing buffer has yet to grow into.
    pub(crate) fn usable_len(&self) -> usize {
        let usable = self
            .resource()
            .map_or(usize::MAX, |one| one.usable_and_held().0);
        self.span.len().min(usable)
    }

    /// Compares buffers by identity, not by address, and a recording's own by position.
    #[inline(always)]
    pub(crate) fn same_memory(&self, other: &Region<'_>) -> bool {
        match (&self.memory, &other.memory) {
            (MemoryRef::Real(a), MemoryRef::Real(b)) => Arc::ptr_eq(a, b),
            (MemoryRef::Scratch { index: a, .. }, MemoryRef::Scratch { index: b, .. })
            | (MemoryRef::Condition { index: a, .. }, MemoryRef::Condition { index: b, .. }) => {
                a == b
            }
            _ => false,
        }
    }

    pub(crate) fn to_static(&self) -> Region<'static> {
        let memory = match self.memory {
            MemoryRef::Real(ref resource) => MemoryRef::Real(resource.to_static()),
            MemoryRef::Scratch { log, index } => MemoryRef::Scratch { log, index },
            MemoryRef::Condition { log, index } => MemoryRef::Condition { log, index },
        };
        Region {
            memory,
            span: self.span,
        }
    }
}
