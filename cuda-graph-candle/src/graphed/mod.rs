//! The wrapper that skips a function's Rust code.

#[cfg(feature = "cuda")]
mod gpu;
mod not_graphable;
mod options;
mod outputs;
mod stats;

use std::fmt;
use std::hash::Hash;
use std::marker::PhantomData;
use std::sync::Mutex;

use candle_core::{Device, Module, Result, Tensor, bail};

use crate::kv_cache::Reservations;
use crate::lock;
pub use not_graphable::NotGraphable;
pub use options::Options;
pub use outputs::Outputs;
pub use stats::Stats;

/// Enough calls to evict a graph for a new one. Other threads' calls can keep that from happening at all.
#[cfg(feature = "cuda")]
const MOST_PREPARING_CALLS: usize = 32;

/// A Rust value that chooses among a function's graphs; see [`Graphed::keyed`].
pub trait Key: Clone + Eq + Hash + Send + 'static {}

impl<K: Clone + Eq + Hash + Send + 'static> Key for K {}

/// The wrapped function for one call, with its types erased.
#[cfg(feature = "cuda")]
type Function<'a> = &'a mut dyn FnMut(&[&Tensor]) -> Result<Vec<Tensor>>;

type KeyedFunction<K> = Box<dyn FnMut(&K, &[&Tensor]) -> Result<Vec<Tensor>> + Send>;

/// A function of `N` tensors that runs as one CUDA graph, which is a saved sequence of GPU work that
/// is launched with one call. Its Rust code then no longer runs.
///
/// The wrapper keeps a graph for each combination of input shapes and types. It traces the first calls with a
/// combination, and *freezes* their work into a graph once three in a row have done the same. A function whose
/// work differs, or [cannot be replayed](NotGraphable), goes on running as it is. Each call's work runs exactly
/// once, and every result is a contiguous tensor of its own, which later calls never change.
///
/// ```
/// use candle_core::{DType, Device, Tensor};
/// use cuda_graph_candle::Graphed;
///
/// let device = Device::cuda_if_available(0)?;
/// let weights = Tensor::ones((3, 2), DType::F32, &device)?;
/// let function = move |[x]: [&Tensor; 1]| Ok((x.matmul(&weights)?, x.sum(1)?));
/// // SAFETY: the work depends only on the input, and the closure owns the weights.
/// let model = unsafe { Graphed::new(&device, function) }?;
/// let x = Tensor::ones((1, 3), DType::F32, &device)?;
/// model.prepare([[&x]])?;
/// let (product, sum) = model.call([&x])?;
/// assert_eq!((product.to_vec2::<f32>()?, sum.to_vec1::<f32>()?), (vec![vec![3.0; 2]], vec![3.0]));
/// # Ok::<(), candle_core::Error>(())
/// ```
///
/// Any thread may call the wrapper. Calls run one at a time, and their work runs on the GPU in the same order.
pub struct Graphed<const N: usize, O = Tensor, K: Key = ()> {
    state: Mutex<State<K>>,
    outputs: PhantomData<fn() -> O>,
}

struct State<K: Key> {
    /// The runner is `None` where there are no graphs. It comes first, so that the graphs go before the model does.
    #[cfg(feature = "cuda")]
    runner: Option<gpu::Runner<K>>,
    function: KeyedFunction<K>,
    stats: Stats,
}

