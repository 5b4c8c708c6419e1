//! One run of a workload, during which a CUDA call may fail.

use std::cell::RefCell;

use cuda_graph::prelude::*;
use cuda_graph::{Error, ErrorKind, Result, sys};

/// Keeps the errors that a workload met.
#[derive(Default)]
pub struct Trial {
    pub errors: RefCell<Vec<Error>>,
}

impl Trial {
    /// Runs `call`. If it fails and the device is not lost, checks that it left nothing half done and
    /// runs it again on the same objects. Whatever is issued twice shows in the workload's result.
    pub fn step<T>(&self, mut call: impl FnMut() -> Result<T>) -> Result<T> {
        match call() {
            Err(error) if error.kind() != ErrorKind::DeviceLost => {
                assert_no_error_waits();
                let captures = cuda_graph_sim::live().map_or(0, |live| live.captures);
                assert_eq!(captures, 0, "a stream is still capturing after {error:?}");
                self.errors.borrow_mut().push(error);
                call()
            }
            result => result,
        }
    }

    pub fn stream(&self, device: &Device) -> Result<Stream> {
        self.step(|| Stream::new(device))
    }

    /// Asserts what `buffer` holds.
    #[track_caller]
    pub fn expect(
        &self,
        stream: &Stream,
        buffer: &DeviceBuffer<u32>,
        values: &[u32],
    ) -> Result<()> {
        assert_eq!(self.step(|| stream.download(buffer))?, values);
        Ok(())
    }
}

/// Asserts that other CUDA code on this thread would not be blamed for the library's error.
#[track_caller]
pub fn assert_no_error_waits() {
    // SAFETY: takes no arguments.
    let waiting = unsafe { sys::cudaGetLastError() };
    assert_eq!(waiting.0, 0, "an error was left in cudaGetLastError");
}
