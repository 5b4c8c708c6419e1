//! An operation, issued now.

use std::ffi::c_void;
use std::sync::Arc;

use cuda_graph_sys::cudaMemcpyKind;
use smallvec::SmallVec;

use super::kernel_call::{with_fill_launch, with_pointers};
use super::launch::launch;
use super::{Action, Arg, HostCall, InputWatch, Op, regions};
use crate::device::{
    EnqueueKind, MemoryKind, ReleaseAfter, Stream, Timeline, issue_across_devices,
};
use crate::error::{Result, bail};
use crate::memory::Region;
use crate::runtime::cuda;
use crate::track::Span;

impl Op<'_> {
    /// Checks it, orders it and enqueues it.
    pub(crate) fn issue(self, stream: &Stream) -> Result<()> {
        let (line, device) = (stream.ready()?, stream.device());
        Self::check_real(self.args)?;
        let mut uses: SmallVec<[_; 32]> = self.args.iter().filter_map(Arg::as_use).collect();
        let mut has_peers = false;
        for one in uses.iter().filter(|one| one.resource.device != device) {
            has_peers = true;
            if !one.resource.is_open_to(device) {
                device.expect(one.resource.device, "buffer")?;
            }
        }
        self.check_action(device)?;
        match self.action {
            Action::Record(event) => return stream.record_event(event),
            Action::Wait(event) => return stream.wait_event(event),
            _ if self.does_nothing() => return Ok(()),
            _ => {}
        }
        // Such a copy blocks, which a capture elsewhere may forbid.
        let blocks = matches!(self.action, Action::Copy(_)) && {
            let sides = [0, 1].map(|index| self.region(index).kind());
            sides.contains(&MemoryKind::Managed) || !sides.iter().any(|side| side.is_on_device())
        };
        let _relaxed = blocks.then(|| device.relax()).transpose()?;
        let watch = InputWatch::of(device, self, &|region| region.address().unwrap_or(0))?;
        // SAFETY: the stream is ready, and `issue` holds the memory, which `check` fitted to the action.
        let enqueue = || unsafe { InputWatch::around(watch.as_ref(), line, || self.enqueue(line)) };
        if has_peers {
            return device.run(|| issue_across_devices(line, &mut uses, &mut &enqueue));
        }
        let issue = || device.run(|| device.issue(line, &uses, EnqueueKind::Single, enqueue));
        let Action::Host(call) = self.action else {
            return device.with_room(issue);
        };
        let result = issue();
        device.retire(ReleaseAfter::latest(line), call.clone());
        result
    }

    /// Refuses what only has a meaning inside a recording.
    #[inline]
    pub(crate) fn check_real(args: &[Arg<'_>]) -> Result<()> {
        if regions(args).any(|(region, _)| region.resource().is_none()) {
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
    pub(super) unsafe fn enqueue(self, line: &Arc<Timeline>) -> Result<()> {
        let address = |region: &Region<'_>| region.address().unwrap_or(0);
        let pointer = |index| address(self.region(index)) as *mut c_void;
        let (stream, kind) = (line.raw(), cudaMemcpyKind::cudaMemcpyDefault);
        // SAFETY: the caller's promise. Each pointer is to a region of the length that is passed with it.
        unsafe {
            match (self.action, self.args) {
                (Action::Kernel(function, config), args) => with_pointers(args, &address, |args| {
                    launch(function, config, args, self.l2_span(&address), stream)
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
                        launch(&kernel.0, config, args, Span::new(0, 0), stream)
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
