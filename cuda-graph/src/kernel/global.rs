//! A module's variables, as buffers and as resources that its kernels use.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_void};
use std::sync::Arc;

use bytemuck::Pod;
use cuda_graph_sys::cudaError_t;

use super::Module;
use crate::device::{MemoryKind, Resource};
use crate::error::{ErrorKind, Result, bail};
use crate::memory::{DeviceBuffer, byte_len};
use crate::runtime::{cuda, lock};
use crate::track::Access;

/// The variables of one module that the program has asked for, or that its kernels use.
#[derive(Default)]
pub(super) struct Variables {
    by_symbol: BTreeMap<Box<str>, Variable>,
    /// Whether a kernel has been told that it uses no others.
    closed: bool,
}

/// A variable stays one resource for as long as its module lives, so that all work on it is ordered.
struct Variable {
    resource: Arc<Resource>,
    /// The buffer that stands for the variable, if there is one, holds a second share of this.
    claim: Arc<()>,
}

impl Variables {
    /// What a kernel of an unreadable module is taken to use. Its graphs could not learn of a later variable, so
    /// there can be none.
    pub(super) fn close(&mut self) -> Box<[(Box<str>, Access)]> {
        self.closed = true;
        let symbols = self.by_symbol.keys();
        symbols.map(|name| (name.clone(), Access::Write)).collect()
    }

    fn get_or_add(&mut self, symbol: &str, new: impl FnOnce() -> Arc<Resource>) -> &Variable {
        self.by_symbol.entry(symbol.into()).or_insert_with(|| {
            let (resource, claim) = (new(), Arc::default());
            resource.set_name(symbol);
            Variable { resource, claim }
        })
    }
}

impl Module {
    /// Returns the module's `__device__` or `__constant__` variable of this name, as a buffer of
    /// `len` elements.
    ///
    /// The buffer keeps the module loaded. Work on it is ordered with the module's kernels that use the variable,
    /// though they are not passed it. PTX tells which those are. In a cubin or a fatbin, every kernel is taken to
    /// write each `__device__` variable, and to read each `__constant__` one.
    ///
    /// With PTX, a kernel is taken to read the variables that its code only loads from, and to
    /// write the others that it names. In a fatbin whose code is all compressed, it is taken to
    /// write every variable that this method has returned, so ask for the variables before the
    /// kernels. Kernels that share a variable stay in order, unless they only read it.
    ///
    /// ```
    /// # use cuda_graph::prelude::*;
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
    ///     unsafe { q.launch(&line, LaunchConfig::new(1, 32), (&mut x, 2u32)) }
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
    /// [`Unsupported`](ErrorKind::Unsupported) if the module is a fatbin whose code is all compressed, and the
    /// variable is first asked for after one of the module's kernels.
    #[doc(alias = "cudaLibraryGetGlobal", alias = "cudaMemcpyToSymbolAsync")]
    pub fn global<T: Pod>(&self, name: &str, len: usize) -> Result<DeviceBuffer<T>> {
        let (symbol, wanted) = (self.symbol(name)?, byte_len::<T>(len)?);
        let (address, bytes) = self.locate(&symbol).map_err(|error| match error {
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
        let (mut variables, symbol) = (lock(&self.0.variables), symbol.to_string_lossy());
        if variables.closed && !variables.by_symbol.contains_key(&*symbol) {
            bail!(
                Unsupported,
                "the fatbin is compressed, so the kernels that were already taken from it cannot be ordered with \
                 the variable {name:?}; ask for its variables before its kernels, or build it with nvcc --no-compress"
            );
        }
        let Variable { resource, claim } =
            variables.get_or_add(&symbol, || self.memory_at(address, bytes));
        // With two handles, `&mut` to one would not exclude `&` to the other.
        if Arc::strong_count(claim) > 1 {
            bail!(
                Busy,
                "the variable {name:?} has a buffer already; use that one, or drop it first"
            );
        }
        Ok(DeviceBuffer::of_shared(resource.clone(), Some(claim.clone())).named(name))
    }

    /// The resources that stand for the variables of these mangled names.
    pub(super) fn resources_of(
        &self,
        uses: &[(Box<str>, Access)],
    ) -> Result<Vec<(Arc<Resource>, Access)>> {
        let mut resources = Vec::new();
        for (symbol, access) in uses {
            let location = match self.locate(&self.symbol(symbol)?) {
                Ok(location) => Some(location),
                // The host cannot reach every variable, but the kernels that share one must still be ordered.
                Err(error) if error.is(cudaError_t::cudaErrorSymbolNotFound) => None,
                Err(error) => return Err(error),
            };
            let new = || match location {
                Some((address, bytes)) => self.memory_at(address, bytes),
                None => Resource::token(self.device()),
            };
            let mut variables = lock(&self.0.variables);
            resources.push((variables.get_or_add(symbol, new).resource.clone(), *access));
        }
        Ok(resources)
    }

    /// The address and the size of a variable.
    fn locate(&self, symbol: &CStr) -> Result<(usize, usize)> {
        self.compiling(|| {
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
        })
    }

    fn memory_at(&self, address: usize, bytes: usize) -> Arc<Resource> {
        let code = self.0.code.clone();
        Resource::of_owner(self.device(), MemoryKind::Device, address, bytes, code)
    }
}
