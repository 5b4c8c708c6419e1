//! CUDA graphs that cannot dangle, replay as cheaply as C, and infer their own edges.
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
//! // Now, call by call.
//! step(&mut stream.queue(), &mut out, 0)?;
//! // Captured, in stream order.
//! stream.capture(|q| step(q, &mut out, 1))?.instantiate()?.launch(&stream)?;
//! // Recorded, with edges inferred from the data.
//! Graph::record(&device, |q| step(q, &mut out, 2))?.instantiate()?.launch(&stream)?;
//! // Managed: patches what changed since last time, then replays.
//! let graphs = GraphManager::<String>::new(&device)?;
//! for position in 3..10 {
//!     graphs.run("step", &stream, |q| step(q, &mut out, position))?;
//! }
//! assert_eq!(stream.download(&out)?, [9; 4]);
//! # Ok::<(), cuda_graph::Error>(())
//! ```
//!
//! # Promises
//!
//! 1. **Nothing dangles.** Whatever a node points at lives until the last graph, exec and running
//!    launch that uses it is gone.
//! 2. **Program order is the meaning.** On any mix of streams, graphs and threads, buffers end up as
//!    if the operations had run one by one in the order issued. Work that shares no data, or only
//!    reads it, overlaps.
//! 3. **A capture always ends, and `Drop` is harmless**, on any thread and at any moment.
//! 4. **`unsafe` is needed only for code that the library cannot see**: kernels, foreign calls and
//!    raw handles.
//! 5. **A replay costs what it costs in C**: one `cudaGraphLaunch`, no work for each buffer, and an
//!    event only if pinned memory or another stream needs one.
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

#[doc(hidden)]
pub mod binding;
#[cfg(feature = "cudarc")]
mod cudarc;
mod device;
mod error;
mod exec;
mod foreign;
mod graph;
mod import;
mod kernel;
pub mod limits;
mod manager;
mod measure;
mod memory;
mod node_id;
mod op;
mod plan;
mod queue;
mod runtime;
mod track;

pub use bytemuck;
/// CUDA's runtime API under its C names. Its contents follow the toolkit that it is built against.
pub use cuda_graph_sys as sys;

#[cfg(feature = "cudarc")]
pub use crate::cudarc::{CudaSlices, CudarcOperands, CudarcStream};
pub use crate::device::{
    BorrowedStream, Completion, Device, DeviceLimits, Event, MemoryInfo, Priority, Stream,
    StreamId, StreamPool, Versions, availability, devices, is_available, versions,
};
pub use crate::error::{Error, ErrorKind, Refusal, Result};
pub use crate::exec::{ExecOptions, GraphExec, Outcome};
pub use crate::foreign::{Audit, Finding, FindingKind};
pub use crate::graph::{
    CaptureMode, CaptureSession, CaptureStream, Condition, ConditionHandle, Graph, GraphBuilder,
    GraphMemory, GraphOptions, NodeInfo, NodeKind, Topology,
};
pub use crate::import::{ImportOptions, ImportReport};
#[cfg(feature = "nvrtc")]
pub use crate::kernel::CompileOptions;
pub use crate::kernel::{
    Dim3, Kernel, KernelResources, LaunchConfig, Module, Occupancy, OccupancyLimit,
};
pub use crate::manager::{Buckets, GraphManager, KeyedCapture, ManagerOptions, ManagerStats};
pub use crate::measure::{ExecStats, NodeTime, Profile, Timings, Trend};
#[cfg(unix)]
pub use crate::memory::ImportedPool;
pub use crate::memory::{
    Advice, Arena, Contents, DeviceBuffer, GrowingBuffer, Location, ManagedBuffer, MemoryPool,
    PinnedBuffer, PoolOptions, PoolStats, ReadGuard, Rejected, Source, Target, View, ViewMut,
    WriteGuard,
};
pub use crate::node_id::NodeId;
pub use crate::op::{
    ArgList, Indirect, KernelArg, KernelArgs, Operand, Operands, Optional, Pointers, Slices,
    StructArg, indirect, optional,
};
pub use crate::queue::{ForeignOptions, Queue, Strides};

/// The types that most programs use.
pub mod prelude {
    pub use crate::{
        CaptureSession, CaptureStream, Device, DeviceBuffer, Event, Graph, GraphExec, GraphManager,
        Kernel, LaunchConfig, MemoryPool, Module, NodeId, PinnedBuffer, Queue, Source as _, Stream,
        Target as _,
    };
}
