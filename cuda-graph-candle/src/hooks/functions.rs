//! What is remembered of the program's kernels, until a module is unloaded.

use std::ffi::{CStr, c_char};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{ptr, slice};

use candle_core::cuda::cudarc::driver::sys::{self as driver, CUfunction_attribute as Attribute};
use candle_core::cuda::kernels;
use cuda_graph::{Device, DeviceLimits, Kernel, LaunchConfig};
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use super::{Handle, runtime};
use crate::lock;
use crate::program::KnownKernel;

/// How many modules have been unloaded.
static UNLOADS: AtomicU64 = AtomicU64::new(0);

/// Each loaded module of candle's, with those of its functions that wrapped calls have looked up.
static CANDLES: Mutex<FxHashMap<Handle, FxHashSet<Handle>>> =
    Mutex::new(FxHashMap::with_hasher(FxBuildHasher));

/// Notes a module that has been loaded from `image`, if that is one of candle's.
///
/// # Safety
/// `image` is as `cuModuleLoadData` takes it.
pub(super) unsafe fn note_module(module: Handle, image: *const c_char) {
    use kernels::{AFFINE, BINARY, CAST, CONV, FILL, INDEXING, REDUCE, SORT, TERNARY, UNARY};
    let is_image = |ptx: &str| {
        // SAFETY: the comparison stops at the first difference. Machine code differs at once, and text ends in a NUL.
        unsafe {
            libc::strncmp(image, ptx.as_ptr().cast(), ptx.len()) == 0 && *image.add(ptx.len()) == 0
        }
    };
    let all = [
        AFFINE, BINARY, CAST, CONV, FILL, INDEXING, REDUCE, SORT, TERNARY, UNARY,
    ];
    if all.iter().any(|module| is_image(module.ptx())) {
        lock(&CANDLES).insert(module, FxHashSet::default());
    }
}

/// Makes all that is known of functions stale, since a handle may mean another one once `module` is unloaded.
pub(super) fn forget_functions(module: Handle) {
    lock(&CANDLES).remove(&module);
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
    pub(super) fn now() -> Self {
        Self(UNLOADS.load(Ordering::Relaxed))
    }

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
        functions.get(name).copied().or_else(|| {
            let found = look_up()?;
            functions.insert(name.into(), found);
            if let Some(candles) = lock(&CANDLES).get_mut(&module) {
                candles.insert(found);
            }
            Some(found)
        })
    }
}

/// The functions that a wrapper's calls have launched.
pub(super) struct Functions {
    /// A function that CUDA does not describe has `None`.
    known: FxHashMap<Function, Option<KnownFunction>>,
    unloads: Unloads,
    device: Device,
    limits: DeviceLimits,
}

impl Functions {
    pub(super) fn new(device: &Device) -> Self {
        Self {
            known: FxHashMap::default(),
            unloads: Unloads::default(),
            device: *device,
            limits: device.limits(),
        }
    }

    /// Drops what it knows if a module has been unloaded, and says whether one has.
    pub(super) fn forget_if_stale(&mut self) -> bool {
        let is_stale = self.unloads.are_new();
        if is_stale {
            self.known.clear();
        }
        is_stale
    }

    /// Describes the function of a launch. Gives `None` if CUDA does not, or would refuse the launch.
    ///
    /// # Safety
    /// `function` is loaded.
    #[inline]
    pub(super) unsafe fn check_launch(
        &mut self,
        function: Function,
        config: LaunchConfig,
        shared_bytes: u32,
    ) -> Option<&KnownFunction> {
        // SAFETY: the caller's promise.
        let describe = || unsafe { KnownFunction::of(&self.device, function) };
        let known = self
            .known
            .entry(function)
            .or_insert_with(describe)
            .as_mut()?;
        let fits = |sizes: [u32; 3], most: [u32; 3]| {
            (0..3).all(|axis| (1..=most[axis]).contains(&sizes[axis]))
        };
        let block = config.block_dim().get();
        let is_valid = fits(config.grid_dim().get(), self.limits.grid_dim)
            && fits(block, self.limits.block_dim)
            && block.iter().product::<u32>() <= known.most_threads
            && known.allows_shared(shared_bytes);
        is_valid.then_some(known)
    }
}

pub(super) struct KnownFunction {
    pub(super) kernel: Kernel,
    /// What is known of it, if it is one of candle's.
    pub(super) listed: Option<KnownKernel>,
    most_threads: u32,
    most_shared_bytes: u32,
}

impl KnownFunction {
    /// # Safety
    /// `function` is loaded.
    unsafe fn of(device: &Device, function: Function) -> Option<Self> {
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
        let is_candles = lock(&CANDLES)
            .values()
            .any(|functions| functions.contains(&handle));
        Some(Self {
            listed: KnownKernel::find(kernel.name(), kernel.parameter_sizes())
                .filter(|_| is_candles),
            most_threads: attribute(&kernel, Attribute::CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK),
            most_shared_bytes: 0,
            kernel,
        })
    }

    /// The bytes of each argument of a launch.
    ///
    /// # Safety
    /// `arguments` has a pointer to a value for each parameter, and those outlive the result.
    pub(super) unsafe fn values(&self, arguments: *const *const u8) -> impl Iterator<Item = &[u8]> {
        let sizes = self.kernel.parameter_sizes().iter().enumerate();
        // SAFETY: the caller's promise.
        sizes.map(move |(at, &size)| unsafe { slice::from_raw_parts(*arguments.add(at), size) })
    }

    /// The program can raise a function's limit at any time.
    fn allows_shared(&mut self, bytes: u32) -> bool {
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
