//! Test equipment: runs each test on a GPU if there is one, and otherwise on a hostile model of the
//! CUDA runtime. It is never a back end for programs, and no timing comes from it.
//!
//! # Writing a test
//!
//! Tests of one binary share the process's CUDA state, so put each body in [`exclusive`], or in
//! [`leak_checked`]. An example or a doctest can call just [`init`].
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
//! | To | Use |
//! |---|---|
//! | launch something | [`kernels`], or your own PTX and [`register`] |
//! | fault, exit or fork | [`Child::new`] |
//! | have two devices, little memory, no pools or no driver | [`Child::simulated`] and [`Config`] |
//! | see which calls are made | [`count_calls`], [`log_calls`] |
//! | make a call fail | [`Fault`] |
//! | look for leaks | [`leak_checked`], [`live`] |
//! | keep the host far ahead of the GPU | [`hold_back`] |
//! | try other schedules | [`reseed`] |
//! | expect a [`Violation`] | [`take_violations`] |
//!
//! Put `faults_` in the name of a test that faults on purpose, so that compute-sanitizer skips it.
//!
//! | Variable | Effect |
//! |---|---|
//! | `CUDA_GRAPH_REQUIRE_GPU=1` | a missing GPU is a failure |
//! | `CUDA_GRAPH_SIMULATE=1` | the simulator is used even where there is a GPU |
//! | `CUDA_GRAPH_SEED=n` | the seed of schedules and junk; 0 by default |
//!
//! # Kernels
//!
//! The simulator reads signatures from PTX, and runs a Rust *twin* of the same name.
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
//! # How the simulator behaves
//!
//! - Work runs as late as it can, and independent work in a random order. A wait runs only what it
//!   covers. A query says "not ready" one to three times before it lets the work run.
//! - Work runs unasked in three cases: before a `cudaStreamAddCallback`, which then fires as much
//!   later as the kernels before it [slept](Launch::sleep); before a host function, once no call has
//!   been made for 200 ms or more; and when a quarter of a million operations are waiting.
//! - Host functions, callbacks and destructors share one thread, as they may on a GPU. One that
//!   blocks holds up its stream and the other host functions, and nothing else.
//! - Races are found by order, not by luck. Order comes from streams, events and edges, and from the
//!   host: once any thread has waited for some work, or a host function behind it has started, all
//!   that is issued later follows it. Unblocking a host function orders nothing.
//! - Fresh memory holds junk. Device addresses are never reused, and crash the host if dereferenced.
//! - A copy from pageable memory takes its bytes at once. A copy to pageable memory, from host to host,
//!   or with managed memory, blocks. So do `cudaFree`, `cudaFreeHost`, `cudaHostUnregister` and
//!   `cudaLibraryUnload`. `cuMemUnmap` does not.
//! - On a full device, a call that needs memory takes what pools have freed by work that has run.
//!   Instantiating and loading a module need a little.
//! - Beyond the calls known to ruin a capture, it takes these to: creating, destroying or configuring
//!   a pool, trimming graph memory, `cudaLibraryUnload`, `cudaGraphExecUpdate`, `cudaStreamQuery`,
//!   `cudaEventElapsedTime` and `cudaMemcpy`.
//! - What a real driver gets wrong only now and then is [always a violation](ViolationKind::DriverFault).
//!
//! `tests/conformance` holds the simulator to what a GPU does. Where they differ, the GPU is right.
//!
//! # What it does not model
//!
//! - The host's own accesses to pinned or pageable memory, host functions' included. A missing wait
//!   shows there as a wrong value, not as a violation.
//! - PTX instructions, cubins, fatbins, `__global__` symbols, and CUDA calls that C code makes.
//! - Overlap: a programmatic edge orders fully, and priorities do not affect the schedule.
//! - Arrays, 3-D copies, contexts other than the primary ones, and removing nodes or edges.
//! - Where managed memory lies: it is always on the host, and advice and prefetches do nothing.
//! - Other processes. A process can import its own pools' memory instead, at the same addresses.
//! - An update that pairs nodes other than in their order of creation.
//!
//! Race checking takes near-linear time, except that an access costs as much as the number of pieces
//! in which its bytes were last touched. A while node is [stuck](ViolationKind::Stuck) after half a
//! million turns.

mod api;
mod config;
mod harness;
pub mod kernels;
mod model;
mod twin;
mod violation;

pub use api::{devices_with_a_context, in_simulated_call};
pub use config::Config;
pub use harness::backend::{hold_back, init, is_simulated, reseed, seed};
pub use harness::calls::{Fault, count_calls, log_calls};
pub use harness::child::Child;
pub use harness::exclusive::{exclusive, take_violations};
pub use harness::live::{Live, leak_checked, live};
pub use twin::{Launch, Written, register};
pub use violation::{Violation, ViolationKind};
