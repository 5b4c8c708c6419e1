//! Finds where a library puts its operands' addresses among its kernels' arguments.
//!
//! Those arguments are structs with no description, and their padding holds junk, often old addresses. So the call is
//! captured twice with its operands moved, each by a distance of its own. A word that has moved by that distance
//! points into that operand.
//!
//! `Graph::import` finds pointers in the same way, but gives a whole graph, and fusion needs the launches as data.

use cuda_graph::Launch;

use super::Address;
use crate::program::{ALIGNMENT, Access, KernelCall, Place, Pointer, WORD, word_at};

/// How far the first operand moves. Its second and third bytes are not 0, so that a small field beside a part of an old
/// address does not pass for a pointer.
const DISTANCE: Address = 0x1_0400;

/// A word that points further than this from its operand only looks like a pointer.
const REACH: i64 = 1 << 32;

/// Memory that a library is given. An unused workspace has no place.
#[derive(Clone, Copy)]
pub(super) struct Operand {
    pub(super) place: Option<Place>,
    pub(super) access: Access,
    /// How much real memory must stand in for it. Nothing runs there, but CUDA checks the target of a fill as it captures
    /// it, and a library may check that its operands lie apart.
    pub(super) bytes: usize,
}

/// How far the operand at this position moves.
fn distance(operand: usize) -> Address {
    DISTANCE * (operand as Address + 1)
}

/// The size of the memory that stands in for these operands, which is also where the next one's starts.
pub(super) fn stand_in_bytes(operands: &[Operand]) -> usize {
    let room = |(at, operand): (usize, &Operand)| {
        operand.bytes.next_multiple_of(ALIGNMENT) + ALIGNMENT + distance(at) as usize
    };
    operands.iter().enumerate().map(room).sum()
}

/// The library's launches for these operands. `capture` gives its launches for operands at other addresses, which lie in
/// the memory at `stand_in`.
pub(super) fn relocate<const N: usize>(
    operands: [Operand; N],
    stand_in: Address,
    mut capture: impl FnMut([Address; N]) -> Option<Vec<Launch>>,
) -> Option<Vec<KernelCall>> {
    let addresses = |moves: Address| {
        std::array::from_fn(|at| {
            let start =
                stand_in + stand_in_bytes(&operands[..at]) as Address + moves * distance(at);
            (operands[at].place).map_or(0, |place| {
                start + place.offset as Address % ALIGNMENT as Address
            })
        })
    };
    let starts = addresses(0);
    let (first, second) = (capture(starts)?, capture(addresses(1))?);
    let are_alike =
        |(a, b): (&Launch, &Launch)| a.kernel.as_raw() == b.kernel.as_raw() && a.config == b.config;
    if first.len() != second.len() || !first.iter().zip(&second).all(are_alike) {
        return None;
    }
    let pointer = |at, [old, new]: [Address; 2]| {
        let operand = (0..N).find(|&operand| new.wrapping_sub(old) == distance(operand))?;
        let (mut place, access) = (operands[operand].place?, operands[operand].access);
        let offset = old.wrapping_sub(starts[operand]) as i64;
        place.offset += (-REACH..REACH).contains(&offset).then_some(offset)?;
        Some(Pointer { at, place, access })
    };
    let call = |(old, new): (Launch, Launch)| {
        let mut pointers = Vec::new();
        for parameter in crate::program::parameters(&old.kernel) {
            for at in (parameter.start..)
                .step_by(4)
                .take_while(|at| at + WORD <= parameter.end)
            {
                let words = [&old, &new].map(|launch| word_at(&launch.arguments, at));
                pointers.extend(pointer(at, words));
            }
        }
        KernelCall::of(old.kernel, old.config, old.arguments, pointers)
    };
    Some(first.into_iter().zip(second).map(call).collect())
}
