//! An operation, issued now.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::sync::Arc;

use cuda_graph_sys::{self as sys, cudaMemcpyKind};
use smallvec::SmallVec;

use super::call::{launch_attributes, with_fill_launch, with_pointers};
use super::{Action, HostCall, Op};
use crate::device::{After, Mode, Place, Stream, Timeline, Use};
use crate::error::{Result, bail};
use crate::kernel::{Function, LaunchConfig};
use crate::memory::{Arg, Region};
use crate::runtime::{Relaxed, cuda};

impl Op<'_> {
    /// Checks it, orders it and enqueues it.
    pub(crate) fn issue(self, stream: &Stream) -> Result<()> {
        let line = stream.ready()?;
        if let Action::Kernel(function, config) = self.action
            && let Some(result) = launch_plainly(line, function, config, self.args)
        {
            return result;
        }
        self.issue_any(stream, line)
    }

    #[inline(never)]
    fn issue_any(self, stream: &Stream, line: &Arc<Timeline>) -> Result<()> {
        let device = stream.device();
        Self::check_real(self.args)?;
        self.check(device)?;
        match self.action {
            Action::Record(event) => return stream.record_event(event),
            Action::Wait(event) => return stream.wait_event(event),
            _ if self.does_nothing() => return Ok(()),
            _ => {}
        }
        // A copy between two host buffers blocks, which a capture elsewhere may forbid.
        let on_host = |index| self.region(index).place() != Place::Device;
        let blocks = matches!(self.action, Action::Copy(_)) && on_host(0) && on_host(1);
        let _relaxed = blocks.then(Relaxed::enter).transpose()?;
        let uses: SmallVec<[_; 32]> = self.args.iter().filter_map(Arg::as_use).collect();
        // SAFETY: the stream is ready, and `issue` holds the memory, which `check` fitted to the action.
        let result = device
            .run(|| device.issue(line, &uses, Mode::Single, || unsafe { self.enqueue(line) }));
        if let Action::Host(call) = self.action {
            device.retire(
                After::Points([line.latest()].into_iter().collect()),
                call.clone(),
            );
        }
        result
    }

    /// Refuses what only has a meaning inside a recording.
    #[inline]
    pub(crate) fn check_real(args: &[Arg<'_>]) -> Result<()> {
        if args
            .iter()
            .filter_map(Arg::memory)
            .any(|(region, _)| region.resource().is_none())
        {
            bail!(
                InvalidArgument,
                "scratch or a condition handle is used outside the recording that made it"
            );
        }
        Ok(())
    }

    /// # Safety
    /// The stream is live, and the operation is checked. Whoever made a kernel launch vouched for it.
    #[inline]
    unsafe fn enqueue(self, line: &Arc<Timeline>) -> Result<()> {
        let address = |region: &Region<'_>| region.address().unwrap_or(0);
        let pointer = |index| address(self.region(index)) as *mut c_void;
        let (stream, kind) = (line.raw(), cudaMemcpyKind::cudaMemcpyDefault);
        // SAFETY: the caller's promise. Each pointer is to a region of the length that is passed with it.
        unsafe {
            match (self.action, self.args) {
                (Action::Kernel(function, config), args) => with_pointers(args, &address, |args| {
                    launch(function, config, args, stream)
                }),
                (Action::Copy(None), _) => cuda!(cudaMemcpyAsync(
                    pointer(1),
                    pointer(0),
                    self.region(0).span.len(),
                    kind,
                    stream
                )),
                (Action::Copy(Some(rows)), _) => {
                    cuda!(cudaMemcpy2DAsync(
                        pointer(1),
                        rows.target_pitch,
                        pointer(0),
                        rows.source_pitch,
                        rows.width,
                        rows.height,
                        kind,
                        stream
                    ))
                }
                (Action::Fill(Some(kernel)), _) => {
                    with_fill_launch(self, kernel, &address, |config, args| {
                        launch(&kernel.0, config, args, stream)
                    })
                }
                (Action::Fill(None), [_, Arg::Value(pattern)]) => {
                    cuda!(cudaMemsetAsync(
                        pointer(0),
                        pattern[0].into(),
                        self.region(0).span.len(),
                        stream
                    ))
                }
                (Action::Host(call), _) => {
                    call.function.expect_run(line);
                    cuda!(cudaLaunchHostFunc(
                        stream,
                        Some(HostCall::trampoline),
                        call.user_data()
                    ))
                }
                _ => unreachable!("eager queues run the other actions as graphs"),
            }
        }
    }
}

