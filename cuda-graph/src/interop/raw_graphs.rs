//! Graphs that come from, or go to, other code.

use std::ffi::c_void;
use std::sync::Arc;

use cuda_graph_sys::{self as sys, CUgraph_st, cudaGraphMemAttributeType};

use crate::device::{Device, KeptAwake, UserValue};
use crate::error::{ErrorKind, Result, bail};
use crate::graph::{BuiltGraph, Graph, add_unknown_nodes};
use crate::op::{Action, Arg, Op, Operands};
use crate::plan::{NodeHandles, Plan, emit};
use crate::record::{CaptureReading, ForeignOptions};
use crate::runtime::{Owned, copying, cuda, out, retry_once, run_callback};

impl Graph {
    /// Adopts a raw graph: the result owns it, and destroys it on drop. If this call fails, the
    /// caller still owns the graph.
    ///
    /// `buffers` lists the library's buffers that the graph uses, or is `()`. They are kept alive,
    /// and the graph's launches are ordered with other work on them. As [foreign work](crate::Queue::foreign)
    /// does, the launches also keep their order with all other foreign work.
    ///
    /// # Errors
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if `raw` is null,
    /// [`Check`](crate::ErrorKind::Check) if it copies pageable memory or writes a `&` buffer, and
    /// [`LimitExceeded`](crate::ErrorKind::LimitExceeded) if the graph has too many nodes or is
    /// nested too deeply.
    ///
    /// # Safety
    /// `raw` is a live graph of work for `device`, which nothing else changes or destroys. Every
    /// launch of it writes only the `&mut` buffers and touches no other memory of the library's,
    /// and whatever else it uses lives as long as the graph and its execs.
    pub unsafe fn from_raw(
        device: &Device,
        raw: sys::cudaGraph_t,
        buffers: impl Operands,
    ) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { Self::from_raw_with(device, ForeignOptions::default(), raw, buffers) }
    }

    /// [Adopts](Self::from_raw) a raw graph with options, of which
    /// [`unordered`](ForeignOptions::unordered) and
    /// [`allow_pageable`](ForeignOptions::allow_pageable) apply.
    ///
    /// # Safety
    /// As for [`from_raw`](Self::from_raw), and what the options say is true.
    pub unsafe fn from_raw_with(
        device: &Device,
        options: ForeignOptions,
        raw: sys::cudaGraph_t,
        buffers: impl Operands,
    ) -> Result<Self> {
        check_not_null(raw)?;
        let (mut plan, mut handles) = (Plan::new(*device), NodeHandles::default());
        plan.declared = buffers.with_args(|args| {
            Op::check_real(args)?;
            Op::new(&Action::Empty, args)
                .check(*device)
                .map(|()| args.iter().map(|arg| arg.to_static()).collect())
        })?;
        drop(plan.keep_awake()?);
        let (unread, vouched) = (CaptureReading::default(), Some(options));
        // SAFETY: the caller's promise.
        let summary = unsafe { add_unknown_nodes(raw, &mut plan, &mut handles, unread, vouched) }?;
        let _selected = device.select()?;
        Ok(Self {
            // SAFETY: as above.
            built: BuiltGraph::new(unsafe { Owned::adopt(raw) }, summary, handles),
            plan: Arc::new(plan),
        })
    }

    /// Adopts a copy of a raw graph. The caller still owns the original.
    ///
    /// # Errors
    /// As for [`from_raw`](Self::from_raw), and [`Unsupported`](crate::ErrorKind::Unsupported) if
    /// the graph has conditional or allocation nodes, which CUDA cannot copy.
    ///
    /// # Safety
    /// As for [`from_raw`](Self::from_raw), except that `raw` need only be left alone during the call.
    pub unsafe fn copy_of_raw(
        device: &Device,
        raw: sys::cudaGraph_t,
        buffers: impl Operands,
    ) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { Self::copy_of_raw_with(device, ForeignOptions::default(), raw, buffers) }
    }

    /// Adopts a [copy](Self::copy_of_raw) of a raw graph, with options as for
    /// [`from_raw_with`](Self::from_raw_with).
    ///
    /// # Safety
    /// As for [`copy_of_raw`](Self::copy_of_raw), and what the options say is true.
    pub unsafe fn copy_of_raw_with(
        device: &Device,
        options: ForeignOptions,
        raw: sys::cudaGraph_t,
        buffers: impl Operands,
    ) -> Result<Self> {
        // SAFETY: the caller's promise; the copy is ours until it has been adopted.
        unsafe {
            let copy = buffers.with_args(|args| {
                let _awake =
                    KeptAwake::all(args.iter().filter_map(Arg::as_use).map(|one| one.resource))?;
                clone(*device, raw)
            })?;
            let graph = Self::from_raw_with(device, options, copy.raw(), buffers)?;
            copy.into_raw();
            Ok(graph)
        }
    }

    /// Returns the raw handle, which the library still owns. Do not change or destroy it. CUDA's
    /// graphs are not thread-safe, so do not use the handle while another thread uses or drops this
    /// graph, an exec of it, or a graph that has it as a child.
    pub fn as_raw(&self) -> sys::cudaGraph_t {
        self.built.raw.as_raw()
    }

    /// Gives up ownership of the raw graph, which the caller must destroy. If the graph is shared,
    /// has been instantiated or used as a child, or has children, the caller may get a copy.
    ///
    /// What the nodes point at lives until CUDA has finished with the graph and with every clone,
    /// exec and launch of it. The library no longer orders those launches with its own work, and no
    /// longer prevents them while a host guard holds one of their buffers.
    ///
    /// A graph with conditional or allocation nodes cannot be copied, so it stays linked to its
    /// children in the driver. Do not destroy it while another thread uses one of those.
    #[doc(alias = "cudaUserObjectCreate", alias = "cudaGraphRetainUserObject")]
    pub fn into_raw(self) -> Result<sys::cudaGraph_t> {
        let Self { built, plan } = self;
        plan.device.usable()?;
        let awake = plan.keep_awake()?;
        built.dropped_exec.wait_and_destroy(plan.device)?;
        let shared =
            Arc::try_unwrap(built).map_or_else(|built| built.raw.clone(), |built| built.raw);
        let has_children = (plan.nodes.iter()).any(|node| node.work.action.graph().is_some());
        let only = if (has_children || shared.was_copied()) && !shared.summary.is_unique() {
            Err(shared)
        } else {
            Arc::try_unwrap(shared)
        };
        let raw = match only {
            Ok(only) => only.into_owned(),
            Err(shared) if shared.summary.is_unique() && plan.is_complete() => emit(&plan, &[])?.0,
            // SAFETY: the graph is live and locked.
            Err(shared) => shared.with(|raw| unsafe { clone(plan.device, raw) })?,
        };
        drop(awake);
        attach(&raw, plan)?;
        Ok(raw.into_raw())
    }
}

