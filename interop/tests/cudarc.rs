//! The bridge to cudarc. cudarc calls the driver itself, so the simulator cannot stand in for a GPU.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use anyhow::{Result, ensure};
use cuda_graph::prelude::*;
use cuda_graph::{CudarcStream, ErrorKind, ExecOptions, FindingKind, ForeignOptions, GraphOptions};
use cuda_graph_interop::{Mode, check_refused};
use cuda_graph_sim::Child;
use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use cudarc::driver::{CudaContext, CudaSlice, CudaStream, DevicePtr};

const VALUES: [u32; 4] = [1, 2, 3, 4];

struct Rig {
    device: Device,
    context: Arc<CudaContext>,
    /// A stream of cudarc's own.
    theirs: Arc<CudaStream>,
    ours: Stream,
    graphs: GraphManager,
}

impl Rig {
    fn new() -> Result<Self> {
        let (device, context) = (Device::new(0)?, CudaContext::new(0)?);
        // SAFETY: each test uses a slice on one stream, or waits in between.
        unsafe { context.disable_event_tracking() };
        Ok(Self {
            theirs: context.new_stream()?,
            ours: Stream::new(&device)?,
            graphs: GraphManager::new(&device)?,
            device,
            context,
        })
    }

    /// Runs a test, and then checks that it left cudarc usable.
    fn run(body: impl FnOnce(&mut Self) -> Result<()>) {
        let mut rig = Self::new().unwrap();
        body(&mut rig).unwrap();
        rig.context.check_err().unwrap();
        for stream in [&rig.theirs, &rig.context.per_thread_stream()] {
            let slice = stream.clone_htod(&VALUES).unwrap();
            assert_eq!(stream.clone_dtoh(&slice).unwrap(), VALUES);
        }
    }

    fn slice(&self) -> Result<CudaSlice<u32>> {
        let slice = self.theirs.clone_htod(&VALUES)?;
        self.theirs.synchronize()?;
        Ok(slice)
    }
}

macro_rules! gpu_tests {
    ($(fn $name:ident($rig:ident) $body:block)*) => {$(
        #[test]
        #[ignore = "needs a GPU"]
        fn $name() {
            cuda_graph_sim::exclusive(|| Rig::run(|$rig| $body));
        }
    )*};
}

fn copy(
    q: &mut Queue<'_>,
    on: &impl CudarcStream,
    source: &DeviceBuffer<u32>,
    target: &mut DeviceBuffer<u32>,
) -> cuda_graph::Result<NodeId> {
    // SAFETY: the copy touches only the two buffers.
    unsafe {
        q.cudarc(on, (source, target), |on, (from, to)| {
            Ok(on.memcpy_dtod(from, to)?)
        })
    }
}

/// Copies a slice that the graph knows nothing of. The tests launch no graph after dropping it, except
/// to see that refused.
fn copy_slice(
    q: &mut Queue<'_>,
    on: &impl CudarcStream,
    source: &CudaSlice<u32>,
    target: &mut DeviceBuffer<u32>,
) -> cuda_graph::Result<NodeId> {
    // SAFETY: the copy touches only the two.
    unsafe { q.cudarc(on, (target,), |on, (to,)| Ok(on.memcpy_dtod(source, to)?)) }
}

fn passes_through(rig: &mut Rig, on: &impl CudarcStream) -> Result<()> {
    let mut out = rig.ours.zeroed(4)?;
    let (none, mut also_none) = (rig.ours.alloc(0)?, rig.ours.alloc(0)?);
    for (mode, value) in Mode::ALL.into_iter().zip(1..) {
        mode.run(&rig.graphs, &mut rig.ours, |q| {
            let (mut first, mut second) = (q.scratch(4)?, q.scratch(4)?);
            q.fill(&mut first, value)?;
            copy(q, on, &first, &mut second)?;
            copy(q, on, &none, &mut also_none)?;
            q.copy(&second, &mut out)
        })?;
        ensure!(rig.ours.download(&out)? == [value; 4], "{mode:?}");
    }
    Ok(())
}