/// Checks and issues the usual launch in one pass over its arguments, since a program makes thousands
/// of these. Anything else, and every mistake, is left to the general way.
#[inline]
fn launch_plainly(
    line: &Arc<Timeline>,
    function: &Function,
    config: &LaunchConfig,
    args: &[Arg<'_>],
) -> Option<Result<()>> {
    const MOST_ARGS: usize = 16;
    let (device, sizes) = (line.device(), &*function.parameters);
    if args.len() > MOST_ARGS
        || args.len() != sizes.len()
        || function.device != device
        || !function.plainly_takes(config)
    {
        return None;
    }
    let mut addresses = [MaybeUninit::<usize>::uninit(); MOST_ARGS];
    let mut pointers = [MaybeUninit::<*const u8>::uninit(); MOST_ARGS];
    let mut uses = SmallVec::<[_; MOST_ARGS]>::new();
    for (index, address) in addresses[..args.len()].iter_mut().enumerate() {
        pointers[index].write(match &args[index] {
            Arg::Value(bytes) if bytes.len() == sizes[index] => bytes.as_ptr(),
            &Arg::Direct(ref region, access) if sizes[index] == size_of::<usize>() => {
                let (resource, span) = (
                    region
                        .resource()
                        .filter(|resource| resource.device == device)?,
                    region.span,
                );
                uses.push(Use {
                    resource,
                    span,
                    access,
                });
                std::ptr::from_ref(address.write(resource.address + span.start)).cast()
            }
            _ => return None,
        });
    }
    // SAFETY: the stream is ready, `issue` holds the memory, and there is a pointer to a value of the
    // right size for each parameter. Whoever made the launch vouched for the rest.
    let enqueue = || unsafe { launch(function, config, pointers.as_mut_ptr().cast(), line.raw()) };
    Some(device.run_even_if_lost(|| device.issue(line, &uses, Mode::Single, enqueue)))
}

/// # Safety
/// The stream is live, and `args` and the launch are right for the kernel.
#[inline(always)]
unsafe fn launch(
    function: &Function,
    config: &LaunchConfig,
    args: *mut *mut c_void,
    stream: sys::cudaStream_t,
) -> Result<()> {
    let (grid, block, shared) = (
        config.grid.raw(),
        config.block.raw(),
        config.shared_bytes as usize,
    );
    if config.attributes.is_plain() {
        // SAFETY: the caller's promise.
        return unsafe {
            cuda!(cudaLaunchKernel(
                function.raw.0,
                grid,
                block,
                args,
                shared,
                stream
            ))
        };
    }
    // SAFETY: the caller's promise.
    unsafe { launch_with_attributes(function, config, args, stream) }
}

/// # Safety
/// As for [`launch`].
unsafe fn launch_with_attributes(
    function: &Function,
    config: &LaunchConfig,
    args: *mut *mut c_void,
    stream: sys::cudaStream_t,
) -> Result<()> {
    let mut attributes = launch_attributes(&config.attributes, function.device)?;
    if config.attributes.programmatic {
        let id = sys::cudaLaunchAttributeID::cudaLaunchAttributeProgrammaticStreamSerialization;
        let mut attribute = sys::cudaLaunchAttribute {
            id,
            ..Default::default()
        };
        attribute.val.programmaticStreamSerializationAllowed = 1;
        attributes.push(attribute);
    }
    let mut raw = sys::cudaLaunchConfig_t::default();
    (raw.gridDim, raw.blockDim) = (config.grid.raw(), config.block.raw());
    (raw.dynamicSmemBytes, raw.stream) = (config.shared_bytes as usize, stream);
    (raw.attrs, raw.numAttrs) = (attributes.as_mut_ptr(), attributes.len() as u32);
    // SAFETY: the caller's promise; `attributes` outlives the call.
    unsafe { cuda!(cudaLaunchKernelExC(&raw, function.raw.0, args)) }
}