pub(super) fn check_not_null(raw: sys::cudaGraph_t) -> Result<()> {
    if raw.is_null() {
        bail!(InvalidArgument, "the graph is null");
    }
    Ok(())
}

/// Copies the graph twice, so that the result has no link to `raw`: other code owns one of the two, and
/// does not take our lock over such links.
///
/// # Safety
/// `raw` is live, and no other thread uses it.
unsafe fn clone(device: Device, raw: sys::cudaGraph_t) -> Result<Owned<CUgraph_st>> {
    check_not_null(raw)?;
    // SAFETY: the caller's promise, or a graph that is ours alone; the output takes a new graph.
    let copy_of =
        |raw| unsafe { Owned::create(|copy| copying(|| cuda!(cudaGraphClone(copy, raw)))) };
    device
        .run_relaxed(|| copy_of(copy_of(raw)?.raw()))
        .map_err(|error| match error.kind() {
            ErrorKind::Unsupported => {
                error.advise("CUDA cannot copy a graph with conditional or allocation nodes")
            }
            _ => error,
        })
}

/// Makes CUDA keep `plan`. This doubles the cost of a launch, so the library's own execs do without.
fn attach(graph: &Owned<CUgraph_st>, plan: Arc<Plan>) -> Result<()> {
    unsafe extern "C" fn release(data: *mut c_void) {
        // SAFETY: CUDA calls this once, with the box that it was given below.
        let _ =
            run_callback(|| drop(unsafe { Box::from_raw(data.cast::<UserValue<Arc<Plan>>>()) }));
    }
    let device = plan.device;
    // SAFETY: the box belongs to the user object once that exists, and the object to the graph.
    device.run_relaxed(|| unsafe {
        let data = Box::into_raw(Box::new(UserValue::new(device, plan)));
        let no_sync = sys::cudaUserObjectFlags::cudaUserObjectNoDestructorSync.0 as _;
        let object = out(|object| {
            cuda!(cudaUserObjectCreate(
                object,
                data.cast(),
                Some(release),
                1,
                no_sync
            ))
        })
        .inspect_err(|_| drop(Box::from_raw(data)))?;
        let take_ours = sys::cudaUserObjectRetainFlags::cudaGraphUserObjectMove.0 as _;
        cuda!(cudaGraphRetainUserObject(graph.raw(), object, 1, take_ours)).inspect_err(|_| {
            let _ = retry_once(|| cuda!(cudaUserObjectRelease(object, 1)));
        })
    })
}

impl Device {
    /// The bytes that the driver holds for allocation nodes, in every graph of this process.
    /// To give them back, drop those graphs and their execs, and then call `synchronize` and `trim`.
    #[doc(alias = "cudaDeviceGetGraphMemAttribute")]
    pub fn allocation_node_bytes(&self) -> Result<usize> {
        let attribute = cudaGraphMemAttributeType::cudaGraphMemAttrReservedMemCurrent;
        // SAFETY: the attribute is a `u64`.
        let read = |bytes: &mut u64| unsafe {
            cuda!(cudaDeviceGetGraphMemAttribute(
                self.raw(),
                attribute,
                std::ptr::from_mut(bytes).cast()
            ))
        };
        self.run_relaxed(|| out(read)).map(|bytes| bytes as usize)
    }
}
