//! Programs that between them call the whole API. Each checks its own results.

mod changes;
mod graphs;
mod memory_kinds;
mod raw;
mod resources;

pub use changes::*;
pub use graphs::*;
pub use memory_kinds::*;
pub use raw::*;
pub use resources::*;

pub type Workload = fn(&super::trial::Trial, &crate::rig::Rig) -> cuda_graph::Result<()>;
