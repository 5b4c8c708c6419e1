//! Which inputs a function can be given copies of.

use std::ops::Range;

use candle_core::Tensor;

use super::tensors::extent_of;
use crate::hooks::Trace;
use crate::program::{Address, Memory};

/// What a function writes, or may write, apart from its own temporaries.
#[derive(Clone, Default)]
pub(super) struct Writes {
    /// Whether the function may write an input, whose copy must then be written back.
    has_inputs: bool,
    /// The allocations from before the call that the last trace has written.
    older_memory: Vec<Range<Address>>,
}

impl Writes {
    /// Takes over what `trace` has written. Only a guarded call sees all kernels, so a write to an input is never forgotten.
    pub(super) fn update(&mut self, trace: &Trace) {
        let written = trace.program.written();
        let range = |memory| match memory {
            Memory::Outside(start) => {
                Some(start..start + trace.program.bytes_of(memory) as Address)
            }
            _ => None,
        };
        self.older_memory = written.into_iter().filter_map(range).collect();
        self.has_inputs |= !trace.written_inputs.is_empty();
    }

    /// Whether the function writes `input` by another name, as when it is a state that the function also keeps.
    pub(super) fn has_alias_of(&self, input: &Tensor) -> bool {
        !self.older_memory.is_empty() && {
            let start = extent_of(input).start;
            self.older_memory.iter().any(|range| range.contains(&start))
        }
    }

    /// Whether the function does the same with copies of `inputs`, if those are written back.
    pub(super) fn allow_copies_of(&self, inputs: &[&Tensor]) -> bool {
        (inputs.iter())
            .all(|input| !self.has_alias_of(input) && (!self.has_inputs || input.is_contiguous()))
    }
}
