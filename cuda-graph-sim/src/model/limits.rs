//! The limits of the simulated device, which are those of an H100.

pub const COMPUTE_CAPABILITY: u32 = 90;
pub const MULTIPROCESSORS: u32 = 132;
pub const WARP: u32 = 32;
pub const THREADS_PER_BLOCK: u32 = 1024;
pub const THREADS_PER_MULTIPROCESSOR: u32 = 2048;
pub const BLOCKS_PER_MULTIPROCESSOR: u32 = 32;
pub const BLOCK: [u32; 3] = [1024, 1024, 64];
pub const GRID: [u32; 3] = [i32::MAX as u32, 65535, 65535];
pub const SHARED: usize = 48 << 10;
pub const SHARED_OPT_IN: usize = 227 << 10;
pub const SHARED_PER_MULTIPROCESSOR: usize = 228 << 10;
/// What each block takes beyond what it asks for.
pub const SHARED_RESERVED: usize = 1 << 10;
pub const REGISTERS: i32 = 64 << 10;
pub const L2: i32 = 50 << 20;
pub const L2_WINDOW: i32 = 128 << 20;
pub const CLUSTER: u64 = 8;
pub const CLUSTER_OPT_IN: u64 = 16;
pub const PARAMETER_BYTES: usize = 32764;
/// The most urgent priority. The least is zero.
pub const GREATEST_PRIORITY: i32 = -5;
