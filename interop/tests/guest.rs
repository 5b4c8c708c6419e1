//! Sharing a process with code that has contexts of its own, or ends ours. Each test has a process to itself.

use std::ptr;

use anyhow::Result;
use cuda_graph::prelude::*;
use cuda_graph::{ErrorKind, GrowingBuffer, sys};
use cuda_graph_interop::{Affine, Mode, check_refused};
use cuda_graph_sim::Child;
use cudarc::driver::sys as driver;

fn in_child(body: impl FnOnce(Device) -> Result<()>) {
    Child::new().run(|| body(Device::new(0).unwrap()).unwrap());
}

fn current_context() -> Result<driver::CUcontext> {
    Ok(cudarc::driver::result::ctx::get_current()?.unwrap_or(ptr::null_mut()))
}

/// One of each kind of object.
struct Objects {
    streams: [Stream; 2],
    affine: Affine,
    x: DeviceBuffer<f32>,
    growing: GrowingBuffer<f32>,
    pinned: PinnedBuffer<f32>,
    graphs: GraphManager,
    event: Event,
}

impl Objects {
    fn new(device: &Device) -> Result<Self> {
        let streams = [Stream::new(device)?, Stream::new(device)?];
        let mut growing = GrowingBuffer::new(device.pool()?, 1 << 20)?;
        growing.grow_to(1)?;
        Ok(Self {
            x: streams[0].upload(&[1.0])?,
            streams,
            affine: Affine::load(device)?,
            growing,
            pinned: PinnedBuffer::new(device, 1)?,
            graphs: GraphManager::new(device)?,
            event: Event::new(device)?,
        })
    }

    /// Uses them all, in every mode and across streams.
    fn work(&mut self) -> Result<()> {
        let mut per_thread = Stream::per_thread(&self.x.device())?;
        for (mode, scale) in Mode::ALL.into_iter().chain([Mode::Managed]).zip(1u8..) {
            mode.run(&self.graphs, &mut self.streams[0], |q| {
                let mut y = q.scratch(1)?;
                self.affine
                    .launch(q, &mut y, &self.x, (scale.into(), 0.0))?;
                q.copy(&y, &mut self.growing)
            })?;
            self.streams[1]
                .queue()
                .copy(&self.growing, &mut self.pinned)?;
            self.streams[1].record_event(&self.event)?;
            per_thread.wait_event(&self.event)?;
            mode.run(
                &GraphManager::new(&self.x.device())?,
                &mut per_thread,
                |q| q.host((&mut self.pinned,), |(value,)| value[0] += 0.5),
            )?;
            assert_eq!(*self.pinned.read()?, [f32::from(scale) + 0.5], "{mode:?}");
        }
        Ok(())
    }
}

#[test]
#[ignore = "needs a GPU"]
fn another_context_that_is_current_changes_nothing_for_either_side() {
    in_child(|device| {
        let theirs = cudarc::driver::CudaContext::new_non_primary(0, 0)?;
        let their_slice = theirs.default_stream().clone_htod(&[7u32])?;
        let mut objects = Objects::new(&device)?;
        objects.work()?;
        drop(Objects::new(&device)?);
        device.trim()?;
        assert_eq!(current_context()?, theirs.cu_ctx());
        assert_eq!(theirs.default_stream().clone_dtoh(&their_slice)?, [7]);

        // What was made meanwhile is ours, and outlives their context.
        drop((their_slice, theirs));
        objects.work()
    });
}

