//! What can be sent to a queue.

use std::ffi::c_void;
use std::sync::Arc;

use cuda_graph::sys::CUstream_st;
use cuda_graph::{ArgList, Error, ForeignOptions, LaunchConfig, indirect};
use smallvec::SmallVec;

use crate::buffer::cgr_buffer;
use crate::handle::{Tagged, get, raw_bytes};
use crate::kernel::cgr_kernel;
use crate::queue::{cgr_queue, on_queue};
use crate::status::{Failure, Result, cgr_status};

/// What an operation does with a buffer. Two operations are ordered if one writes bytes that
/// the other uses.
pub type cgr_access = i32;
/// It only reads.
pub const CGR_READ: cgr_access = 1;
/// It may read and write. `CGR_READ | CGR_WRITE` means the same.
pub const CGR_WRITE: cgr_access = 2;

/// Issues work on `stream`, a `cudaStream_t`. Any result but 0 abandons the step.
pub type cgr_foreign_work =
    Option<unsafe extern "C" fn(stream: *mut CUstream_st, user: *mut c_void) -> i32>;

enum Argument {
    Value(SmallVec<[u8; 16]>),
    Buffer {
        buffer: Arc<Tagged<cgr_buffer>>,
        writes: bool,
        passed: bool,
    },
}

/// What has been declared for the next launch or foreign call.
#[derive(Default)]
pub(crate) struct Pending {
    arguments: SmallVec<[Argument; 16]>,
    /// Always empty. It keeps its memory from one launch to the next.
    spare: ArgList<'static>,
}

impl Pending {
    pub(crate) fn expect_none(&self) -> Result {
        match self.arguments.len() {
            0 => Ok(()),
            count => Err(Failure::invalid(format!(
                "{count} arguments were declared that no cgr_launch or cgr_foreign follows"
            ))),
        }
    }

    /// # Safety
    /// As for [`get`].
    unsafe fn add(
        &mut self,
        buffer: *const cgr_buffer,
        access: cgr_access,
        passed: bool,
    ) -> Result {
        if ![CGR_READ, CGR_WRITE, CGR_READ | CGR_WRITE].contains(&access) {
            let message = format!("the access, {access}, is neither CGR_READ nor CGR_WRITE");
            return Err(Failure::invalid(message));
        }
        self.arguments.push(Argument::Buffer {
            // SAFETY: the caller's promise.
            buffer: unsafe { get(buffer) }?,
            writes: access != CGR_READ,
            passed,
        });
        Ok(())
    }

    fn consume<T>(
        &mut self,
        operation: impl FnOnce(&ArgList<'_>) -> cuda_graph::Result<T>,
    ) -> Result {
        let mut list = std::mem::take(&mut self.spare).recycle();
        for argument in &self.arguments {
            match argument {
                Argument::Value(bytes) => list.push_bytes(bytes),
                Argument::Buffer {
                    buffer,
                    writes,
                    passed,
                } => match (writes, passed) {
                    (false, true) => list.push(buffer.read()?),
                    (true, true) => list.push(buffer.write()?),
                    (false, false) => list.push(indirect(buffer.read()?)),
                    (true, false) => list.push(indirect(buffer.write()?)),
                },
            };
        }
        operation(&list)?;
        self.spare = list.recycle();
        self.arguments.clear();
        Ok(())
    }
}

/// Adds a pointer argument for the next `cgr_launch`. One buffer may be passed more than once.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_arg_buffer(
    queue: *mut cgr_queue,
    buffer: *const cgr_buffer,
    access: cgr_access,
) -> cgr_status {
    // SAFETY: the contract.
    on_queue(queue, |_, next| unsafe { next.add(buffer, access, true) })
}

