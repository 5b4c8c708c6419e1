//! Twins of the kernels that `cuda-graph` itself launches.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::{Mutex, PoisonError};

use super::{Launch, Pair};
use crate::model::bytes::repeat;

pub const TWINS: &[Pair] = &[
    ("cuda_graph_fill", fill),
    ("cuda_graph_fill_rows", fill_rows),
    ("cuda_graph_set_condition", set_condition),
    ("cuda_graph_idle", |_| {}),
    ("cuda_graph_relay", |_| {}),
    ("cuda_graph_watch", watch),
];

fn fill(k: &Launch<'_>) {
    let (far, period): (u64, u64) = (k.arg(2), k.arg(3));
    let pattern = if far == 0 {
        k.arg::<[u8; 64]>(4)[..period as usize].to_vec()
    } else {
        k.read(far, period)
    };
    let mut to = k.write::<u8>(k.arg(0), k.arg::<u64>(1));
    // SAFETY: `to` is a slice of this length, apart from `pattern`.
    unsafe { repeat(&pattern, to.as_mut_ptr(), to.len()) };
}

fn fill_rows(k: &Launch<'_>) {
    let (first, width, height, pitch): (u64, u64, u64, u64) =
        (k.arg(0), k.arg(1), k.arg(2), k.arg(3));
    let (value, element): ([u8; 4], u32) = (k.arg(4), k.arg(5));
    for row in 0..height {
        let mut to = k.write::<u8>(first + row * pitch, width * u64::from(element));
        // SAFETY: `to` is a slice of this length, apart from `value`.
        unsafe { repeat(&value[..element as usize], to.as_mut_ptr(), to.len()) };
    }
}

fn set_condition(k: &Launch<'_>) {
    let (turns, cap, first): (u64, u32, u32) = (k.arg(2), k.arg(3), k.arg(4));
    let mut value: u32 = match k.arg(1) {
        0 => 1,
        address => k.get(address),
    };
    if turns != 0 {
        let turn = if first != 0 {
            0
        } else {
            k.get::<u32>(turns).wrapping_add(1)
        };
        k.set(turns, turn);
        if turn >= cap {
            value = 0;
        }
    }
    k.set_conditional(k.arg(0), value);
}

fn watch(k: &Launch<'_>) {
    static HASHES: Mutex<BTreeMap<[u64; 3], u64>> = Mutex::new(BTreeMap::new());
    let (list, is_after): ([[[u64; 3]; 32]; 5], u32) = (k.arg(0), k.arg(1));
    for &[start, length, flag] in list.as_flattened() {
        // With the top bit set, the rest is the address of the length.
        let bytes: u64 = match length >> 63 {
            0 => length,
            _ => k.get(length << 1 >> 1),
        };
        if bytes == 0 {
            continue;
        }
        let one = [start, bytes, flag];
        let now = BuildHasherDefault::<DefaultHasher>::new().hash_one(k.read::<u8>(start, bytes));
        let mut hashes = HASHES.lock().unwrap_or_else(PoisonError::into_inner);
        if is_after == 0 {
            hashes.insert(one, now);
        } else if hashes.get(&one).is_some_and(|&before| before != now) {
            k.set(flag, 1u32);
        }
    }
}