impl<const N: usize, O: Outputs> Graphed<N, O> {
    /// Wraps `function`, whose work is on `device`. Move the model into it, or an `Arc` of the model.
    ///
    /// # Safety
    ///
    /// A graph repeats the GPU work of one call without running the function, so:
    ///
    /// - Once three calls in a row have done the same work for some shapes and types, every later call with those
    ///   would. What varies is in an input, or in a tensor that is updated in place. The wrapper runs the function
    ///   again now and then to check this, but by then it has returned stale results.
    /// - No other thread frees a tensor that the function uses while a call's work is running.
    /// - If `device` is from `new_cuda_with_stream`, no other thread uses it during a call.
    pub unsafe fn new(
        device: &Device,
        function: impl FnMut([&Tensor; N]) -> Result<O> + Send + 'static,
    ) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { Self::with_options(device, Options::default(), function) }
    }

    /// Wraps `function` as [`new`](Self::new) does, with options.
    ///
    /// # Safety
    ///
    /// As for [`new`](Self::new).
    pub unsafe fn with_options(
        device: &Device,
        options: Options,
        mut function: impl FnMut([&Tensor; N]) -> Result<O> + Send + 'static,
    ) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { Self::keyed(device, options, move |(), inputs| function(inputs)) }
    }

    /// Returns what the wrapped function would return for `inputs`. A graph works on a contiguous copy of each.
    ///
    /// A call that launches a graph waits for it, but for no longer than plain candle takes to issue the same work.
    ///
    /// # Errors
    ///
    /// The function's own error. A [`NotGraphable`] if a frozen function is found to have changed, and with
    /// [`eager_fallback(false)`](Options::eager_fallback) if it cannot be frozen.
    pub fn call(&self, inputs: [&Tensor; N]) -> Result<O> {
        self.call_with(&(), inputs)
    }

    /// Makes the graph for each of these sets of inputs now, and waits for its fused kernels, so that no later call has to.
    ///
    /// It calls the function several times with each, so what the function updates in place is updated as often.
    /// Truncate a [`KvCache`](crate::KvCache) afterwards.
    /// [`stats`](Self::stats) says if some got no graph.
    pub fn prepare<'a>(&self, examples: impl IntoIterator<Item = [&'a Tensor; N]>) -> Result<()> {
        self.prepare_with(examples.into_iter().map(|inputs| ((), inputs)))
    }
}

impl<const N: usize, O: Outputs, K: Key> Graphed<N, O, K> {
    /// Wraps a function that also takes a Rust value, such as which adapter to use. Each value gets its own graphs.
    ///
    /// ```
    /// use candle_core::{Device, Tensor};
    /// use cuda_graph_candle::{Graphed, Options};
    ///
    /// let device = Device::cuda_if_available(0)?;
    /// let first = |&len: &usize, [x]: [&Tensor; 1]| x.narrow(0, 0, len)?.sum_all();
    /// // SAFETY: the work depends only on the key and the input.
    /// let sum = unsafe { Graphed::keyed(&device, Options::new(), first) }?;
    /// let x = Tensor::new(&[1f32, 2.0, 3.0], &device)?;
    /// assert_eq!(sum.call_with(&2, [&x])?.to_scalar::<f32>()?, 3.0);
    /// assert_eq!(sum.call_with(&3, [&x])?.to_scalar::<f32>()?, 6.0);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    ///
    /// # Safety
    ///
    /// As for [`new`](Graphed::new), with the key counted among the shapes.
    #[cfg_attr(not(feature = "cuda"), expect(unused_mut))]
    pub unsafe fn keyed(
        device: &Device,
        options: Options,
        mut function: impl FnMut(&K, [&Tensor; N]) -> Result<O> + Send + 'static,
    ) -> Result<Self> {
        if options.capacity == 0 {
            bail!("a wrapped function needs a capacity of at least one graph");
        }
        let erased = move |key: &K, inputs: &[&Tensor]| {
            function(key, std::array::from_fn(|index| inputs[index])).map(O::into_tensors)
        };
        let mut stats = Stats {
            last_refusal: crate::missing_feature(device).map(NotGraphable::other),
            ..Stats::default()
        };
        let state = State {
            #[cfg(feature = "cuda")]
            runner: gpu::Runner::new(device, options, &mut stats)?,
            function: Box::new(erased),
            stats,
        };
        Ok(Self {
            state: Mutex::new(state),
            outputs: PhantomData,
        })
    }

    /// [Calls](Graphed::call) the function with a key.
    pub fn call_with(&self, key: &K, inputs: [&Tensor; N]) -> Result<O> {
        let reservations = Reservations::among(&inputs);
        let outputs = reservations.watch(|| self.run(key, &inputs, &reservations))?;
        Ok(O::from_tensors(outputs))
    }

