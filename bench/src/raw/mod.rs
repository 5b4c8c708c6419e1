//! The sides that call `cuda-graph-sys` directly, as a C program would.
//!
//! Each function is one runtime call and a test of its status. Nothing is tracked or ordered, so
//! whatever starts work on the device is unsafe.

/// Makes a runtime call, and turns a failure into an error that names it.
macro_rules! call {
    ($function:path, $($argument:expr),*) => {
        $crate::raw::status(stringify!($function), $function($($argument),*))
    };
}

/// Makes a runtime call whose first parameter receives a handle, which `$destroy` releases.
macro_rules! create {
    ($destroy:path, $function:path $(, $argument:expr)*) => {{
        let mut raw = std::ptr::null_mut();
        call!($function, &mut raw $(, $argument)*)
            .map(|()| $crate::raw::Owned { raw, destroy: |raw| $destroy(raw) })
    }};
}

mod graph;
mod kernels;
mod memory;
mod pages;
mod stream;

use anyhow::{Result, anyhow};
use cuda_graph_sys::{cudaError_t, cudaGetErrorName, cudaGetLastError};

pub use graph::{Exec, Graph};
pub use kernels::{Call, Kernels, Library};
pub use memory::{Buffer, keep_pool_memory, pool_reserved, trim_pool};
pub use pages::Pages;
pub use stream::{Event, Stream};

use crate::measure::Lane;
use crate::model::Start;

pub const RAW: &str = "raw";

#[inline]
fn status(function: &str, status: cudaError_t) -> Result<()> {
    if status == cudaError_t::cudaSuccess {
        return Ok(());
    }
    // SAFETY: neither call has a precondition, and the name is a static C string. The error is
    // cleared so that later rows do not meet it.
    let name = unsafe {
        let _ = cudaGetLastError();
        std::ffi::CStr::from_ptr(cudaGetErrorName(status))
    };
    Err(anyhow!("{function} failed with {}", name.to_string_lossy()))
}

struct Owned<T> {
    raw: *mut T,
    destroy: fn(*mut T) -> cudaError_t,
}

// SAFETY: the runtime's handles belong to no thread.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: only streams and execs are shared, and the runtime locks around calls on those.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // It fails only after a fault, which the row has reported.
        let _ = (self.destroy)(self.raw);
    }
}

/// Streams, and buffers that are all copied through the first of them.
pub struct Raw {
    pub streams: Vec<Stream>,
    pub x: Vec<Buffer<f32>>,
}

impl Raw {
    pub fn new(streams: usize, start: &Start) -> Result<Self> {
        Ok(Self {
            streams: (0..streams).map(|_| Stream::new()).collect::<Result<_>>()?,
            x: (start.0.iter().map(|data| Buffer::device(data.len()))).collect::<Result<_>>()?,
        })
    }
}

impl Lane for Raw {
    fn reset(&mut self, start: &Start) -> Result<()> {
        (self.x.iter().zip(&start.0)).try_for_each(|(x, data)| x.write(&self.streams[0], data))
    }

    fn synchronize(&self) -> Result<()> {
        self.streams.iter().try_for_each(Stream::synchronize)
    }

    fn read(&self) -> Result<Vec<Vec<f32>>> {
        self.x.iter().map(|x| x.read(&self.streams[0])).collect()
    }
}
