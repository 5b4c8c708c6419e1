//! [`NotGraphable`].

use candle_core::Error;

/// Why a function cannot be a graph. It prints as the cause and what to do about it.
///
/// [`Graphed::call`](crate::Graphed::call) returns it inside a candle error, from which
/// [`of`](Self::of) extracts it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum NotGraphable {
    /// The function reads a tensor on the host.
    #[error(
        "the function cannot be a graph, because it downloads a tensor (to_vec, to_scalar, to_device or \
         printing); return that tensor, and read it after the call"
    )]
    Downloads,
    /// The function uploads more data than candle keeps for graphs, or uploads in a way that candle
    /// does not see.
    #[error(
        "the function cannot be a graph, because it uploads more than 4 KiB at once, or from a custom \
         operation; make that tensor before the call, and move it into the function or pass it as an input"
    )]
    Uploads,
    /// Two calls with the same input shapes do different work.
    #[error(
        "the function cannot be a graph, because the values that it uploads or the shapes that it uses \
         change between calls; pass whatever changes as an input tensor"
    )]
    Varies,
    /// Each call leaves more device memory allocated.
    #[error(
        "the function cannot be a graph, because it keeps {bytes} more bytes of tensors after each call, as \
         a cache that grows by concatenation does; use Traced, or a KvCache, which has a fixed size"
    )]
    #[non_exhaustive]
    Grows {
        /// How many more bytes each call leaves allocated.
        bytes: usize,
    },
    /// The function keeps a new tensor in place of an old one.
    #[error(
        "the function cannot be a graph, because it replaces a tensor that it keeps between calls; update \
         that tensor in place with slice_set, or take it as an input and return the new one"
    )]
    ReplacesTensors,
    /// The function changes an input in place.
    #[error(
        "the function cannot be a graph, because it writes to an input, of which a graph has only a copy; \
         move a clone of that tensor into the function instead"
    )]
    WritesInput,
    /// An input or an output is not on the wrapper's device.
    #[error(
        "the function cannot be a graph, because an input or an output is on another device; move it with \
         to_device outside the function"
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
    /// The device has no room for the graph, even without the wrapper's others. A later call tries again.
    #[error(
        "the function cannot be a graph for now, because the device is out of memory; free some, and call it again"
    )]
    OutOfMemory,
    /// Something else stopped the capture. The string is that error's message.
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
}

impl From<NotGraphable> for Error {
    fn from(reason: NotGraphable) -> Self {
        Self::Cuda(Box::new(reason))
    }
}