gpu_tests! {
    fn work_falls_into_place_on_each_kind_of_stream_in_every_mode(rig) {
        let (context, theirs) = (rig.context.clone(), rig.theirs.clone());
        passes_through(rig, &context)?;
        passes_through(rig, &theirs)?;
        passes_through(rig, &context.per_thread_stream())
    }

    fn a_slice_is_taken_over_in_place_and_in_order(rig) {
        let slice = rig.theirs.clone_htod(&vec![7u32; 1 << 22])?;
        let address = slice.device_ptr(&rig.theirs).0;
        let buffer = DeviceBuffer::from_cudarc(slice)?;
        ensure!(buffer.as_raw() as u64 == address);
        ensure!(rig.ours.download(&buffer)?.iter().all(|&value| value == 7));
        Ok(())
    }

    fn a_safe_download_in_a_capture_of_the_per_thread_stream_is_an_error(rig) {
        let (slice, theirs) = (rig.slice()?, rig.context.per_thread_stream());
        let mut on_host = [0; 4];
        let graph = Stream::per_thread(&rig.device)?
            .capture(|_| theirs.memcpy_dtoh(&slice, &mut on_host).map_err(cuda_graph::Error::other));
        check_refused("a download", graph, "no call declared")
    }

    fn so_is_a_safe_write_to_a_slice(rig) {
        let (mut slice, theirs) = (rig.slice()?, rig.context.per_thread_stream());
        let graph = Stream::per_thread(&rig.device)?
            .capture(|_| theirs.memset_zeros(&mut slice).map_err(cuda_graph::Error::other));
        check_refused("a write", graph, "no call declared")
    }

    fn so_is_safe_work_on_a_stream_that_an_earlier_call_left_in_the_capture(rig) {
        let (mut slice, source, mut target) = (rig.slice()?, rig.ours.zeroed(4)?, rig.ours.zeroed(4)?);
        for (called_again, cause) in [(true, "no call declared"), (false, "Unjoined")] {
            let graph = rig.ours.capture(|q| {
                copy(q, &rig.theirs, &source, &mut target)?;
                rig.theirs.memset_zeros(&mut slice).map_err(cuda_graph::Error::other)?;
                if called_again {
                    copy(q, &rig.theirs, &source, &mut target)?;
                }
                Ok(())
            });
            check_refused("a stray", graph, cause)?;
        }
        Ok(())
    }

    fn a_temporary_may_be_dropped_between_two_calls(rig) {
        let (source, mut target) = (rig.ours.upload(&VALUES)?, rig.ours.zeroed(4)?);
        let graph = rig.ours.capture(|q| {
            let mut temporary = None;
            // SAFETY: the temporary lives within the graph.
            unsafe {
                q.cudarc(&rig.theirs, (&source,), |on, (from,)| {
                    temporary = Some(on.clone_dtod(from)?);
                    Ok(())
                })
            }?;
            copy_slice(q, &rig.theirs, &temporary.take().unwrap(), &mut target)?;
            copy(q, &rig.theirs, &source, &mut target)
        })?;
        ensure!(graph.audit()?.findings.is_empty(), "{}", graph.audit()?);
        graph.instantiate()?.launch(&rig.ours)?;
        ensure!(rig.ours.download(&target)? == VALUES);
        Ok(())
    }

    fn faults_a_capture_that_cudarc_ends_can_be_launched_safely(rig) {
        let (theirs, mut stream) = (rig.context.per_thread_stream(), Stream::per_thread(&rig.device)?);
        let mut x = rig.ours.zeroed::<u32>(4)?;
        let mut session = stream.begin_capture()?;
        session.queue().fill(&mut x, 7)?;
        let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
        let taken = theirs.end_capture(flags)?.unwrap();
        theirs.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED)?;
        check_refused("the end", session.end(), "other code ended")?;
        theirs.end_capture(flags)?;
        drop(x);
        let successor = rig.ours.zeroed::<u32>(4)?;
        rig.ours.synchronize()?;
        taken.launch()?;
        theirs.synchronize()?;
        ensure!(rig.ours.download(&successor)? == [0; 4]);
        Ok(())
    }

    fn the_audit_finds_uploads_and_slices_and_a_checked_launch_a_dropped_one(rig) {
        let (slice, mut target) = (rig.slice()?, rig.ours.zeroed(4)?);
        // SAFETY: the graph is never launched.
        let uploads = rig.ours.capture(|q| unsafe {
            let options = ForeignOptions::new().allow_pageable(true);
            q.cudarc_with(options, &rig.theirs, (&mut target,), |on, (to,)| Ok(on.memcpy_htod(&VALUES, to)?))
        })?;
        ensure!(uploads.audit()?.find(FindingKind::PageableCopy).unwrap().bytes == 16);

        let graph = rig.ours.capture(|q| copy_slice(q, &rig.theirs, &slice, &mut target))?;
        let exec = graph.instantiate()?;
        exec.launch(&rig.ours)?;
        ensure!(rig.ours.download(&target)? == VALUES);
        let address = slice.device_ptr(&rig.theirs).0;
        drop(slice);
        let successor = rig.slice()?;
        ensure!(successor.device_ptr(&rig.theirs).0 == address, "the pool gave another address");
        check_refused("a launch", exec.launch(&rig.ours), "1 freed allocation")
    }

    fn a_slice_returned_from_a_capture_can_own_its_memory(rig) {
        let source = rig.ours.upload(&VALUES)?;
        let (graph, result) = rig.ours.capture_with(GraphOptions::new(), |q| {
            let mut result = None;
            // SAFETY: the slice is used only after a launch.
            unsafe {
                q.cudarc(&rig.theirs, (&source,), |on, (from,)| {
                    result = Some(on.clone_dtod(from)?);
                    Ok(())
                })
            }
            .map(|_| result.unwrap())
        })?;
        ensure!(graph.audit()?.find(FindingKind::UnfreedAllocation).is_some());
        let exec = graph.instantiate_with(ExecOptions::new().auto_free(true).caller_frees(true))?;
        (0..2).try_for_each(|_| exec.launch(&rig.ours))?;
        rig.ours.synchronize()?;
        drop((exec, graph));
        rig.device.collect()?;
        ensure!(rig.theirs.clone_dtoh(&result)? == VALUES);
        Ok(())
    }

    fn dropping_an_older_slice_in_a_capture_is_explained(rig) {
        let (older, mut target) = (rig.slice()?, rig.ours.zeroed::<u32>(4)?);
        // SAFETY: the fill touches only the buffer.
        let graph = rig.ours.capture(|q| unsafe {
            q.cudarc(&rig.theirs, (&mut target,), |on, (to,)| {
                drop(older);
                Ok(on.memset_zeros(to)?)
            })
        });
        check_refused("the drop", graph, "allocated before the capture")
    }

    fn a_refused_call_passes_neither_its_edges_nor_its_label_to_the_next(rig) {
        let (mut a, mut b) = (rig.ours.zeroed(4)?, rig.ours.zeroed::<u32>(4)?);
        let graph = Graph::record(&rig.device, |q| {
            let first = q.fill(&mut a, 1)?;
            let refused = copy(q.after(&[first]).label("copy"), &rig.context.default_stream(), &a, &mut b);
            assert_eq!(refused.unwrap_err().kind(), ErrorKind::InvalidArgument);
            q.fill(&mut b, 2)
        })?;
        let topology = graph.inspect()?;
        ensure!(topology.edges().is_empty() && topology.nodes()[1].label.is_none());
        Ok(())
    }

    fn an_error_that_the_context_holds_is_a_refusal_and_no_panic(rig) {
        // Only a context that tracks events makes any for a lent slice.
        let context = CudaContext::new(0)?;
        let (source, mut target) = (rig.ours.upload(&VALUES)?, rig.ours.zeroed(4)?);
        let code = cudarc::driver::sys::CUresult::CUDA_ERROR_INVALID_VALUE;
        let graph = Graph::record(&rig.device, |q| {
            context.record_err::<()>(Err(cudarc::driver::DriverError(code)));
            check_refused("a call", copy(q, &context, &source, &mut target), "earlier drop").unwrap();
            copy(q, &context, &source, &mut target)
        })?;
        graph.instantiate()?.launch(&rig.ours)?;
        ensure!(rig.ours.download(&target)? == VALUES);
        Ok(())
    }

    fn a_stream_used_before_and_inside_a_conditional_is_explained(rig) {
        let (yes, mut target) = (rig.ours.upload(&[1u32])?, rig.ours.zeroed(1)?);
        let graph = rig.ours.capture(|q| {
            copy(q, &rig.theirs, &yes, &mut target)?;
            q.if_then(&yes, |q| copy(q, &rig.theirs, &yes, &mut target))
        });
        check_refused("the body", graph, "Graph::record")
    }

    fn a_panic_leaves_both_streams_usable(rig) {
        for mode in Mode::ALL {
            let panicked = catch_unwind(AssertUnwindSafe(|| {
                // SAFETY: the closure issues nothing.
                mode.run(&rig.graphs, &mut rig.ours, |q| unsafe {
                    q.cudarc(&rig.theirs, (), |_, ()| panic!("on purpose"))
                })
            }));
            ensure!(panicked.is_err());
        }
        passes_through(rig, &rig.theirs.clone())
    }
}