/// Adds a by-value argument for the next `cgr_launch`, and copies it. Zero a struct's padding, or a
/// manager may take the struct to have changed.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_arg_value(
    queue: *mut cgr_queue,
    value: *const c_void,
    bytes: usize,
) -> cgr_status {
    on_queue(queue, |_, next| {
        // SAFETY: the contract.
        let value = unsafe { &*raw_bytes(value, bytes, "value")? };
        next.arguments
            .push(Argument::Value(SmallVec::from_slice(value)));
        Ok(())
    })
}

/// Declares a buffer that the next `cgr_launch` or `cgr_foreign` reaches by its address. It fills no
/// parameter, but is kept alive and ordered like an argument.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_use_buffer(
    queue: *mut cgr_queue,
    buffer: *const cgr_buffer,
    access: cgr_access,
) -> cgr_status {
    // SAFETY: the contract.
    on_queue(queue, |_, next| unsafe { next.add(buffer, access, false) })
}

/// Launches a kernel with the arguments added since the last launch. Their number and sizes are
/// checked against its parameters. `shared_bytes` is each block's dynamic shared memory.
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
    on_queue(queue, |queue, next| unsafe {
        let kernel = get(kernel)?;
        next.consume(|args| queue.launch(&kernel.0, config, args))
    })
}

/// Runs `<<<>>>` launches, cuBLAS or any other stream-ordered code, on the buffers just declared
/// with `cgr_use_buffer`. Foreign operations also keep their order among themselves.
///
/// `work` is called at once, and in a graph what it issues is captured. It must issue something, and
/// only on the stream that it is given or on streams that it forks from and joins to that one.
///
/// If `key` is not 0, a manager skips `work` and replays what it captured last time while the key
/// and the buffers are unchanged. Hash into it everything else that the work depends on.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_foreign(
    queue: *mut cgr_queue,
    key: u64,
    work: cgr_foreign_work,
    user: *mut c_void,
) -> cgr_status {
    let options = match key {
        0 => ForeignOptions::new(),
        _ => ForeignOptions::new().key(key),
    };
    on_queue(queue, |queue, next| {
        let work = work.ok_or_else(|| Failure::invalid("the foreign callback is null"))?;
        let is_use = |one: &Argument| matches!(one, Argument::Buffer { passed: false, .. });
        if !next.arguments.iter().all(is_use) {
            return Err(Failure::invalid(
                "foreign work takes no arguments; declare its buffers with cgr_use_buffer",
            ));
        }
        // SAFETY: the contract, by which the work keeps to its stream and to what was declared.
        next.consume(|buffers| unsafe {
            queue.foreign_with(options, buffers, |stream, ()| {
                Failure::unless_zero(work(stream, user)).map_err(Error::other)
            })
        })
    })
}

/// Copies between buffers of the same size that do not overlap. As in `memcpy`, the target is first.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_copy(
    queue: *mut cgr_queue,
    target: *const cgr_buffer,
    source: *const cgr_buffer,
) -> cgr_status {
    on_queue(queue, |queue, _| {
        // SAFETY: the contract.
        let (target, source) = unsafe { (get(target)?, get(source)?) };
        queue.copy(&source.read()?, &mut target.write()?)?;
        Ok(())
    })
}

/// Sets every byte of a buffer to `value`.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_fill(
    queue: *mut cgr_queue,
    target: *const cgr_buffer,
    value: u8,
) -> cgr_status {
    on_queue(queue, |queue, _| {
        // SAFETY: the contract.
        queue.fill(&mut unsafe { get(target) }?.write()?, value)?;
        Ok(())
    })
}

/// Copies what `host` holds now to a buffer of exactly `bytes`. A graph keeps a snapshot, which
/// every launch uploads.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_upload(
    queue: *mut cgr_queue,
    target: *const cgr_buffer,
    host: *const c_void,
    bytes: usize,
) -> cgr_status {
    on_queue(queue, |queue, _| {
        // SAFETY: the contract.
        let (target, host) = unsafe { (get(target)?, &*raw_bytes(host, bytes, "host memory")?) };
        queue.upload(host, &mut target.write()?)?;
        Ok(())
    })
}
