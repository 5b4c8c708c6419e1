//! CUDA graphs that never use freed memory, and that work out from `&` and `&mut` what may run at
//! the same time.
//!
//! Every kernel launch or copy costs the host some time. For a step made of many short operations,
//! that can take longer than the work on the GPU. A *graph* describes the whole step once, and
//! CUDA then starts all of it with one call, as often as you like. The graph's *nodes* are the
//! operations, and its *edges* say which must wait for which. Nodes that no path of edges connects
//! may run at the same time.
//!
//! Write a step once against a [`Queue`]. Passing `&buffer` or `&mut buffer` tells the library what
//! each operation reads and writes, and the same code then runs in four ways:
//!
//! ```
//! use cuda_graph::prelude::*;
//!
//! fn step(q: &mut Queue<'_>, out: &mut DeviceBuffer<u32>, position: u32) -> cuda_graph::Result<()> {
//!     let mut hidden = q.scratch(out.len())?;
//!     q.fill(&mut hidden, position)?;
//!     q.copy(&hidden, out)?;
//!     Ok(())
//! }
//!
//! # cuda_graph_sim::init();
//! let device = Device::new(0)?;
//! let mut stream = Stream::new(&device)?;
//! let mut out = stream.alloc(4)?;
//!
//! // Eagerly: each operation is issued at once, with no graph.
//! step(&mut stream.queue(), &mut out, 0)?;
//! // Captured: a graph whose nodes keep the order in which they were issued.
//! stream.capture(|q| step(q, &mut out, 1))?.instantiate()?.launch(&stream)?;
//! // Recorded: a graph with the edges that the data needs.
//! Graph::record(&device, |q| step(q, &mut out, 2))?.instantiate()?.launch(&stream)?;
//! // Managed: the graph is kept, changed where this step differs from the last, and launched.
//! let graphs = GraphManager::<String>::new(&device)?;
//! for position in 3..10 {
//!     graphs.run("step", &stream, |q| step(q, &mut out, position))?;
//! }
//! assert_eq!(stream.download(&out)?, [9; 4]);
//! # Ok::<(), cuda_graph::Error>(())
//! ```
//!
//! A graph takes values, such as `position` above, as they were when it was made. It takes the
//! contents of buffers as they are when it runs.
//!
//! # Terms
//!
//! - An **exec** ([`GraphExec`]) is the executable form of a [`Graph`]. To *instantiate* a graph is
//!   to make an exec of it. That is the slow step, so do it once and launch the exec many times.
//!   A launch that repeats the last one unchanged is a *replay*.
//! - To **record** ([`Graph::record`]) is to have the library collect the operations and infer the
//!   edges from the buffers that they read and write, so that independent work runs in parallel.
//! - To **capture** ([`CaptureStream::capture`]) is to have CUDA turn the work issued on a stream into
//!   nodes, which keep the stream's order. Capture when other code issues work on the same stream,
//!   or allocates inside the graph; otherwise record. Neither runs any of the work.
//! - An **eager** queue ([`Stream::queue`]) makes no graph, and issues each operation at once.
//! - **Scratch** ([`Queue::scratch`]) is a temporary buffer inside a graph. Temporaries share memory
//!   when that costs no parallelism.
//! - An **arena** ([`Arena`]) is the memory that holds a graph's scratch. Several graphs can share
//!   one, and then run one after another.
//! - To **patch** an exec is to change it in place, for example to give a kernel another argument.
//!   That costs less than instantiating again, but cannot change the graph's structure. A
//!   [`GraphManager`] finds and makes the patches for you.
//! - **Foreign** work ([`Queue::foreign`]) is GPU work that other code issues, such as cuBLAS, NCCL
//!   or your own C. The library cannot see what it uses, so you declare its buffers.
//!
//! # Promises
//!
//! 1. **Memory that a graph uses is never freed under it.** Whatever a node points at lives until
//!    the last graph, exec and running launch that uses it is gone.
//! 2. **Results are as if the operations ran in the order that you wrote them.** This holds on any
//!    mix of streams, graphs and threads. Work that shares no data, or only reads it, may overlap.
//! 3. **An error, a panic or a drop never leaves a stream stuck or breaks other work.** This holds
//!    on any thread and at any moment, even during a capture.
//! 4. **`unsafe` is needed only for code that the library cannot see.** That means kernels, foreign
//!    calls and raw handles.
//! 5. **A replay costs what it costs in C.** It is one `cudaGraphLaunch`, with no work for each
//!    buffer, and an event only if pinned memory or another stream needs one.
//!
//! # Errors
//!
//! Every failure is an [`Error`], whose [`ErrorKind`] a caller can match on. The `Errors` section
//! of a method lists the kinds that are particular to it. Most calls can also fail with
//! [`DeviceLost`](ErrorKind::DeviceLost), [`OutOfMemory`](ErrorKind::OutOfMemory),
//! [`WrongDevice`](ErrorKind::WrongDevice), [`WrongContext`](ErrorKind::WrongContext) or
//! [`Cuda`](ErrorKind::Cuda).
//!
//! # Where things are
//!
//! | To | See |
//! |---|---|
//! | find a GPU | [`is_available`], [`devices`], [`Device`] |
//! | hold data | [`DeviceBuffer`], [`PinnedBuffer`], [`GrowingBuffer`], [`ManagedBuffer`], [`View`] |
//! | manage memory | [`MemoryPool`], [`Arena`], [`ImportedPool`] |
//! | run kernels | [`Module`], [`Kernel`], [`LaunchConfig`], [`KernelArg`], [`StructArg`] |
//! | compile them from source (feature `nvrtc`) | `Module::compile`, `CompileOptions` |
//! | issue work | [`Stream`], [`Queue`], [`Event`], [`Completion`] |
//! | make graphs | [`Graph`], [`CaptureSession`], [`GraphBuilder`], [`Condition`] |
//! | run and change them | [`GraphExec`], [`GraphManager`] |
//! | call other libraries | [`Queue::foreign`], [`Graph::import`], [`Graph::audit`], [`BorrowedStream`], [`Graph::from_raw`], [`sys`] |
//! | work with cudarc (feature `cudarc`) | `Queue::cudarc`, `Graph::import_cudarc`, `DeviceBuffer::from_cudarc`, `Stream::borrow_cudarc` |

