//! Where each temporary lies.
//!
//! `reuse.rs` is the pass that hands out memory and takes it back. `lifetimes.rs` tells it when a temporary is
//! last used, `budget.rs` chooses among the free ranges, and `addresses.rs` gets the memory from an arena.

mod addresses;
mod budget;
mod lifetimes;
mod reuse;

pub(crate) use addresses::{AddressMap, ArenaShare, ScratchMemory};
pub(crate) use budget::Budget;
pub(crate) use reuse::ScratchPass;
