//! How a modelled call fails.

pub use cuda_graph_sys::cudaError_t as Code;

use crate::{Violation, ViolationKind};

pub type Result<T = ()> = std::result::Result<T, Failure>;

/// The code that the caller gets, and what is held against it, if anything.
#[derive(Debug)]
pub struct Failure {
    pub code: Code,
    pub violation: Option<Violation>,
}

impl From<Code> for Failure {
    fn from(code: Code) -> Self {
        Self {
            code,
            violation: None,
        }
    }
}

impl From<Violation> for Failure {
    fn from(violation: Violation) -> Self {
        let code = match violation.kind {
            ViolationKind::Unmodelled => Code::cudaErrorNotSupported,
            _ => Code::cudaErrorInvalidValue,
        };
        Self {
            code,
            violation: Some(violation),
        }
    }
}

pub const INVALID: Code = Code::cudaErrorInvalidValue;

pub fn ensure(condition: bool, otherwise: Code) -> Result {
    if condition {
        Ok(())
    } else {
        Err(otherwise.into())
    }
}

pub fn unmodelled<T>(what: impl std::fmt::Debug) -> Result<T> {
    Err(Violation::new(
        ViolationKind::Unmodelled,
        format!("{what:?} is not modelled"),
    )
    .into())
}
