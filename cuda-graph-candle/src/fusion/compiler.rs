//! Compiles generated kernels in the background, each once for the whole process.

use std::collections::VecDeque;
use std::hash::BuildHasher;
use std::sync::{Arc, Condvar, Mutex, Once, OnceLock, PoisonError};
use std::thread;

use cuda_graph::{Device, Kernel, Module};
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::lock;

/// What every generated kernel's source needs before it.
pub(crate) const PRELUDE: &str = concat!(
    include_str!("../../kernels/prelude.cuh"),
    "\n",
    include_str!("../../kernels/products.cuh")
);

/// Kernels are never unloaded, since that waits for the whole device. Past so many, no more are generated. One shape of a
/// model has about twenty.
const MOST_KERNELS: usize = 1 << 15;

const MOST_THREADS: usize = 4;

/// A generated kernel, which every graph that needs the same code shares.
pub(crate) struct Generated {
    pub(super) name: String,
    pub(super) source: String,
    device: Device,
    /// Set when compiling has ended: to the kernel, or to `None` if it did not compile.
    kernel: OnceLock<Option<Kernel>>,
    /// Whether the kernel may take the place of the kernels that it was made from, once that has been tried.
    pub(super) verdict: OnceLock<bool>,
}

impl Generated {
    /// Gives `None` unless the kernel has been compiled.
    pub(super) fn kernel(&self) -> Option<&Kernel> {
        self.kernel.get()?.as_ref()
    }

    pub(super) fn is_compiling(&self) -> bool {
        self.kernel.get().is_none()
    }

    pub(super) fn wait(&self) {
        self.kernel.wait();
    }
}

struct State {
    /// Every generated kernel, by its device's ordinal and its source.
    known: FxHashMap<(usize, String), Arc<Generated>>,
    /// Each job is compiled as one module.
    jobs: VecDeque<Vec<Arc<Generated>>>,
    threads: usize,
}

static STATE: Mutex<State> = Mutex::new(State {
    known: FxHashMap::with_hasher(FxBuildHasher),
    jobs: VecDeque::new(),
    threads: 0,
});

/// Notified whenever a compiling thread ends.
static THREAD_ENDED: Condvar = Condvar::new();

/// The kernels of one graph. Dropping it starts to compile those that are new.
pub(super) struct Batch {
    device: Device,
    new: Vec<Arc<Generated>>,
}

impl Batch {
    pub(super) fn new(device: Device) -> Self {
        Self {
            device,
            new: Vec::new(),
        }
    }

    /// `text` is a kernel's parameters and body. Gives `None` once there are too many.
    pub(super) fn add(&mut self, stem: &str, threads: u32, text: &str) -> Option<Arc<Generated>> {
        #[cfg(test)]
        let text = &super::tests::verdicts::sabotage(text);
        let name = format!(
            "{stem}_{:08x}",
            FxBuildHasher.hash_one((threads, text)) as u32
        );
        let source =
            format!("extern \"C\" __global__ void __launch_bounds__({threads}) {name}{text}");
        let key = (self.device.ordinal(), source.clone());
        let known = &mut lock(&STATE).known;
        if !known.contains_key(&key) && known.len() < MOST_KERNELS {
            let generated = Arc::new(Generated {
                name,
                source,
                device: self.device,
                kernel: OnceLock::new(),
                verdict: OnceLock::new(),
            });
            self.new.push(generated.clone());
            known.insert(key.clone(), generated);
        }
        known.get(&key).cloned()
    }
}

impl Drop for Batch {
    fn drop(&mut self) {
        if self.new.is_empty() {
            return;
        }
        let mut state = lock(&STATE);
        state.jobs.push_back(std::mem::take(&mut self.new));
        let cores = thread::available_parallelism().map_or(1, usize::from);
        if state.threads < (cores / 2).clamp(1, MOST_THREADS) {
            if thread::Builder::new()
                .name("cuda-graph-fuse".into())
                .spawn(work)
                .is_ok()
            {
                state.threads += 1;
            } else if state.threads == 0 {
                state.give_up_waiting_jobs();
            }
        }
    }
}

impl State {
    /// Forgets those of a job's kernels that are not compiled, so that a later graph that needs them tries anew.
    fn give_up(&mut self, job: Vec<Arc<Generated>>) {
        for generated in job {
            if generated.kernel.set(None).is_ok() {
                self.known
                    .remove(&(generated.device.ordinal(), generated.source.clone()));
            }
        }
    }

    fn give_up_waiting_jobs(&mut self) {
        while let Some(job) = self.jobs.pop_front() {
            self.give_up(job);
        }
    }
}

fn work() {
    static AT_EXIT: Once = Once::new();
    loop {
        let mut state = lock(&STATE);
        let Some(job) = state.jobs.pop_front() else {
            state.threads -= 1;
            THREAD_ENDED.notify_all();
            return;
        };
        drop(state);
        if let Err(error) = compile(&job) {
            log::warn!(
                "some of candle's kernels stay as they are, because no others could be compiled: {error}"
            );
        }
        // Handlers run in the opposite order, so this one runs before those that NVRTC has just added.
        // SAFETY: the function takes nothing, and does not unwind.
        AT_EXIT.call_once(|| _ = unsafe { libc::atexit(stop_at_exit) });
        lock(&STATE).give_up(job);
    }
}

/// Loading is no launch, so it does not slow the driver as a second thread that launches would.
fn compile(job: &[Arc<Generated>]) -> cuda_graph::Result<()> {
    let sources = Vec::from_iter(job.iter().map(|generated| &*generated.source)).join("\n");
    let module = Module::compile(&job[0].device, &format!("{PRELUDE}\n{sources}"))?;
    for generated in job {
        let _ = generated.kernel.set(Some(module.kernel(&generated.name)?));
    }
    Ok(())
}

extern "C" fn stop_at_exit() {
    lock(&STATE).give_up_waiting_jobs();
    wait_for_threads();
}

fn wait_for_threads() {
    let waited = THREAD_ENDED.wait_while(lock(&STATE), |state| state.threads > 0);
    drop(waited.unwrap_or_else(PoisonError::into_inner));
}

/// Drops the jobs that no graph needs any more, and waits for those of them that are running.
///
/// A process that ends while NVRTC runs can crash. So each wrapper calls this as it is dropped.
pub(crate) fn cancel_unneeded() {
    // The table holds one share of each kernel, and its job another.
    let is_unneeded = |generated: &Arc<Generated>| Arc::strong_count(generated) <= 2;
    let mut state = lock(&STATE);
    for job in std::mem::take(&mut state.jobs) {
        if job.iter().all(is_unneeded) {
            state.give_up(job);
        } else {
            state.jobs.push_back(job);
        }
    }
    let mut compiling = state
        .known
        .values()
        .filter(|generated| generated.is_compiling());
    let is_all_unneeded = compiling.all(is_unneeded);
    drop(state);
    if is_all_unneeded {
        wait_for_threads();
    }
}
