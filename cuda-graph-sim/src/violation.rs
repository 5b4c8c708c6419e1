//! What the simulator holds against a program.

use std::fmt;

/// The kinds of misuse that the simulator detects.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ViolationKind {
    /// Memory or a handle was used after its release.
    UseAfterFree,
    /// An access left its allocation, or went to memory that the device cannot reach.
    OutOfBounds,
    /// Memory or a handle was released twice.
    DoubleFree,
    /// Nothing orders two accesses to the same bytes, and one of them writes.
    Race,
    /// The simulator has no model of a call or an option, or no twin of a kernel.
    Unmodelled,
    /// A twin panicked.
    TwinPanicked,
    /// Work does not finish.
    Stuck,
    /// CUDA allows it, but a real driver gets it wrong.
    DriverFault,
}

/// One misuse of CUDA, which a GPU may or may not have punished.
#[derive(Clone, Debug)]
pub struct Violation {
    /// What rule was broken.
    pub kind: ViolationKind,
    /// By what, and where.
    pub message: String,
}

impl Violation {
    pub(crate) fn new(kind: ViolationKind, message: impl Into<String>) -> Self {
        Self {
            kind,
            message: message.into(),
        }
    }

    pub(crate) fn within(self, context: impl fmt::Display) -> Self {
        Self::new(self.kind, format!("{context}: {}", self.message))
    }
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.kind, self.message)
    }
}
