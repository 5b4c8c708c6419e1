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
    /// The simulator does not model a call or an option, or no twin is
    /// [registered](crate::register) for a kernel.
    Unmodelled,
    /// A kernel's [twin](crate::register) panicked.
    TwinPanicked,
    /// Some work never finishes.
    Stuck,
    /// CUDA allows the operation, but a real driver gets it wrong.
    DriverFault,
}

/// One misuse of CUDA that the simulator detected. On a GPU, the same misuse may or may not have a
/// visible effect.
#[derive(Clone, Debug)]
pub struct Violation {
    /// Which rule was broken.
    pub kind: ViolationKind,
    /// A description of what broke the rule, and where.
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
