//! Streams, slices and launches shared with cudarc.
//!
//! cudarc's work is foreign work. `stream.rs` joins its stream to ours for the length of one closure,
//! `lend.rs` shows our buffers to that closure as slices, and `adopt.rs` takes over a slice for good.
//!
//! # Invariants
//!
//! - A lent slice never frees its memory, and an adopted one is freed only by us.
//! - cudarc's context is the device's primary one, which is the one that the library uses.

mod adopt;
mod lend;
mod queue;
mod stream;

use ::cudarc::driver::{CudaContext, DriverError};

use crate::device::Device;
use crate::error::{Error, Result, bail};

pub use lend::{CudaSlices, CudarcOperands};
pub use stream::CudarcStream;

fn device_of(context: &CudaContext) -> Result<Device> {
    if !context.is_primary() {
        bail!(
            Unsupported,
            "the cudarc context is not its device's primary one; make it with CudaContext::new"
        );
    }
    Device::new(context.ordinal())
}

/// The driver and the runtime give the same number to the same error.
fn from_driver(error: DriverError) -> Error {
    Error::from_cuda("a cudarc call", error.0 as u32)
}
