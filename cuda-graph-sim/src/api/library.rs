//! Modules, and what can be asked of their kernels.

use std::ffi::{CStr, c_char, c_void};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use cuda_graph_sys::{
    cudaFuncAttribute as Attribute, cudaFuncAttributes, cudaJitOption, cudaKernel_t, cudaLibrary_t,
    cudaLibraryOption,
};

use super::argument::{Out, array, pointer};
use crate::model::error::{Code, INVALID, Result, ensure, unmodelled};
use crate::model::handle::Handle;
use crate::model::kernel::{Kernel, Library};
use crate::model::variable::Variables;
use crate::model::{Lock, limits, ptx};

/// # Safety
///
/// `image` is null or holds a NUL. `options` and `values` hold `count` elements, and a log buffer
/// among them has its stated size.
#[allow(clippy::too_many_arguments)]
pub unsafe fn load(
    sim: &mut Lock,
    out: Out<cudaLibrary_t>,
    image: *const c_void,
    options: *mut cudaJitOption,
    values: *mut *mut c_void,
    count: u32,
    _settings: *mut cudaLibraryOption,
    _setting_values: *mut *mut c_void,
    _setting_count: u32,
) -> Result {
    let device = sim.current_device()?;
    sim.find_room(device, 1)?;
    ensure(!image.is_null(), INVALID)?;
    // SAFETY: the caller's promise.
    let (image, options, given) = unsafe {
        (
            CStr::from_ptr(image.cast()),
            array(options, count as usize)?,
            array(values, count as usize)?,
        )
    };
    let (code, log) = match ptx::parse(image.to_bytes()) {
        Ok((entries, variables)) => {
            let (devices, variables) = (sim.devices.len(), Arc::new(Variables::new(variables)));
            let kernels = entries
                .into_iter()
                .map(|entry| {
                    sim.kernels
                        .insert(Kernel::new(entry, variables.clone(), devices))
                })
                .collect();
            return out.set_pointer(sim.libraries.insert(Ok(Library { kernels, variables })));
        }
        Err(refusal) => refusal,
    };
    let find = |wanted| options.iter().position(|&option| option == wanted);
    if let Some(buffer) = find(cudaJitOption::cudaJitErrorLogBuffer)
        && let Some(size) = find(cudaJitOption::cudaJitErrorLogBufferSizeBytes)
        && let Some(room) = given[size].addr().checked_sub(1)
    {
        let (buffer, len) = (given[buffer].cast::<u8>(), log.len().min(room));
        // SAFETY: the buffer holds `room + 1` bytes, and `size` is an index into `values`.
        unsafe {
            buffer.copy_from_nonoverlapping(log.as_ptr(), len);
            buffer.add(len).write(0);
            values.add(size).write(pointer(len));
        }
    }
    // The driver loads lazily, and keeps the refusal for whoever asks for a kernel.
    out.set_pointer(sim.libraries.insert(Err(code)))
}

pub fn unload(sim: &mut Lock, library: Handle) -> Result {
    sim.libraries.get_to_release(library)?;
    let device = sim.current_device()?;
    sim.forbidden_in_capture()?;
    let tails = sim.tails(None);
    sim.wait(&tails, device)?;
    let library = sim.libraries.remove(library)?.unwrap_or_default();
    library.variables.unload(&mut sim.memory);
    for kernel in library.kernels {
        sim.kernels
            .remove(kernel)?
            .function
            .unloaded
            .store(true, Ordering::Relaxed);
    }
    Ok(())
}

/// # Safety
///
/// `name` is null or a C string.
pub unsafe fn kernel(
    sim: &mut Lock,
    out: Out<cudaKernel_t>,
    library: Handle,
    name: *const c_char,
) -> Result {
    ensure(!name.is_null(), INVALID)?;
    // SAFETY: the caller's promise.
    let name = unsafe { CStr::from_ptr(name) };
    let found = (loaded(sim, library)?.kernels.iter())
        .find(|&&kernel| sim.kernels[kernel].function.entry.c_name == name);
    out.set_pointer(*found.ok_or(Code::cudaErrorSymbolNotFound)?)
}

fn loaded(sim: &Lock, library: Handle) -> Result<&Library> {
    Ok(sim.libraries.get(library)?.as_ref().map_err(|&code| code)?)
}

