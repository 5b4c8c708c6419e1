//! Tests CUDA graphs, and the code around them, on a machine with no GPU.
//!
//! Each test runs on a GPU if there is one, and otherwise on a simulator of the CUDA runtime. The
//! simulator looks for mistakes: it runs work as late as it may and in a random order, and fails
//! the test on a race, an access out of bounds or a use of freed memory. Each such finding is a
//! [`Violation`]. The simulator is only for tests. It cannot stand in for a GPU in a program, and
//! its timings mean nothing.
//!
//! # Writing a test
//!
//! Add this crate as a dev-dependency beside `cuda-graph`, and put the body of each test in
//! [`exclusive`]. The tests of one binary share the process's CUDA state, so that function runs
//! them one at a time. It panics if the simulator found a violation.
//!
//! ```ignore
//! use cuda_graph::{Result, prelude::*};
//!
//! #[test]
//! fn the_graph_fills_its_output() -> Result<()> {
//!     cuda_graph_sim::exclusive(|| {
//!         let device = Device::new(0)?;
//!         let stream = Stream::new(&device)?;
//!         let mut out = stream.alloc::<u32>(4)?;
//!         let graph = Graph::record(&device, |q| q.fill(&mut out, 7))?;
//!         graph.instantiate()?.launch(&stream)?;
//!         assert_eq!(stream.download(&out)?, [7; 4]);
//!         Ok(())
//!     })
//! }
//! ```
//!
//! An example or a doctest has its process to itself, and needs only to call [`init`] first.
//!
//! Direct calls to `cuda-graph-sys` are simulated too. [`leak_checked`] does what [`exclusive`]
//! does, and also fails the test if it leaves a CUDA object behind:
//!
//! ```
//! use cuda_graph_sys::{cudaError_t, cudaFree, cudaMalloc};
//!
//! cuda_graph_sim::leak_checked(|| {
//!     let mut memory = std::ptr::null_mut();
//!     // SAFETY: `memory` is valid for writes, and is freed once.
//!     unsafe {
//!         assert_eq!(cudaMalloc(&mut memory, 64), cudaError_t::cudaSuccess);
//!         assert_eq!(cudaFree(memory), cudaError_t::cudaSuccess);
//!     }
//! });
//! ```
//!
//! # Testing your own kernels
//!
//! The simulator cannot run device code. It reads each kernel's name and parameters from PTX, and
//! in place of the kernel runs its *twin*: a Rust function that you [`register`] under the same
//! name, before the launch. A twin does the work of the whole grid, through a [`Launch`], which
//! checks every access. On a GPU the real kernel runs, and the twin is never called.
//!
//! This is a twin for `scale(float* y, const float* x, float factor, unsigned n)`:
//!
//! ```
//! cuda_graph_sim::register("scale", |k| {
//!     let (factor, n): (f32, u32) = (k.arg(2), k.arg(3));
//!     let x = k.read::<f32>(k.arg(1), n);
//!     let mut y = k.write::<f32>(k.arg(0), n);
//!     y.iter_mut().zip(x).for_each(|(y, x)| *y = factor * x);
//! });
//! ```
//!
//! So the simulator tests how your kernels are ordered and what memory they are given. Only a GPU
//! tests the kernels' own code.
//!
//! # Other kinds of test
//!
//! | To | Use |
//! |---|---|
//! | let a kernel fault, or the process exit or fork | [`Child::new`] |
//! | simulate two devices, little memory, no pools or no driver | [`Child::simulated`] and [`Config`] |
//! | see which CUDA calls are made | [`count_calls`], [`log_calls`] |
//! | make a CUDA call fail | [`Fault`] |
//! | look for leaks | [`leak_checked`], [`live`] |
//! | keep the host far ahead of the GPU | [`hold_back`] |
//! | run independent work in another order | [`reseed`] |
//! | expect a [`Violation`] | [`take_violations`] |
//!
//! These environment variables control a run:
//!
//! | Variable | Effect |
//! |---|---|
//! | `CUDA_GRAPH_REQUIRE_GPU=1` | a missing GPU is a failure |
//! | `CUDA_GRAPH_SIMULATE=1` | the simulator is used even where there is a GPU |
//! | `CUDA_GRAPH_SEED=n` | seeds the order of work and the junk in new memory; 0 by default |
//!
//! # How the simulator behaves
//!
//! - Work runs as late as it can, and independent work runs in a random order. A call that waits
//!   runs only the work that it waits for. A query answers "not ready" one to three times before it
//!   lets the work run.
//! - Work runs without a wait in three cases. Work before a `cudaStreamAddCallback` runs, and the
//!   callback is then delayed by as long as those kernels [slept](Launch::sleep). Work before a
//!   host function runs once no call has been made for 200 ms or more. And work runs when a quarter
//!   of a million operations are waiting.
//! - Host functions, callbacks and destructors share one thread, as they may on a GPU. One that
//!   blocks holds up its stream and the other host functions, and nothing else.
//! - A race is reported whenever nothing orders two conflicting accesses, whichever ran first.
//!   Streams, events and edges order work, and so does the host: once any thread has waited for
//!   some work, or a host function behind that work has started, everything issued later follows
//!   it. Unblocking a host function orders nothing.
//! - New memory holds junk. Dereferencing a device address on the host crashes the process.
//! - An allocation gets the address of a recent free of the same size and kind, as on a GPU. Work that
//!   was made for the old allocation still counts as a use after free. Work that is made from a stale
//!   pointer only after the address was given out again does not.
//! - A copy node on reserved addresses that have no memory is accepted, as the driver accepts it.
//!   Running that node is a violation even once they are mapped, since the driver then crashes.
//! - A copy from pageable memory takes its bytes at once. A copy to pageable memory, from host to host,
//!   or with managed memory, blocks. So do `cudaFree`, `cudaFreeHost`, `cudaHostUnregister` and
//!   `cudaLibraryUnload`. `cuMemUnmap` does not.
//! - On a full device, a call that needs memory can take what pools have freed, if the free has
//!   already run. Instantiating a graph and loading a module each need a little memory.
//! - The allocation nodes of all live graphs may span twice as many addresses as a device has bytes.
//! - The calls that are known to break a capture break it here. The simulator assumes that these
//!   do too: creating, destroying or configuring a pool, trimming graph memory, `cudaLibraryUnload`,
//!   `cudaGraphExecUpdate`, `cudaStreamQuery`, `cudaEventElapsedTime` and `cudaMemcpy`.
//! - An operation that a real driver gets wrong only now and then is
//!   [always a violation](ViolationKind::DriverFault).
//!
//! The tests in this crate's `tests/conformance` check the simulator against a GPU. Where the two
//! differ, the GPU is right.
//!
//! # What it does not model
//!
//! - The host's own accesses to pinned or pageable memory, including those of host functions. A
//!   missing wait before such an access shows as a wrong value, not as a violation.
//! - PTX instructions, cubins, fatbins, `__global__` symbols, and CUDA calls that C code makes.
//! - Kernels that overlap in time. A programmatic edge acts as an ordinary one, and priorities do
//!   not affect the order of work.
//! - Arrays, 3-D copies, contexts other than the primary ones, and removing nodes or edges.
//! - Where managed memory lies: it is always on the host, and advice and prefetches do nothing.
//! - Other processes. A process can import its own pools' memory instead, at the same addresses.
//! - An update of an exec that matches old and new nodes other than in their order of creation.
//!
//! Race checking takes near-linear time, except that an access costs as much as the number of pieces
//! in which its bytes were last touched. A loop in a graph is reported as
//! [stuck](ViolationKind::Stuck) after half a million turns.

mod api;
mod config;
mod harness;
// It serves this repository's tests and examples, and may change.
#[doc(hidden)]
pub mod kernels;
mod model;
mod violation;
mod watch;

#[doc(hidden)]
pub use api::{devices_with_a_context, in_simulated_call};
pub use config::Config;
pub use harness::backend::{allow_reused_addresses, hold_back, init, is_simulated, reseed, seed};
pub use harness::calls::{count_calls, log_calls};
pub use harness::child::Child;
pub use harness::exclusive::{exclusive, take_violations};
pub use harness::live::{Live, leak_checked, live};
pub use model::twin::{Launch, Written, register};
pub use violation::{Violation, ViolationKind};
pub use watch::Fault;
