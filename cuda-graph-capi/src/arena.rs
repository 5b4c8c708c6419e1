//! Arenas.

use cuda_graph::Arena;

use crate::handle::{create, destroy, get, put};
use crate::pool::cgr_pool;
use crate::status::{boundary, cgr_status};

/// Memory for the scratch of several graphs, which then take turns. It is as large as the largest of them needs.
pub struct cgr_arena(pub(crate) Arena);

/// Makes an empty arena that counts against the limit of `pool`. `cgr_options_set_arena` gives it to graphs.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_arena_create(
    pool: *const cgr_pool,
    out: *mut *mut cgr_arena,
) -> cgr_status {
    // SAFETY: the contract.
    unsafe { create(out, || Ok(cgr_arena(Arena::new(&get(pool)?.0)))) }
}

/// Gives the bytes that it holds.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_arena_size(arena: *const cgr_arena, out: *mut usize) -> cgr_status {
    // SAFETY: the contract.
    boundary(|| unsafe { put(out, get(arena)?.0.bytes()) })
}

/// Waits for its graphs' launches, and gives its memory back. Until it wakes, those graphs give `CGR_ASLEEP`.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_arena_sleep(arena: *const cgr_arena) -> cgr_status {
    // SAFETY: the contract.
    boundary(|| Ok(unsafe { get(arena) }?.0.sleep()?))
}

/// Gives it memory again, at the same addresses.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_arena_wake(arena: *const cgr_arena) -> cgr_status {
    // SAFETY: the contract.
    boundary(|| Ok(unsafe { get(arena) }?.0.wake()?))
}

/// Destroys the handle. The arena lives on while a graph uses it.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_arena_destroy(arena: *mut cgr_arena) -> cgr_status {
    // SAFETY: the contract.
    unsafe { destroy(arena) }
}
