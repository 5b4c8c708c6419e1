//! [`Graphed`].

use std::fmt;
use std::marker::PhantomData;
use std::sync::{Arc, Mutex};

use candle_core::{Device, Module, Result, Tensor, bail};

use crate::{Options, Outputs, Stats, lock};

/// The wrapped function with its types erased. It is shared with the thread that captures it.
pub(crate) type Function = Arc<Mutex<dyn FnMut(&[&Tensor]) -> Result<Vec<Tensor>> + Send>>;

/// A function of `N` tensors that runs as a CUDA graph, which is a saved sequence of GPU work that
/// is launched with one call.
///
/// The wrapper keeps one graph for each combination of input shapes and types. The first two calls
/// with a combination run as plain candle does, so that the wrapper can observe the function and
/// warm it up. The third call makes the graph. From then on, a call copies the inputs in, launches
/// the graph, and copies the outputs out. So each call's work runs exactly once, and every result
/// is a tensor of its own, which later calls never change. Results carry no gradient.
///
/// Any thread may call the wrapper. Calls run one at a time, and their work runs on the GPU in the
/// same order.
pub struct Graphed<const N: usize, O = Tensor> {
    state: Mutex<State>,
    outputs: PhantomData<fn() -> O>,
}

struct State {
    /// `None` where there are no graphs. It comes first, so that the graphs go before the model does.
    #[cfg(feature = "cuda")]
    runner: Option<crate::cuda::Runner>,
    function: Function,
    stats: Stats,
}

impl<const N: usize, O: Outputs> Graphed<N, O> {
    /// Wraps `function`, whose work is on `device`. Move the model into it, or an `Arc` of the model.
    ///
    /// The second and third calls with a combination of shapes run the function on a thread that
    /// the wrapper owns, while the caller waits. So the function must not need the caller's
    /// thread-local values, or a lock that the caller holds, such as Python's.
    ///
    /// # Safety
    ///
    /// A graph repeats the GPU work of one call without running the function, so:
    ///
    /// - That work is the same whenever the inputs have the same shapes and types. What varies is in an
    ///   input, or in a tensor that is updated in place.
    /// - It writes to no input, and never keeps a new tensor in place of an old one. The wrapper notices
    ///   most functions that do, but not all.
    /// - Every tensor that it uses is an input, is made during the call, or stays alive until the work is done.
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
    /// As for [`new`](Self::new). With [`Options::import`], each kernel is also given every tensor that it uses
    /// as an argument, and not through a table of addresses in memory. candle's own operations are.
    #[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
    pub unsafe fn with_options(
        device: &Device,
        options: Options,
        mut function: impl FnMut([&Tensor; N]) -> Result<O> + Send + 'static,
    ) -> Result<Self> {
        if options.capacity == 0 {
            bail!("a wrapped function needs a capacity of at least one graph");
        }
        let erased = move |inputs: &[&Tensor]| {
            function(std::array::from_fn(|index| inputs[index])).map(O::into_tensors)
        };
        let state = State {
            #[cfg(feature = "cuda")]
            runner: crate::cuda::Runner::new(device, options)?,
            function: Arc::new(Mutex::new(erased)),
            stats: Stats::default(),
        };
        Ok(Self {
            state: Mutex::new(state),
            outputs: PhantomData,
        })
    }

    /// Returns what the wrapped function would return for `inputs`. Like candle's own operations,
    /// this call does not wait for the GPU, except while it warms the function up and makes its
    /// graph.
    ///
    /// # Errors
    ///
    /// The function's own error, or a [`NotGraphable`](crate::NotGraphable) if the function cannot
    /// be a graph. Most of the latter come at the third call with the same shapes. The call's work
    /// has then not run, unless the message says that part of it has. If candle finds no memory for the
    /// results, that error comes after the work has run.
    pub fn call(&self, inputs: [&Tensor; N]) -> Result<O> {
        let state = &mut *lock(&self.state);
        #[cfg(feature = "cuda")]
        if let Some(runner) = &mut state.runner {
            let outputs = runner.call(&state.function, &inputs, &mut state.stats);
            return outputs.map(O::from_tensors);
        }
        call_eagerly(&state.function, &inputs, &mut state.stats).map(O::from_tensors)
    }

    /// Waits for the calls so far, drops every graph, and gives their memory back to the device. Later calls make
    /// graphs again.
    pub fn clear(&self) -> Result<()> {
        #[cfg(feature = "cuda")]
        if let State {
            runner: Some(runner),
            stats,
            ..
        } = &mut *lock(&self.state)
        {
            runner.clear(stats)?;
        }
        Ok(())
    }

    /// Returns the wrapper's current statistics.
    pub fn stats(&self) -> Stats {
        lock(&self.state).stats.clone()
    }
}

pub(crate) fn call_eagerly(
    function: &Function,
    inputs: &[&Tensor],
    stats: &mut Stats,
) -> Result<Vec<Tensor>> {
    stats.eager_calls += 1;
    lock(function)(inputs)
}

impl Module for Graphed<1> {
    fn forward(&self, input: &Tensor) -> Result<Tensor> {
        self.call([input])
    }
}

impl<const N: usize, O> fmt::Debug for Graphed<N, O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Graphed").finish_non_exhaustive()
    }
}