#[test]
#[ignore = "needs a GPU"]
fn after_a_reset_new_work_is_an_error_and_drops_are_harmless() {
    // Whichever call is the first to notice, it must not touch a handle.
    for first in 0..6 {
        in_child(|device| {
            let mut objects = Objects::new(&device)?;
            objects.work()?;
            let exec = Graph::record(&device, |q| q.fill(&mut objects.x, 1.0))?.instantiate()?;
            let (stream, mut y) = (Stream::new(&device)?, objects.streams[0].zeroed(1)?);
            exec.launch(&stream)?;
            drop(PinnedBuffer::<u8>::new(&device, 1)?);
            // SAFETY: neither takes a pointer. The second starts a new primary context.
            unsafe {
                assert_eq!(sys::cudaDeviceReset().0, 0);
                assert!(first % 2 == 0 || sys::cudaFree(ptr::null_mut()).0 == 0);
            }
            let refused = match first {
                0 => exec.launch(&stream),
                1 => objects
                    .affine
                    .launch(&mut stream.queue(), &mut y, &objects.x, (1.0, 0.0))
                    .map(drop),
                2 => objects.pinned.read().map(drop),
                3 => PinnedBuffer::<u8>::new(&device, 1).map(drop),
                _ => {
                    drop((objects, exec, stream, y));
                    Stream::new(&device).map(drop)
                }
            };
            assert_eq!(refused.as_ref().unwrap_err().kind(), ErrorKind::DeviceLost);
            check_refused("new work", refused, "reset the device")
        });
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_thread_that_only_asks_about_devices_makes_no_context() {
    in_child(|device| {
        let _ = (
            device.name(),
            device.limits(),
            cuda_graph::versions(),
            device.can_access(&device)?,
        );
        let (mut flags, mut is_active) = (0, 0);
        // SAFETY: the outputs are valid places.
        unsafe { driver::cuDevicePrimaryCtxGetState(0, &mut flags, &mut is_active) }.result()?;
        assert_eq!(is_active, 0);
        Ok(())
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_stream_of_a_green_or_another_context_is_refused_by_name() {
    in_child(|device| {
        device.make_current()?;
        let mut green_stream = ptr::null_mut();
        // SAFETY: the outputs are valid places, for which zeros are a start.
        unsafe {
            let (mut all, mut part, mut parts) = (std::mem::zeroed(), std::mem::zeroed(), 1);
            let (mut description, mut green) = (ptr::null_mut(), ptr::null_mut());
            driver::cuDeviceGetDevResource(
                0,
                &mut all,
                driver::CUdevResourceType::CU_DEV_RESOURCE_TYPE_SM,
            )
            .result()?;
            driver::cuDevSmResourceSplitByCount(
                &mut part,
                &mut parts,
                &all,
                ptr::null_mut(),
                0,
                16,
            )
            .result()?;
            driver::cuDevResourceGenerateDesc(&mut description, &mut part, 1).result()?;
            driver::cuGreenCtxCreate(&mut green, description, 0, 1).result()?;
            driver::cuGreenCtxStreamCreate(&mut green_stream, green, 1, 0).result()?;
            // A stream of ours is not green, even if it is made while that context is current.
            let (_first_use, mut context) = (Stream::new(&device)?, ptr::null_mut());
            driver::cuCtxFromGreenCtx(&mut context, green).result()?;
            driver::cuCtxSetCurrent(context).result()?;
            let (ours, mut its_green) = (Stream::new(&device)?, green);
            driver::cuStreamGetGreenCtx(ours.as_raw().cast(), &mut its_green).result()?;
            assert!(its_green.is_null());
        }
        let other_stream = cudarc::driver::CudaContext::new_non_primary(0, 0)?.new_stream()?;
        for raw in [green_stream, other_stream.cu_stream()] {
            // SAFETY: the streams are live.
            unsafe {
                check_refused(
                    "borrowing it",
                    Stream::borrow_raw(raw.cast()),
                    "green context",
                )?;
                check_refused("adopting it", Stream::from_raw(raw.cast()), "green context")?;
            }
        }
        Ok(())
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_capture_keeps_the_l2_window_of_its_stream() {
    in_child(|device| {
        let (mut stream, affine) = (Stream::new(&device)?, Affine::load(&device)?);
        let (x, mut y) = (stream.zeroed::<f32>(1024)?, stream.zeroed(1024)?);
        let (id, mut value) = (
            sys::cudaLaunchAttributeID::cudaLaunchAttributeAccessPolicyWindow,
            sys::cudaLaunchAttributeValue::default(),
        );
        value.accessPolicyWindow = sys::cudaAccessPolicyWindow {
            base_ptr: x.as_raw().cast(),
            num_bytes: 4096,
            hitRatio: 0.75,
            hitProp: sys::cudaAccessProperty::cudaAccessPropertyPersisting,
            missProp: sys::cudaAccessProperty::cudaAccessPropertyStreaming,
        };
        let (mut node, mut count, mut read) =
            (ptr::null_mut(), 1, sys::cudaLaunchAttributeValue::default());
        // SAFETY: the handles are live, the graph has one node, and the value is read as what was asked for.
        let window = unsafe {
            assert_eq!(
                sys::cudaStreamSetAttribute(stream.as_raw(), id, &value).0,
                0
            );
            let graph = stream.capture(|q| affine.launch(q, &mut y, &x, (1.0, 0.0)))?;
            assert_eq!(
                sys::cudaGraphGetNodes(graph.as_raw(), &mut node, &mut count).0,
                0
            );
            assert_eq!(
                sys::cudaGraphKernelNodeGetAttribute(node, id, &mut read).0,
                0
            );
            read.accessPolicyWindow
        };
        assert_eq!(
            (window.base_ptr, window.num_bytes, window.hitRatio),
            (x.as_raw().cast(), 4096, 0.75)
        );
        assert_eq!((window.hitProp.0, window.missProp.0), (2, 1));
        Ok(())
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_disabled_compiler_for_ptx_is_named() {
    let child = Child::new()
        .env("CUDA_DISABLE_PTX_JIT", "1")
        .env("CUDA_CACHE_DISABLE", "1");
    child.run(|| {
        let error = Affine::load(&Device::new(0).unwrap())
            .map(drop)
            .unwrap_err();
        assert!(
            error.kind() == ErrorKind::Module && error.to_string().contains("CUDA_DISABLE_PTX_JIT"),
            "{error}"
        );
    });
}
