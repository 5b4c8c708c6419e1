//! A module's variables, as buffers.

use std::ffi::c_void;
use std::sync::Arc;

use bytemuck::Pod;
use cuda_graph_sys::cudaError_t;

use super::Module;
use crate::device::{MemoryKind, Resource};
use crate::error::{ErrorKind, Result, bail};
use crate::memory::{DeviceBuffer, byte_len};
use crate::runtime::{cuda, lock};

/// A variable that has been asked for. It stays one resource, so that all work on it is ordered.
pub(super) struct Variable {
    resource: Arc<Resource>,
    /// The buffer that stands for the variable, if there is one, holds a second share of this.
    claim: Arc<()>,
}

impl Module {
    /// Returns the module's `__device__` or `__constant__` variable of this name, as a buffer of
    /// `len` elements.
    ///
    /// The buffer keeps the module loaded. A kernel is not passed the variable, so name it among the launch's
    /// arguments as [`indirect`](crate::indirect)`(&buffer)`, or with `&mut` if the kernel writes it. That orders
    /// the kernel with every other use.
    ///
    /// ```
    /// # use cuda_graph::{prelude::*, indirect};
    /// # cuda_graph_sim::init();
    /// # let device = Device::new(0)?;
    /// # let stream = Stream::new(&device)?;
    /// # let module = unsafe { Module::load(&device, cuda_graph_sim::kernels::GLOBALS) }?;
    /// // __constant__ u32 coefficients[2];
    /// // line(u32* x, u32 n) sets x[i] = coefficients[0] * x[i] + coefficients[1].
    /// let (line, mut coefficients) = (module.kernel("line")?, module.global::<u32>("coefficients", 2)?);
    /// let mut x = stream.upload(&[1u32, 2])?;
    /// let graph = Graph::record(&device, |q| {
    ///     q.upload(&[10, 5], &mut coefficients)?;
    ///     // SAFETY: the kernel writes two elements of `x`, and reads the coefficients.
    ///     unsafe { q.launch(&line, LaunchConfig::new(1, 32), (&mut x, 2u32, indirect(&coefficients))) }
    /// })?;
    /// graph.instantiate()?.launch(&stream)?;
    /// assert_eq!(stream.download(&x)?, [15, 25]);
    /// # Ok::<(), cuda_graph::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`NotFound`](ErrorKind::NotFound) if there is no such variable, and
    /// [`InvalidArgument`](ErrorKind::InvalidArgument) if it has another size or is less aligned than `T`.
    /// [`Busy`](ErrorKind::Busy) while an earlier buffer for it has not been dropped.
    #[doc(alias = "cudaLibraryGetGlobal", alias = "cudaMemcpyToSymbolAsync")]
    pub fn global<T: Pod>(&self, name: &str, len: usize) -> Result<DeviceBuffer<T>> {
        let (symbol, wanted) = (self.symbol(name)?, byte_len::<T>(len)?);
        let find = || {
            let (mut address, mut bytes): (*mut c_void, _) = (std::ptr::null_mut(), 0);
            // SAFETY: the library is ours, and the outputs are valid places.
            unsafe {
                cuda!(cudaLibraryGetGlobal(
                    &mut address,
                    &mut bytes,
                    self.as_raw(),
                    symbol.as_ptr()
                ))
            }?;
            Ok((address.addr(), bytes))
        };
        let (address, bytes) = self.compiling(find).map_err(|error| match error {
            error if error.is(cudaError_t::cudaErrorSymbolNotFound) => error
                .with_kind(ErrorKind::NotFound)
                .context(format_args!("the module has no variable {name:?}"))
                .advise(
                    "one that is static, or in a namespace or a template, needs its mangled name, \
                     or its C++ name passed to CompileOptions::instantiate",
                ),
            error => error,
        })?;
        let element = std::any::type_name::<T>();
        if bytes != wanted {
            bail!(
                InvalidArgument,
                "the variable {name:?} is {bytes} bytes, but {len} of {element} are {wanted}"
            );
        }
        if !address.is_multiple_of(align_of::<T>()) {
            bail!(
                InvalidArgument,
                "the variable {name:?} is not aligned for {element}"
            );
        }
        let mut globals = lock(&self.0.globals);
        let Variable { resource, claim } = globals.entry(address).or_insert_with(|| Variable {
            claim: Arc::default(),
            resource: Resource::of_owner(
                self.device(),
                MemoryKind::Device,
                address,
                bytes,
                self.0.code.clone(),
            ),
        });
        // With two handles, `&mut` to one would not exclude `&` to the other.
        if Arc::strong_count(claim) > 1 {
            bail!(
                Busy,
                "the variable {name:?} has a buffer already; use that one, or drop it first"
            );
        }
        Ok(DeviceBuffer::of_variable(resource.clone(), claim.clone()).named(name))
    }
}
