//! What is remembered of the program's kernels, until a module is unloaded.

use std::ffi::CStr;
use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering};

use candle_core::cuda::cudarc::driver::sys::{self as driver, CUfunction_attribute as Attribute};
use cuda_graph::{Device, Kernel};
use rustc_hash::FxHashMap;

use super::{Handle, runtime};

/// How many modules have been unloaded.
static UNLOADS: AtomicU64 = AtomicU64::new(0);

/// Makes all that is known of functions stale, since a handle may mean another one after an unload.
pub(super) fn forget_functions() {
    UNLOADS.fetch_add(1, Ordering::Relaxed);
}

/// The ways in which a launch names its kernel.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Function {
    /// A `CUfunction`.
    Driver(Handle),
    /// A `cudaKernel_t`.
    Kernel(Handle),
    /// The address of a `__global__` function.
    Symbol(Handle),
}

/// Tells the owner of some handles when they may have gone stale.
#[derive(Default)]
pub(super) struct Unloads(u64);

impl Unloads {
    /// Whether a module has been unloaded since this was last asked.
    pub(super) fn are_new(&mut self) -> bool {
        let now = UNLOADS.load(Ordering::Relaxed);
        std::mem::replace(&mut self.0, now) != now
    }
}

/// Each module's functions, by name.
#[derive(Default)]
pub(super) struct FunctionNames {
    modules: FxHashMap<Handle, FxHashMap<Box<CStr>, Handle>>,
    unloads: Unloads,
}

impl FunctionNames {
    pub(super) fn find(
        &mut self,
        module: Handle,
        name: &CStr,
        look_up: impl FnOnce() -> Option<Handle>,
    ) -> Option<Handle> {
        if self.unloads.are_new() {
            self.modules.clear();
        }
        let functions = self.modules.entry(module).or_default();
        let known = functions.get(name).copied();
        known.or_else(|| look_up().inspect(|&found| _ = functions.insert(name.into(), found)))
    }
}

pub(super) struct KnownFunction {
    pub(super) kernel: Kernel,
    pub(super) most_threads: u32,
    most_shared_bytes: u32,
}

impl KnownFunction {
    /// # Safety
    /// `function` is loaded.
    pub(super) unsafe fn of(device: &Device, function: Function) -> Option<Self> {
        let handle = match function {
            Function::Driver(handle) => handle,
            Function::Symbol(symbol) => runtime::function_of(symbol)?,
            Function::Kernel(kernel) => {
                let mut handle = ptr::null_mut();
                // SAFETY: the caller's promise, and the output is a valid place.
                let status = unsafe { driver::cuKernelGetFunction(&mut handle, kernel as _) };
                status.result().ok().map(|()| handle as Handle)?
            }
        };
        // SAFETY: the caller's promise. `forget_functions` drops the kernel before its module is unloaded.
        let kernel = unsafe { Kernel::from_function(device, handle as _) }.ok()?;
        Some(Self {
            most_threads: attribute(&kernel, Attribute::CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK),
            most_shared_bytes: 0,
            kernel,
        })
    }

    /// The program can raise a function's limit at any time.
    pub(super) fn allows_shared(&mut self, bytes: u32) -> bool {
        if bytes > self.most_shared_bytes {
            let limit = Attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            self.most_shared_bytes = attribute(&self.kernel, limit);
        }
        bytes <= self.most_shared_bytes
    }
}

/// Gives 0 if CUDA does not say.
fn attribute(function: &Kernel, attribute: Attribute) -> u32 {
    let mut value = 0;
    // SAFETY: the kernel was made from a function that is loaded, and the output is a valid place.
    let _ = unsafe { driver::cuFuncGetAttribute(&mut value, attribute, function.as_raw() as _) };
    value as u32
}