pub fn kernel_count(sim: &mut Lock, out: Out<u32>, library: Handle) -> Result {
    out.set(loaded(sim, library)?.kernels.len() as u32)
}

/// # Safety
///
/// `out` has room for `room` kernels.
pub unsafe fn kernels(
    sim: &mut Lock,
    out: *mut cudaKernel_t,
    room: u32,
    library: Handle,
) -> Result {
    for (index, &kernel) in loaded(sim, library)?
        .kernels
        .iter()
        .take(room as usize)
        .enumerate()
    {
        // SAFETY: the caller's promise.
        unsafe { out.add(index).write(pointer(kernel)) };
    }
    Ok(())
}

/// # Safety
///
/// `name` is null or a C string.
pub unsafe fn variable(
    sim: &mut Lock,
    out: Out<*mut c_void>,
    size: Out<usize>,
    library: Handle,
    name: *const c_char,
) -> Result {
    ensure(!name.is_null(), INVALID)?;
    // SAFETY: the caller's promise.
    let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
    let (variables, device) = (
        loaded(sim, library)?.variables.clone(),
        sim.current_device()?,
    );
    let (address, len) = variables.find(&name, device, &mut sim.memory)?;
    size.offer(len);
    out.set_pointer(address)
}

pub fn name(sim: &mut Lock, out: Out<*const c_char>, kernel: Handle) -> Result {
    out.set(sim.kernels.get(kernel)?.function.entry.c_name.as_ptr())
}

pub fn parameter(
    sim: &mut Lock,
    kernel: Handle,
    index: usize,
    offset: Out<usize>,
    size: Out<usize>,
) -> Result {
    let bytes = sim
        .kernels
        .get(kernel)?
        .function
        .entry
        .parameters
        .get(index)
        .ok_or(INVALID)?;
    size.offer(bytes.len());
    offset.set(bytes.start)
}

pub fn attributes(sim: &mut Lock, out: Out<cudaFuncAttributes>, kernel: Handle) -> Result {
    let kernel = sim.kernels.get(kernel)?;
    let allowance = kernel.allowances[sim.current_device()?];
    let cluster = kernel
        .function
        .entry
        .cluster
        .unwrap_or_default()
        .map(|size| size as i32);
    out.set(cudaFuncAttributes {
        requiredClusterWidth: cluster[0],
        requiredClusterHeight: cluster[1],
        requiredClusterDepth: cluster[2],
        sharedSizeBytes: kernel.function.entry.static_shared,
        maxThreadsPerBlock: kernel.function.entry.max_threads as i32,
        maxDynamicSharedSizeBytes: allowance.dynamic_shared as i32,
        nonPortableClusterSizeAllowed: (allowance.cluster > limits::CLUSTER).into(),
        binaryVersion: limits::COMPUTE_CAPABILITY as i32,
        ..Default::default()
    })
}

pub fn set_attribute(sim: &mut Lock, kernel: Handle, attribute: Attribute, value: i32) -> Result {
    let device = sim.current_device()?;
    let kernel = sim.kernels.get_mut(kernel)?;
    let allowance = &mut kernel.allowances[device];
    match attribute {
        Attribute::cudaFuncAttributeMaxDynamicSharedMemorySize => {
            let room = limits::SHARED_OPT_IN.saturating_sub(kernel.function.entry.static_shared);
            allowance.dynamic_shared = usize::try_from(value)
                .ok()
                .filter(|&bytes| bytes <= room)
                .ok_or(INVALID)?;
        }
        Attribute::cudaFuncAttributeNonPortableClusterSizeAllowed => {
            allowance.cluster = if value == 0 {
                limits::CLUSTER
            } else {
                limits::CLUSTER_OPT_IN
            };
        }
        _ => return unmodelled(attribute),
    }
    Ok(())
}

pub fn occupancy(
    sim: &mut Lock,
    out: Out<i32>,
    kernel: Handle,
    threads: i32,
    shared: usize,
) -> Result {
    ensure(threads > 0, INVALID)?;
    let kernel = sim.kernels.get(kernel)?;
    let allowed = shared <= kernel.allowances[sim.current_device()?].dynamic_shared;
    out.set(if allowed {
        kernel.function.occupancy(threads as u32, shared) as i32
    } else {
        0
    })
}
