//! Working with other CUDA code: auditing its nodes, exchanging raw graphs with it, importing its work, and
//! sharing streams and slices with cudarc.
//!
//! Nothing else in the crate depends on this folder. `raw/` reads other code's nodes, and `record/` captures
//! its calls.

mod audit;
#[cfg(feature = "cudarc")]
mod cudarc;
mod import;
mod raw_graphs;

pub use audit::Audit;
pub use import::{ImportOptions, ImportReport, Launch};

#[cfg(feature = "cudarc")]
pub use self::cudarc::{CudaSlices, CudarcOperands, CudarcStream};
