//! A kernel, and what is learned about it once so that launches need not ask CUDA.

use std::ffi::{CStr, c_char, c_void};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use cuda_graph_sys::{self as sys, cudaError_t};

use super::parameter::Parameter;
use super::{
    Attributes, Dim3, DriverFunction, KernelResources, KindSet, LaunchConfig, Module, RawAttribute,
};
use crate::device::{Device, Resource};
use crate::error::{Result, bail};
use crate::runtime::{RawHandle, check_mode, cuda, out};
use crate::track::Access;

/// A `__global__` function, with the sizes of its parameters. Get one from
/// [`Module::kernel`](crate::Module::kernel), and run it with
/// [`Queue::launch`](crate::Queue::launch). A clone refers to the same kernel.
#[derive(Clone)]
#[doc(alias = "cudaKernel_t")]
pub struct Kernel(pub(crate) Arc<KernelInfo>);

pub(crate) struct KernelInfo {
    pub(crate) raw: RawHandle<c_void>,
    /// Whether `raw` is the driver's `CUfunction`, which the runtime does not take.
    pub(crate) is_driver_function: bool,
    /// The driver's `CUfunction`, which the runtime would look up for each launch and patch. A kernel from a symbol has none.
    pub(crate) function: Option<RawHandle<sys::CUfunc_st>>,
    /// The attributes of other code's launch that a `LaunchConfig` cannot hold. An exec can change none of them.
    pub(crate) raw_attributes: Vec<RawAttribute>,
    pub(crate) device: Device,
    pub(crate) name: Box<str>,
    pub(crate) parameters: Box<[usize]>,
    /// The cluster size that the kernel was compiled with.
    pub(super) required_cluster: Option<Dim3>,
    pub(super) resources: KernelResources,
    /// The largest block that the quick check accepts. It is 0 if every launch needs the full one.
    pub(super) quick_threads: u32,
    /// The kind of each parameter, where the PTX tells.
    pub(super) kinds: Box<[Parameter]>,
    /// What the parameters refuse, in the form that a tuple of arguments is checked against.
    pub(crate) refused_kinds: KindSet,
    /// The module's variables that the kernel may use. They follow the arguments of each launch.
    pub(crate) variables: Box<[(Arc<Resource>, Access)]>,
    /// Whether the kernel is known not to wait for earlier kernels, so that it must not start early.
    pub(super) never_waits: bool,
    /// The dynamic shared memory that the kernel may use without opting in again.
    pub(super) shared_allowed: AtomicU32,
    /// Keeps the kernel loaded. One that other code loaded has no module.
    pub(super) _module: Option<Module>,
}

impl Kernel {
    /// Wraps a kernel that is linked into the program, or a `cudaKernel_t` that other code loaded.
    ///
    /// The library cannot read such a kernel's code. So declare the variables that it uses with
    /// [`indirect`](crate::indirect).
    ///
    /// # Safety
    /// `symbol` is the address of a `__global__` function registered with the same copy of the CUDA
    /// runtime that this library uses, or a `cudaKernel_t`. It stays loaded while anything uses it.
    pub unsafe fn from_symbol(device: &Device, symbol: *const c_void) -> Result<Self> {
        if symbol.is_null() {
            bail!(InvalidArgument, "the kernel's address is null");
        }
        // SAFETY: the caller's promise; CUDA returns a C string that it owns.
        device.run_relaxed(|| unsafe {
            let name: *const c_char =
                out(|name| cuda!(cudaFuncGetName(name, symbol))).map_err(|error| {
                    error.advise(
                        "the kernel must be linked against the same copy of the CUDA runtime",
                    )
                })?;
            let name = CStr::from_ptr(name).to_string_lossy();
            KernelInfo::describe(*device, symbol.cast_mut(), &name).map(|info| Self(info.into()))
        })
    }

    /// Wraps a function that other code loaded with the driver's API, such as one of cudarc's.
    ///
    /// As with [`from_symbol`](Self::from_symbol), declare the variables that it uses. The code that loaded it
    /// also stays in charge of its attributes, such as how much shared memory it may have. The library
    /// raises that limit only if CUDA refuses a node for it.
    ///
    /// # Safety
    /// `function` is a `CUfunction` of the primary context of `device`. It stays loaded while anything uses it.
    #[doc(alias = "CUfunction")]
    pub unsafe fn from_function(device: &Device, function: *const c_void) -> Result<Self> {
        if function.is_null() {
            bail!(InvalidArgument, "the function's handle is null");
        }
        // SAFETY: the caller's promise.
        let function = device.run_relaxed(|| unsafe { DriverFunction::of(function as _) })?;
        Ok(function.kernel(*device, Vec::new()))
    }

    /// The name that the kernel was found by. For a kernel from [`from_symbol`](Self::from_symbol),
    /// the name may be mangled.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The device that the kernel runs on.
    pub fn device(&self) -> Device {
        self.0.device
    }

