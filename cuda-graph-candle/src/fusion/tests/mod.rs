//! The tests that need to look inside. Those that compare results on a GPU are in `tests/suite/graphed/fusion.rs`.

mod interpreted;
mod passes;
pub(super) mod verdicts;

use super::lift::{Launch, Value};
use crate::program::{Access, Memory};

fn uses_of(launch: &Launch) -> Vec<(Memory, Access)> {
    let pairs = launch.values.iter().zip(launch.known.accesses());
    let uses = pairs.filter_map(|pair| match pair {
        (Value::Pointer(place), Some(access)) => Some((place.memory, access)),
        _ => None,
    });
    uses.collect()
}
