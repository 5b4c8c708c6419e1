//! The operations that can be recorded, as a hook receives them.

use cuda_graph::LaunchConfig;

use super::Address;
use super::functions::Function;
use super::outside::allocation_id;

/// Its pointers are valid as the hooked function's contract says, until the hook returns.
#[derive(Clone, Copy)]
pub(super) enum Operation {
    Launch {
        function: Function,
        config: LaunchConfig,
        shared_bytes: u32,
        /// A pointer to the value of each parameter.
        arguments: *const *const u8,
    },
    Upload {
        target: Address,
        source: *const u8,
        bytes: usize,
    },
    Copy {
        target: Address,
        source: Address,
        bytes: usize,
    },
    Fill {
        target: Address,
        value: u8,
        bytes: usize,
    },
}

/// CUDA reads pageable memory at once, as a recorded upload does. It reads pinned memory in the stream's order, after
/// work that may still write it.
pub(super) fn is_pageable(pointer: *const u8) -> bool {
    allocation_id(pointer as Address) == 0
}