    #[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
    fn run(&self, key: &K, inputs: &[&Tensor], reservations: &Reservations) -> Result<Vec<Tensor>> {
        let mut guard = lock(&self.state);
        let state = &mut *guard;
        let function = &mut |inputs: &[&Tensor]| (state.function)(key, inputs);
        #[cfg(feature = "cuda")]
        if let Some(runner) = &mut state.runner {
            let (outputs, afterwards) =
                runner.call(key, function, inputs, reservations, &mut state.stats)?;
            drop(guard);
            self.do_unlocked(afterwards);
            return Ok(outputs);
        }
        state.stats.eager_calls += 1;
        copies(&function(inputs)?)
    }

    /// Does the part of a call that other threads need not wait for.
    #[cfg(feature = "cuda")]
    fn do_unlocked(&self, afterwards: gpu::Afterwards<K>) {
        match afterwards {
            gpu::Afterwards::Nothing => {}
            gpu::Afterwards::Wait(launched) => launched.wait(),
            gpu::Afterwards::Build(build) => {
                let built = build.run();
                self.with_runner(|runner, stats| runner.finish(*build, built, stats));
            }
        }
    }

    #[cfg(feature = "cuda")]
    fn with_runner<T>(
        &self,
        action: impl FnOnce(&mut gpu::Runner<K>, &mut Stats) -> T,
    ) -> Option<T> {
        let State { runner, stats, .. } = &mut *lock(&self.state);
        runner.as_mut().map(|runner| action(runner, stats))
    }

    /// [Prepares](Graphed::prepare) each of these pairs of a key and inputs.
    pub fn prepare_with<'a>(
        &self,
        examples: impl IntoIterator<Item = (K, [&'a Tensor; N])>,
    ) -> Result<()> {
        let examples = Vec::from_iter(examples);
        // All are frozen before any is waited for, so that their kernels compile side by side.
        for (key, inputs) in &examples {
            self.call_with(key, *inputs)?;
            #[cfg(feature = "cuda")]
            self.settle(key, *inputs, false)?;
        }
        #[cfg(feature = "cuda")]
        {
            for (key, inputs) in &examples {
                self.settle(key, *inputs, true)?;
            }
            self.with_runner(|runner, _| runner.release_spare())
                .transpose()?;
        }
        Ok(())
    }

    /// Calls the function until these inputs have their best graph, or only the compiler is left to wait for.
    #[cfg(feature = "cuda")]
    fn settle(&self, key: &K, inputs: [&Tensor; N], waits_for_compiler: bool) -> Result<()> {
        for _ in 0..MOST_PREPARING_CALLS {
            match self.with_runner(|runner, _| runner.readiness(key, &inputs)) {
                Some(gpu::Readiness::NeedsCall) => drop(self.call_with(key, inputs)?),
                Some(gpu::Readiness::Compiling(plan)) if waits_for_compiler => {
                    plan.wait_for_compiler()
                }
                _ => break,
            }
        }
        Ok(())
    }

    /// Lists each graph's launches in their order, with what each generated kernel replaces, and that kernel's source.
    /// The whole is CUDA C++. It is for reading, and its form may change.
    pub fn explain(&self) -> String {
        #[cfg(feature = "cuda")]
        if let Some(text) = self.with_runner(|runner, _| runner.explain()) {
            return text;
        }
        String::new()
    }

    /// Waits for the calls so far, drops every graph, and gives their memory back to the device. Later calls are
    /// traced anew, even with shapes that were refused.
    pub fn clear(&self) -> Result<()> {
        #[cfg(feature = "cuda")]
        self.with_runner(|runner, _| runner.clear()).transpose()?;
        Ok(())
    }

    /// Returns the wrapper's current statistics.
    pub fn stats(&self) -> Stats {
        #[cfg(feature = "cuda")]
        self.with_runner(|runner, stats| runner.count(stats));
        lock(&self.state).stats.clone()
    }
}

/// Contiguous copies that share no memory with the originals. A function's result may be a view of a tensor that its
/// next call updates.
fn copies<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> Result<Vec<Tensor>> {
    tensors.into_iter().map(Tensor::force_contiguous).collect()
}

impl Module for Graphed<1> {
    fn forward(&self, input: &Tensor) -> Result<Tensor> {
        self.call([input])
    }
}

impl<const N: usize, O, K: Key> fmt::Debug for Graphed<N, O, K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Graphed").finish_non_exhaustive()
    }
}
