//! Chooses between a GPU and the simulator, once for the process.

use std::ffi::CStr;
use std::io::Write;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use cuda_graph_sys::{compat, cudaDeviceProp, cudaError_t, cudaGetDeviceCount};

use super::child;
use crate::model::Lock;

static SIMULATED: OnceLock<bool> = OnceLock::new();
static SEED: AtomicU64 = AtomicU64::new(0);

/// Chooses between a GPU and the simulator for the whole process, and prints the choice. Later
/// calls do nothing.
///
/// Call it before the process's first CUDA call. [`exclusive`](crate::exclusive) and the other
/// functions that run a test's body call it for you.
///
/// # Panics
///
/// If `CUDA_GRAPH_REQUIRE_GPU=1` and there is no GPU, or `CUDA_GRAPH_SEED` is not a number.
pub fn init() {
    is_simulated();
}

/// Whether CUDA calls go to the simulator.
pub fn is_simulated() -> bool {
    *SIMULATED.get_or_init(choose)
}

fn choose() -> bool {
    let is_set = |name| std::env::var_os(name).is_some_and(|value| value == "1");
    let seed = seed_from_environment();
    SEED.store(seed, Ordering::Relaxed);
    let config = child::requested_config();
    if config.is_none() {
        let gpu = if is_set("CUDA_GRAPH_SIMULATE") {
            Err("CUDA_GRAPH_SIMULATE=1".into())
        } else {
            find_gpu()
        };
        match gpu {
            Ok(name) => {
                announce(&format!("running on a GPU: {name}"));
                return false;
            }
            Err(why) if is_set("CUDA_GRAPH_REQUIRE_GPU") => {
                panic!("CUDA_GRAPH_REQUIRE_GPU=1, but {why}")
            }
            Err(why) => announce(&format!(
                "running on the SIMULATOR, not a GPU, with seed {seed} ({why})"
            )),
        }
    }
    Lock::create(config.unwrap_or_default(), seed);
    crate::api::install();
    true
}

fn find_gpu() -> Result<String, String> {
    let (mut count, mut properties) = (0, cudaDeviceProp::default());
    // SAFETY: both pointers are valid for writes.
    let status = unsafe {
        match cudaGetDeviceCount(&mut count) {
            cudaError_t::cudaSuccess => compat::cudaGetDeviceProperties(&mut properties, 0),
            failure => failure,
        }
    };
    match status {
        // SAFETY: the runtime writes a C string.
        cudaError_t::cudaSuccess => Ok(unsafe { CStr::from_ptr(properties.name.as_ptr()) }
            .to_string_lossy()
            .into()),
        _ if cuda_graph_sys::load_error().is_some() => Err("no CUDA runtime was found".into()),
        _ => Err(format!("no GPU was found: CUDA error {}", status.0)),
    }
}

/// Prints past libtest's capture. A child process stays silent, as its parent has spoken.
pub(super) fn announce(message: &str) {
    if !child::is_child() {
        // A closed stderr is no reason to fail a test.
        drop(std::io::stderr().write_all(format!("cuda-graph: {message}\n").as_bytes()));
    }
}

pub(super) fn seed_from_environment() -> u64 {
    std::env::var("CUDA_GRAPH_SEED").map_or(0, |seed| {
        seed.parse().expect("CUDA_GRAPH_SEED is not a number")
    })
}

/// Returns the seed that the simulator's random choices last started from. Each
/// [`exclusive`](crate::exclusive) starts from `CUDA_GRAPH_SEED`.
pub fn seed() -> u64 {
    init();
    SEED.load(Ordering::Relaxed)
}

/// Restarts the simulator's random choices from `seed`: the order in which independent work runs,
/// and the junk that fills new memory. It has no effect on a GPU.
pub fn reseed(seed: u64) {
    if is_simulated() {
        Lock::take().reseed(seed);
    }
    SEED.store(seed, Ordering::Relaxed);
}

/// From now on, lets a kernel in a graph use memory that was freed and allocated again at the same address, as a GPU does.
///
/// That is usually a use after free. It is right for code that compares addresses before each launch, and patches only
/// those that differ. It has no effect on a GPU.
pub fn allow_reused_addresses() {
    if is_simulated() {
        Lock::take().memory.allows_reused_addresses = true;
    }
}

/// Runs `body` as if the host were far ahead of the GPU: a query such as `cudaStreamQuery` reports
/// work as finished only if some call has waited for that work. It has no effect on a GPU.
pub fn hold_back<R>(body: impl FnOnce() -> R) -> R {
    struct Holding(bool);
    impl Drop for Holding {
        fn drop(&mut self) {
            Lock::take().holding_back = self.0;
        }
    }
    let hold = || Holding(std::mem::replace(&mut Lock::take().holding_back, true));
    let _holding = is_simulated().then(hold);
    body()
}
