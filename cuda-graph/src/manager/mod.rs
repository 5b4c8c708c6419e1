//! Keyed graphs: keeping, evicting, and re-recording them.

mod buckets;
mod keyed;
mod options;
mod run;
mod stats;
mod store;

pub use buckets::Buckets;
pub use keyed::KeyedCapture;
pub use options::ManagerOptions;
pub use stats::ManagerStats;
pub use store::GraphManager;
