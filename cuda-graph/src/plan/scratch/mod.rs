//! Where each temporary lies.
//!
//! `reuse.rs` is the pass that hands out memory and takes it back. `lifetimes.rs` tells it when a temporary is
//! last used, `budget.rs` chooses among the free ranges, and `pack.rs` finds a tighter layout afterwards.
//! `addresses.rs` gets the memory from an arena, and leaves it to the plan as a share (`share.rs`).

mod addresses;
mod budget;
mod lifetimes;
mod pack;
mod reuse;
mod share;

pub(crate) use addresses::{AddressMap, Layout, ScratchMemory};
pub(crate) use budget::Budget;
pub(crate) use reuse::ScratchPass;
pub(crate) use share::{ArenaPart, ArenaShare};
