//! A kernel launch on a stream.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::Arc;

use cuda_graph_sys as sys;

use super::kernel_call::launch_attributes;
use super::{Action, Arg, Op, may_hold_address, sealed::KernelArgs};
use crate::device::{EnqueueKind, ResourceUse, Stream, is_device_full};
use crate::error::Result;
use crate::kernel::{KernelInfo, LaunchConfig, as_attribute};
use crate::memory::SharedRef;
use crate::runtime::{cuda, driver};
use crate::track::Span;

/// Checks and issues the usual launch in one pass over its arguments, since a program makes thousands
/// of these. Anything else, and every mistake, is left to the general way.
///
/// It is generic so that each tuple gets its own copy, in which the loops are unrolled.
///
/// # Safety
/// As for `Queue::launch`.
#[inline]
pub(crate) unsafe fn launch_quickly(
    stream: &Stream,
    function: &Arc<KernelInfo>,
    config: &LaunchConfig,
    args: &impl KernelArgs,
) -> Option<Result<()>> {
    const MOST_ARGS: usize = 16;
    let line = stream.ready_as_it_is()?;
    let (device, sizes) = (line.device(), &*function.parameters);
    if function.device != device || !function.accepts_quickly(config) {
        return None;
    }
    args.with_kernel_args(|args| {
        if args.len() > MOST_ARGS || args.len() != sizes.len() {
            return None;
        }
        let mut addresses = [MaybeUninit::<usize>::uninit(); MOST_ARGS];
        let mut pointers = [MaybeUninit::<*const u8>::uninit(); MOST_ARGS];
        let (mut uses, mut used) = ([MaybeUninit::<ResourceUse<'_>>::uninit(); MOST_ARGS], 0);
        for (index, address) in addresses[..args.len()].iter_mut().enumerate() {
            pointers[index].write(match &args[index] {
                Arg::Value(bytes) if bytes.len() == sizes[index] && !may_hold_address(bytes) => {
                    bytes.as_ptr()
                }
                direct @ Arg::Direct(..) if sizes[index] == size_of::<usize>() => {
                    let one = direct
                        .as_use()
                        .filter(|one| one.resource.device == device)?;
                    uses[used].write(one);
                    used += 1;
                    ptr::from_ref(address.write(one.address())).cast()
                }
                _ => return None,
            });
        }
        // A check that is added to the general way and forgotten here fails every debug build's tests.
        debug_assert!({
            let action = Action::Kernel(SharedRef::Borrowed(function), *config);
            Op::check_real(args)
                .and(Op::new(&action, args).check(device))
                .is_ok()
        });
        // SAFETY: the first `used` have been written.
        let uses = unsafe { std::slice::from_raw_parts(uses.as_ptr().cast(), used) };
        // SAFETY: the stream is ready, `issue` holds the memory, and there is a pointer to a value of the
        // right size for each parameter. The caller vouches for the rest.
        let enqueue = || unsafe {
            let args = pointers.as_mut_ptr().cast();
            // The stream is not being captured, so no node is made that the runtime could not read back.
            match function.function {
                Some(function) => {
                    let raw = driver_config(config, line.raw());
                    driver!(cuLaunchKernelEx(&raw, function.0, args, ptr::null_mut())
                        as cudaLaunchKernel)
                }
                None => launch_without_attributes(function, config, args, line.raw()),
            }
        };
        match device.run_even_if_lost(|| device.issue(line, uses, EnqueueKind::Single, enqueue)) {
            // The general way looks for memory, and tries again.
            Err(error) if is_device_full(&error) => None,
            result => Some(result),
        }
    })
}

/// # Safety
/// The stream is live, and `args` and the launch are right for the kernel.
pub(super) unsafe fn launch(
    function: &KernelInfo,
    config: &LaunchConfig,
    args: *mut *mut c_void,
    l2_window: Span,
    stream: sys::cudaStream_t,
) -> Result<()> {
    if config.attributes.is_plain() && !function.is_driver_function {
        // SAFETY: the caller's promise.
        return unsafe { launch_without_attributes(function, config, args, stream) };
    }
    let mut attributes = launch_attributes(&config.attributes, function.device, l2_window)?;
    if config.attributes.programmatic {
        let id = sys::cudaLaunchAttributeID::cudaLaunchAttributeProgrammaticStreamSerialization;
        let mut attribute = sys::cudaLaunchAttribute {
            id,
            ..Default::default()
        };
        attribute.val.programmaticStreamSerializationAllowed = 1;
        attributes.push(attribute);
    }
    if function.is_driver_function {
        attributes.extend(function.raw_attributes.iter().map(as_attribute));
        let mut raw = driver_config(config, stream);
        (raw.attrs, raw.numAttrs) = (attributes.as_mut_ptr().cast(), attributes.len() as u32);
        let (function, no_extras) = (function.raw.0.cast(), ptr::null_mut());
        // SAFETY: the caller's promise. The driver and the runtime lay an attribute out alike.
        return unsafe { driver!(cuLaunchKernelEx(&raw, function, args, no_extras)) };
    }
    let mut raw = sys::cudaLaunchConfig_t::default();
    (raw.gridDim, raw.blockDim) = (config.grid.raw(), config.block.raw());
    (raw.dynamicSmemBytes, raw.stream) = (config.shared_bytes as usize, stream);
    (raw.attrs, raw.numAttrs) = (attributes.as_mut_ptr(), attributes.len() as u32);
    // SAFETY: the caller's promise; `attributes` outlives the call.
    unsafe { cuda!(cudaLaunchKernelExC(&raw, function.raw.0, args)) }
}

/// The shape of a launch as the driver takes it, with no attributes.
#[inline(always)]
fn driver_config(config: &LaunchConfig, stream: sys::cudaStream_t) -> sys::driver::CUlaunchConfig {
    let mut raw = sys::driver::CUlaunchConfig::default();
    [raw.gridDimX, raw.gridDimY, raw.gridDimZ] = config.grid.0;
    [raw.blockDimX, raw.blockDimY, raw.blockDimZ] = config.block.0;
    (raw.sharedMemBytes, raw.hStream) = (config.shared_bytes, stream);
    raw
}

/// # Safety
/// As for [`launch`].
#[inline(always)]
unsafe fn launch_without_attributes(
    function: &KernelInfo,
    config: &LaunchConfig,
    args: *mut *mut c_void,
    stream: sys::cudaStream_t,
) -> Result<()> {
    let (grid, block) = (config.grid.raw(), config.block.raw());
    let shared = config.shared_bytes as usize;
    // SAFETY: the caller's promise.
    unsafe {
        cuda!(cudaLaunchKernel(
            function.raw.0,
            grid,
            block,
            args,
            shared,
            stream
        ))
    }
}
