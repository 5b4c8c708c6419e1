//! Small uploads, carried in the argument of one kernel.

use cuda_graph::{Kernel, LaunchConfig};

use super::Address;
use super::chunk::Chunk;

/// The size of `Uploads` in `kernels/transfers.cu`. Every GPU takes an argument of up to 4 KiB.
const BYTES: usize = 4000;

/// Each upload's target, and where its data lies.
const HEADER: usize = 16;

/// The headers fill it from the front, and the data from the back.
pub(super) struct Uploads {
    argument: [u8; BYTES],
    count: usize,
    data_start: usize,
}

impl Uploads {
    pub(super) const LARGEST: usize = BYTES - HEADER;

    pub(super) fn new() -> Self {
        Self {
            argument: [0; BYTES],
            count: 0,
            data_start: BYTES,
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.count == 0
    }

    pub(super) fn has_room(&self, bytes: usize) -> bool {
        HEADER * (self.count + 1) + bytes <= self.data_start
    }

    /// There must be room.
    pub(super) fn push(&mut self, target: Address, data: &[u8]) {
        self.data_start -= data.len();
        self.argument[self.data_start..][..data.len()].copy_from_slice(data);
        let place = (self.data_start as u64) << 32 | data.len() as u64;
        let header = [target, place].map(u64::to_ne_bytes);
        self.argument[HEADER * self.count..][..HEADER].copy_from_slice(header.as_flattened());
        self.count += 1;
    }

    pub(super) fn add_to(&self, chunk: &mut Chunk, kernel: &Kernel) {
        let config = LaunchConfig::new(self.count as u32, 128);
        chunk.push(kernel, config, [&self.argument[..]]);
    }
}
