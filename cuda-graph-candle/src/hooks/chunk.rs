//! A run of kernel launches, as plain data.

use std::ops::Range;

use cuda_graph::{Kernel, LaunchConfig, PackedArgs};

#[derive(Default)]
pub(super) struct Chunk {
    launches: Vec<(Kernel, LaunchConfig, Range<usize>)>,
    /// The arguments of all the launches, with no padding.
    arguments: Vec<u8>,
}

/// One launch of a chunk.
#[derive(PartialEq)]
pub(super) struct ChunkLaunch<'a> {
    pub(super) kernel: &'a Kernel,
    pub(super) config: &'a LaunchConfig,
    arguments: &'a [u8],
}

impl Chunk {
    pub(super) fn len(&self) -> usize {
        self.launches.len()
    }

    /// Adds a launch, whose arguments are `parts` end to end.
    pub(super) fn push<'a>(
        &mut self,
        kernel: &Kernel,
        config: LaunchConfig,
        parts: impl IntoIterator<Item = &'a [u8]>,
    ) {
        let start = self.arguments.len();
        for part in parts {
            self.arguments.extend_from_slice(part);
        }
        (self.launches).push((kernel.clone(), config, start..self.arguments.len()));
    }

    pub(super) fn ends_with(&self, kernel: &Kernel) -> bool {
        self.launches.last().is_some_and(|last| last.0 == *kernel)
    }

    /// Removes the last launch.
    pub(super) fn pop(&mut self) {
        let bytes = self.launches.pop().map(|(_, _, bytes)| bytes);
        if let Some(bytes) = bytes.filter(|bytes| bytes.end == self.arguments.len()) {
            self.arguments.truncate(bytes.start);
        }
    }

    /// Makes the last launch the first.
    pub(super) fn move_last_to_front(&mut self) {
        self.launches.rotate_right(1);
    }

    pub(super) fn clear(&mut self) {
        self.launches.clear();
        self.arguments.clear();
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = ChunkLaunch<'_>> {
        (self.launches.iter()).map(|(kernel, config, bytes)| ChunkLaunch {
            kernel,
            config,
            arguments: &self.arguments[bytes.clone()],
        })
    }
}

impl<'a> ChunkLaunch<'a> {
    pub(super) fn arguments(&self) -> PackedArgs<'a> {
        self.kernel.packed_args(self.arguments)
    }
}
