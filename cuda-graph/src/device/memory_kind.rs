//! Where a resource's memory lies, and what follows from that.

use crate::error::{Error, ErrorKind};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum MemoryKind {
    Device,
    /// Device memory that holds scratch.
    Arena,
    /// Pinned host memory, which the program reads and writes through guards.
    Pinned,
    /// Pinned host memory that nothing may write.
    PinnedReadOnly,
    /// Memory that moves between the host and the device. It has guards, and is ordered as pinned memory is.
    Managed,
    /// Host memory that was written once, before its first use.
    Snapshot,
    /// No memory at all: it stands for some shared state, so that uses of that are ordered.
    Token,
}

impl MemoryKind {
    /// Whether the device alone can reach it.
    pub(crate) fn is_on_device(self) -> bool {
        matches!(self, Self::Device | Self::Arena)
    }

    pub(crate) fn is_on_host(self) -> bool {
        self.is_host_accessible() || self == Self::Snapshot
    }

    pub(crate) fn is_memory(self) -> bool {
        self != Self::Token
    }

    /// Whether the program can see it as a slice, through a guard or in a host function.
    pub(crate) fn is_host_accessible(self) -> bool {
        matches!(self, Self::Pinned | Self::PinnedReadOnly | Self::Managed)
    }

    /// What an error message calls memory of this kind that has this name.
    pub(crate) fn describe(self, name: Option<&str>) -> String {
        let kind = match self {
            Self::Arena => "the arena",
            Self::Managed => "the managed buffer",
            Self::Pinned | Self::PinnedReadOnly => "the pinned buffer",
            _ => "the buffer",
        };
        name.map_or(kind.into(), |name| format!("{kind} {name:?}"))
    }

    /// The refusal of work on such memory while it sleeps.
    pub(crate) fn asleep_error(self, name: Option<&str>) -> Error {
        let message = format!("{} is asleep; wake it first", self.describe(name));
        Error::new(ErrorKind::Asleep, message)
    }

    /// Whether the library wrote it once and for all, so that it needs no ordering.
    pub(crate) fn is_constant(self) -> bool {
        self == Self::Snapshot
    }
}
