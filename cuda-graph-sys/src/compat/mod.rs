//! One spelling, that of CUDA 13, for what differs between releases.
//!
//! Some functions have different signatures in CUDA 12 and 13, such as `cudaGraphAddNode` and
//! `cudaStreamGetCaptureInfo`. The crate's root follows the toolkit in use. With this module, your code needs no
//! `cfg` for the version. It also has accessors for the two fields that 13.2 and 13.3 move into unions.
//!
//! A function is here from the release that first offers its CUDA 13 signature:
//!
//! | From | Functions |
//! |---|---|
//! | 12.0 | `cudaGetDeviceProperties`, the two external semaphore calls |
//! | 12.2 | `cudaMemAdvise`, `cudaMemPrefetchAsync` |
//! | 12.3 | the eight graph and capture calls that take edge data |
//! | 12.8 | `cudaEventElapsedTime`, `cudaMemcpyBatchAsync`, `cudaMemcpy3DBatchAsync` |

#[cfg(all(cuda_12_8, not(cuda_13_0)))]
mod batch;
mod fields;
pub(crate) mod renamed;

#[cfg(cuda_13_0)]
pub use crate::{cudaMemcpy3DBatchAsync, cudaMemcpyBatchAsync};
#[cfg(all(cuda_12_8, not(cuda_13_0)))]
pub use batch::*;
pub use fields::*;
pub use renamed::functions::*;
