//! Launching a kernel.

use std::mem;

use cuda_graph::LaunchConfig;

use crate::handle::get;
use crate::kernel::cgr_kernel;
use crate::pending::LaunchOptions;
use crate::queue::{cgr_queue, issue, on_queue};
use crate::status::cgr_status;

fn choose(queue: *mut cgr_queue, choice: impl FnOnce(&mut LaunchOptions)) -> cgr_status {
    on_queue(queue, |_, next| {
        choice(&mut next.launch);
        Ok(())
    })
}

/// Groups the next launch's blocks into clusters of this shape.
#[unsafe(no_mangle)]
pub extern "C" fn cgr_next_cluster(queue: *mut cgr_queue, x: u32, y: u32, z: u32) -> cgr_status {
    choose(queue, |options| options.cluster = Some([x, y, z]))
}

/// Gives the next launch one of CUDA's priorities, in place of its stream's.
#[unsafe(no_mangle)]
pub extern "C" fn cgr_next_priority(queue: *mut cgr_queue, priority: i32) -> cgr_status {
    choose(queue, |options| options.priority = Some(priority))
}

/// Asks the L2 cache to keep a share, from 0 to 1, of the buffer that is the next launch's argument number
/// `argument`, counted from 0.
#[unsafe(no_mangle)]
pub extern "C" fn cgr_next_l2_window(
    queue: *mut cgr_queue,
    argument: usize,
    hit_ratio: f32,
) -> cgr_status {
    choose(queue, |options| {
        options.l2_window = Some((argument, hit_ratio))
    })
}

/// Makes all blocks of the next launch run at once, so that they can wait for each other.
#[unsafe(no_mangle)]
pub extern "C" fn cgr_next_cooperative(queue: *mut cgr_queue) -> cgr_status {
    choose(queue, |options| options.cooperative = true)
}

/// Lets the next launch start before the kernel before it ends. It must call `cudaGridDependencySynchronize`
/// before it touches a buffer.
#[unsafe(no_mangle)]
pub extern "C" fn cgr_next_programmatic(queue: *mut cgr_queue) -> cgr_status {
    choose(queue, |options| options.programmatic = true)
}

/// Launches a kernel with the arguments and options added since the last launch. The arguments' number and
/// sizes are checked against its parameters. `shared_bytes` is each block's dynamic shared memory.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_launch(
    queue: *mut cgr_queue,
    kernel: *const cgr_kernel,
    grid_x: u32,
    grid_y: u32,
    grid_z: u32,
    block_x: u32,
    block_y: u32,
    block_z: u32,
    shared_bytes: u32,
) -> cgr_status {
    let config = LaunchConfig::new((grid_x, grid_y, grid_z), (block_x, block_y, block_z))
        .shared_memory(shared_bytes);
    // SAFETY: the contract, by which the kernel keeps to what was declared.
    issue(queue, |queue, next| unsafe {
        let kernel = get(kernel)?;
        let config = mem::take(&mut next.launch).apply(config);
        next.consume(|args| queue.launch(&kernel.0, config, args))
    })
}