    /// The size in bytes of each parameter.
    #[doc(alias = "cudaFuncGetParamInfo")]
    pub fn parameter_sizes(&self) -> &[usize] {
        &self.0.parameters
    }

    /// Returns the raw handle, as `cudaLaunchKernel` takes it, or the `CUfunction` if the kernel was
    /// made from one. Ownership does not pass to the caller.
    pub fn as_raw(&self) -> *const c_void {
        self.0.raw.0
    }
}

/// Where each parameter of a kernel lies, given the call that asks for the offset and the size of one.
pub(super) fn parameter_layout(
    ask: impl Fn(usize, &mut usize, &mut usize) -> Result<()>,
) -> Result<Vec<Range<usize>>> {
    let mut layout = Vec::new();
    loop {
        let (mut offset, mut bytes) = (0, 0);
        match ask(layout.len(), &mut offset, &mut bytes) {
            Ok(()) => layout.push(offset..offset + bytes),
            // CUDA has no other way to count them.
            Err(error) if error.is(cudaError_t::cudaErrorInvalidValue) => return Ok(layout),
            Err(error) => return Err(error),
        }
    }
}

impl DriverFunction {
    /// The function as a kernel. Its own limits are not asked for, and are left to CUDA to check.
    pub(crate) fn kernel(&self, device: Device, raw_attributes: Vec<RawAttribute>) -> Kernel {
        let raw = self.handle as *mut c_void;
        Kernel(Arc::new(KernelInfo {
            is_driver_function: true,
            function: Some(RawHandle(raw.cast())),
            raw_attributes,
            ..KernelInfo::new(device, raw, &self.name, &self.parameters)
        }))
    }
}

impl KernelInfo {
    /// A kernel of which only the parameters are known. It has the device's limits, and takes no quick launch, since
    /// its own are not known.
    fn new(device: Device, raw: *mut c_void, name: &str, parameters: &[Range<usize>]) -> Self {
        Self {
            raw: RawHandle(raw),
            is_driver_function: false,
            function: None,
            raw_attributes: Vec::new(),
            device,
            name: name.into(),
            parameters: parameters.iter().map(Range::len).collect(),
            required_cluster: None,
            resources: KernelResources {
                threads_per_block: device.limits().threads_per_block,
                ..KernelResources::default()
            },
            quick_threads: 0,
            kinds: Box::default(),
            refused_kinds: KindSet::default(),
            variables: Box::default(),
            never_waits: false,
            shared_allowed: AtomicU32::new(u32::MAX),
            _module: None,
        }
    }

    /// What the runtime says of a kernel.
    ///
    /// # Safety
    /// `raw` is a kernel that stays loaded.
    pub(super) unsafe fn describe(device: Device, raw: *mut c_void, name: &str) -> Result<Self> {
        // This also loads the code, which a first launch would otherwise stop to do.
        // SAFETY: the caller's promise; the output is a valid place.
        let attributes: sys::cudaFuncAttributes =
            out(|attributes| unsafe { cuda!(cudaFuncGetAttributes(attributes, raw)) })?;
        // SAFETY: as above.
        let parameters = parameter_layout(|index, offset, bytes| unsafe {
            cuda!(cudaFuncGetParamInfo(raw, index, offset, bytes))
        })?;
        let cluster = [
            attributes.requiredClusterWidth,
            attributes.requiredClusterHeight,
            attributes.requiredClusterDepth,
        ];
        let required_cluster =
            Some(Dim3(cluster.map(|size| size as u32))).filter(|cluster| cluster.volume() > 0);
        let resources = KernelResources {
            registers: attributes.numRegs as u32,
            shared_bytes: attributes.sharedSizeBytes as u32,
            local_bytes: attributes.localSizeBytes as u32,
            threads_per_block: attributes.maxThreadsPerBlock as u32,
        };
        let needs_full_check = required_cluster.is_some() || check_mode();
        Ok(Self {
            required_cluster,
            resources,
            quick_threads: if needs_full_check {
                0
            } else {
                resources.threads_per_block
            },
            shared_allowed: AtomicU32::new(attributes.maxDynamicSharedSizeBytes as u32),
            ..Self::new(device, raw, name, &parameters)
        })
    }

    #[inline]
    pub(crate) fn same(&self, other: &Self) -> bool {
        (self.raw, self.device) == (other.raw, other.device)
            && self.raw_attributes == other.raw_attributes
    }

    /// The attributes that a launch of the kernel runs with.
    pub(crate) fn attributes(&self, config: &LaunchConfig) -> Attributes {
        Attributes {
            cluster: config.attributes.cluster.or(self.required_cluster),
            ..config.attributes
        }
    }
}

/// Kernels are equal if they are the same code on the same device, and carry the same attributes.
impl PartialEq for Kernel {
    fn eq(&self, other: &Self) -> bool {
        self.0.same(&other.0)
    }
}

impl Eq for Kernel {}

debug_as!(Kernel, |this| name: this.0.name, device: this.0.device);