#![expect(
    clippy::module_inception,
    reason = "a file is named after its type, as in device/device.rs"
)]

#[macro_use]
mod debug;

#[doc(hidden)]
pub mod binding;
mod device;
mod error;
mod exec;
mod graph;
mod interop;
mod kernel;
pub mod limits;
mod manager;
mod memory;
mod node_id;
mod op;
mod plan;
mod queue;
mod raw;
mod record;
mod runtime;
mod track;

pub use bytemuck;
/// CUDA's runtime API under its C names. Its contents follow the toolkit that it is built against.
pub use cuda_graph_sys as sys;

pub use crate::device::{
    BorrowedStream, Completion, Device, DeviceLimits, Event, MemoryInfo, Priority, Stream,
    StreamId, StreamPool, Versions, availability, devices, is_available, versions,
};
pub use crate::error::{Error, ErrorKind, Refusal, Result};
pub use crate::exec::{
    ExecOptions, ExecStats, GraphExec, NodeTime, Outcome, Profile, Timings, Trend,
};
pub use crate::graph::{
    CaptureSession, CaptureStream, Condition, ConditionHandle, Graph, GraphBuilder, GraphMemory,
    GraphOptions, NodeInfo, NodeKind, Topology,
};
pub use crate::interop::{Audit, ImportOptions, ImportReport, Launch};
#[cfg(feature = "cudarc")]
pub use crate::interop::{CudaSlices, CudarcOperands, CudarcStream};
#[cfg(feature = "nvrtc")]
pub use crate::kernel::CompileOptions;
pub use crate::kernel::{
    Dim3, Kernel, KernelResources, LaunchConfig, Module, Occupancy, OccupancyLimit,
};
pub use crate::manager::{Buckets, GraphManager, KeyedCapture, ManagerOptions, ManagerStats};
#[cfg(unix)]
pub use crate::memory::ImportedPool;
pub use crate::memory::{
    Advice, Arena, Contents, DeviceBuffer, GrowingBuffer, Location, ManagedBuffer, MemoryPool,
    PinnedBuffer, PoolOptions, PoolStats, ReadGuard, Rejected, Source, Target, View, ViewMut,
    WriteGuard,
};
pub use crate::node_id::NodeId;
pub use crate::op::{
    ArgList, Indirect, KernelArg, KernelArgs, Operand, Operands, Optional, PackedArgs, Pointers,
    Slices, StructArg, indirect, optional,
};
pub use crate::queue::{Queue, Strides};
pub use crate::raw::{Finding, FindingKind};
pub use crate::record::{CaptureMode, ForeignOptions};

/// The types that most programs use.
pub mod prelude {
    pub use crate::{
        CaptureSession, CaptureStream, Device, DeviceBuffer, Event, Graph, GraphExec, GraphManager,
        Kernel, LaunchConfig, MemoryPool, Module, NodeId, PinnedBuffer, Queue, Source as _, Stream,
        Target as _,
    };
}
