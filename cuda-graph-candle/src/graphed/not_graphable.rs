//! Why a function gets no graph.

use candle_core::Error;

/// Why a function cannot be a graph. It prints as the cause and what to do about it.
///
/// [`Stats::last_refusal`](crate::Stats::last_refusal) has it. Where [`Graphed::call`](crate::Graphed::call) returns it
/// inside a candle error, [`of`](Self::of) extracts it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum NotGraphable {
    /// The function reads a tensor on the host, as `to_vec1`, `to_scalar` and printing do.
    #[error(
        "the function cannot be a graph, because it downloads a tensor (to_vec, to_scalar, to_device or \
         printing); return that tensor and read it after the call, or use Traced"
    )]
    Downloads,
    /// A custom operation uploads from pinned memory, or uploads the addresses of the call's tensors.
    #[error(
        "the function cannot be a graph, because a custom operation uploads pinned memory or a table of \
         addresses; use Traced"
    )]
    Uploads,
    /// Two calls with the same input shapes do different work.
    #[error(
        "the function cannot be a graph, because its work differs between calls with the same shapes; pass \
         whatever changes as an input tensor or as a key, or use Traced"
    )]
    Varies,
    /// Each call leaves more device memory allocated, as candle-transformers' decoders do.
    #[error(
        "the function cannot be a graph, because it keeps {bytes} more bytes of tensors after each call, as \
         a cache that grows by concatenation does; use Traced, or a KvCache, which has a fixed size"
    )]
    #[non_exhaustive]
    Grows {
        /// How many more bytes a call has left allocated.
        bytes: usize,
    },
    /// The function keeps a new tensor in place of an old one.
    #[error(
        "the function cannot be a graph, because it replaces a tensor that it keeps between calls; update \
         that tensor in place with slice_set, or use Traced"
    )]
    ReplacesTensors,
    /// The function changes an input in place.
    #[error(
        "the function cannot be a graph, because it writes to an input, of which a graph has only a copy; \
         move that tensor into the function and do not pass it, or use Traced"
    )]
    WritesInput,
    /// The function draws random numbers, which a graph would repeat.
    #[error(
        "the function cannot be a graph, because it draws random numbers, as dropout does; pass them as an \
         input, or use Traced"
    )]
    RandomNumbers,
    /// An input or a result is part of a gradient's computation, which a graph would cut off.
    #[error(
        "the function cannot be a graph, because an input or a result carries a gradient; detach it for \
         inference, or train with Traced"
    )]
    Gradients,
    /// An input, an output or some of the work is not on the wrapper's device.
    #[error(
        "the function cannot be a graph, because an input, an output or some of its work is on another device \
         or stream; move tensors with to_device outside the function"
    )]
    OtherDevice,
    /// The graph for these shapes would exceed the [memory limit](crate::Options::memory_limit) by itself.
    #[error(
        "the function cannot be a graph at these shapes, because that needs {bytes} bytes, which is more than the \
         memory limit; raise the limit, or use smaller inputs"
    )]
    #[non_exhaustive]
    TooLarge {
        /// How many bytes the graph needs.
        bytes: usize,
    },
    /// The device has no room for the graph, even without the wrapper's others. Later calls try again.
    #[error("the function cannot be a graph for now, because the device is out of memory")]
    OutOfMemory,
    /// Something else stands in the way, such as a wait for the GPU. The string says what.
    #[error("the function cannot be a graph: {0}")]
    Other(String),
}

impl NotGraphable {
    /// Returns the reason inside `error`, if the error is that a function cannot be a graph.
    pub fn of(error: &Error) -> Option<&Self> {
        match error {
            Error::Cuda(error) => error.downcast_ref(),
            Error::Context { inner, .. } | Error::WithBacktrace { inner, .. } => Self::of(inner),
            _ => None,
        }
    }

    pub(crate) fn other(cause: impl std::fmt::Display) -> Self {
        Self::Other(cause.to_string())
    }
}

impl From<NotGraphable> for Error {
    fn from(reason: NotGraphable) -> Self {
        Self::Cuda(Box::new(reason))
    }
}