#[test]
#[ignore = "needs a GPU"]
fn an_upload_the_default_stream_and_a_kept_stream_are_refused() {
    type Work<'a> = &'a mut dyn FnMut(&Arc<CudaStream>, &mut CudaSlice<u32>) -> Result<()>;
    // Refusing stream 0 would fail the other tests' work on it.
    Child::new().run(|| {
        Rig::run(|rig| {
            let (mut target, mut kept) = (rig.ours.zeroed::<u32>(4)?, None);
            let mut refused = |cause, work: Work<'_>| {
                // SAFETY: the graph is never launched.
                let graph = Graph::record(&rig.device, |q| unsafe {
                    q.cudarc(&rig.context, (&mut target,), |on, (to,)| {
                        on.memset_zeros(to)?;
                        Ok(work(on, to)?)
                    })
                });
                check_refused(cause, graph, cause)
            };
            refused("pageable", &mut |on, to| Ok(on.memcpy_htod(&VALUES, to)?))?;
            refused("stream 0", &mut |on, to| {
                Ok(on.context().default_stream().memset_zeros(to)?)
            })?;
            refused("kept the stream", &mut |on, _| {
                kept = Some(on.clone());
                Ok(())
            })
        });
    });
}

#[test]
#[ignore = "needs a GPU"]
fn work_that_allocates_is_imported_on_a_stream_or_on_a_context() {
    fn import(rig: &Rig, on: &impl CudarcStream) -> Result<()> {
        let (source, mut target) = (rig.ours.upload(&[0u32; 4])?, rig.ours.zeroed::<u32>(4)?);
        let (options, buffers) = (cuda_graph::ImportOptions::new(), (&source, &mut target));
        // SAFETY: the copies touch only the two buffers and the temporary.
        let (graph, report) = unsafe {
            Graph::import_cudarc(options, on, buffers, |theirs, (source, target)| {
                Ok(theirs.memcpy_dtod(&theirs.clone_dtod(source)?, target)?)
            })
        }?;
        ensure!(
            (report.temporaries, report.nodes_after) == (1, 2),
            "{report}"
        );
        let exec = graph.instantiate()?;
        exec.rebind_input(&source, &rig.ours.upload(&VALUES)?)?;
        exec.launch(&rig.ours)?;
        assert_eq!(rig.ours.download(&target)?, VALUES);
        Ok(())
    }
    Rig::run(|rig| {
        import(rig, &rig.theirs)?;
        import(rig, &rig.context.per_thread_stream())?;
        import(rig, &rig.context)
    });
}
