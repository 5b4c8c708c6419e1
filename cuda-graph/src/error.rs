//! The one error type.

use std::fmt;
use std::sync::Arc;

use crate::node_id::NodeId;

/// The result of a library call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

type BoxedError = Box<dyn std::error::Error + Send + Sync>;

/// The error of every library call. Its message says what failed, why, and what to do about it.
///
/// Branch on [`kind`](Self::kind); the text is for people and may change.
#[derive(Clone, thiserror::Error)]
#[error(transparent)]
#[doc(alias = "cudaError_t", alias = "cudaGetErrorString")]
pub struct Error(Arc<ErrorDetails>);

#[derive(Clone, Debug)]
struct ErrorDetails {
    message: String,
    other: Option<Arc<BoxedError>>,
    kind: ErrorKind,
    call: Option<&'static str>,
    code: Option<u32>,
    node: Option<NodeId>,
    refusal: Option<Refusal>,
}

impl fmt::Display for ErrorDetails {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for ErrorDetails {
    /// The message already has the text of the caller's error, so the chain goes on after it.
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.other.as_ref()?.source()
    }
}

/// The broad cause of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// There is no usable runtime, driver or device.
    Unavailable,
    /// A kernel faulted. The device cannot be used again in this process.
    ///
    /// The error names the call that noticed the fault, which may not be the one that caused it.
    DeviceLost,
    /// The device or the host is out of memory, or a pool has reached its limit.
    OutOfMemory,
    /// An argument is wrong. Nothing was issued.
    InvalidArgument,
    /// A buffer, kernel, event, stream or graph belongs to another device.
    WrongDevice,
    /// A buffer that the call needs is held by something else, such as a
    /// [`ReadGuard`](crate::ReadGuard), a [`WriteGuard`](crate::WriteGuard) or a running
    /// [foreign](crate#terms) closure.
    Busy,
    /// A module could not be read, compiled or loaded.
    Module,
    /// No kernel, graph or stream has that name, key or id.
    NotFound,
    /// A capture could not begin, or was broken.
    Capture,
    /// An [exec](crate#terms) cannot be updated or patched in that way. [`Error::refusal`] gives
    /// the reason.
    Refused,
    /// CUDA or this device does not allow the operation.
    Unsupported,
    /// One of the [`limits`](crate::limits) was exceeded.
    LimitExceeded,
    /// A [host function](crate::Queue::host) panicked, in the work that this call waited for.
    HostPanic,
    /// The library was called from a host function or from a forked child process, or a per-thread
    /// stream was used from another thread.
    ///
    /// A drop in a host function leaves the freeing for later, and one in a forked child does
    /// nothing.
    WrongContext,
    /// Any other failure of a CUDA call; see [`Error::code`].
    Cuda,
    /// The caller's own error, from [`Error::other`].
    Other,
    /// A check found a mistake in the program. If the error is a
    /// [finding of the audit](crate::Graph::audit), nothing was launched. If it comes from a call
    /// that waits, earlier work changed a buffer that it was passed as `&`.
    Check,
    /// The work uses an [`Arena`](crate::Arena) or a [`GrowingBuffer`](crate::GrowingBuffer) that
    /// is asleep, which means that it has given its memory back to the device. Nothing was issued.
    Asleep,
    /// Work that was to be [imported](crate::Graph::import) differs from one call to the next, as a
    /// random generator's does. Any graph of it would repeat one call, so run it through a
    /// [`GraphManager`](crate::GraphManager).
    Varies,
}

/// Why an [exec](crate#terms) cannot be changed in place.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[doc(alias = "cudaGraphExecUpdateResult")]
pub enum Refusal {
    /// The number of nodes or their edges differ.
    Topology,
    /// A node is of a different kind, such as a copy in place of a kernel.
    NodeKind,
    /// A node's kernel cannot be replaced by the new kernel.
    Function,
    /// A node's operands differ in a way that CUDA cannot patch, such as their kind of memory.
    Parameters,
    /// A kernel's cluster size, priority, L2 window, cooperative or programmatic launch differs.
    Attributes,
    /// The patched node would share data with another node, and no path of edges orders the two.
    MissingEdge,
    /// The node cannot be changed at all.
    Unsupported,
    /// A reason that this release has no name for, with CUDA's number for it. A later release may
    /// give it a variant.
    Unknown(u32),
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Topology => "the nodes or edges differ",
            Self::NodeKind => "a node is of another kind",
            Self::Function => "a kernel cannot be replaced by that one",
            Self::Parameters => "a node's operands differ in kind or shape",
            Self::Attributes => "a kernel's launch attributes differ",
            Self::MissingEdge => "the graph lacks an edge that the change needs",
            Self::Unsupported => "a node cannot be changed",
            Self::Unknown(code) => return write!(f, "CUDA gives reason {code}"),
        })
    }
}

impl Error {
    /// Wraps your own error, so that a closure that returns this library's [`Result`] can return
    /// it. If `error` is already an `Error`, it is returned unchanged.
    pub fn other(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        let error = match error.into().downcast::<Self>() {
            Ok(ours) => return *ours,
            Err(theirs) => theirs,
        };
        let mut this = Self::new(ErrorKind::Other, error.to_string());
        this.details().other = Some(Arc::new(error));
        this
    }

    /// Returns the error that was given to [`other`](Self::other), if its type is `E`.
    pub fn downcast_ref<E: std::error::Error + 'static>(&self) -> Option<&E> {
        self.0.other.as_ref()?.downcast_ref()
    }

    /// The broad cause of the error, for a caller to match on.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The `cudaError_t` as a number, if the error came from CUDA.
    pub fn code(&self) -> Option<u32> {
        self.0.code
    }

    /// The C name of the CUDA call that failed, if the error came from one.
    pub fn call(&self) -> Option<&'static str> {
        self.0.call
    }

    /// The node that caused the error, if that is known.
    pub fn node(&self) -> Option<NodeId> {
        self.0.node
    }

    /// The reason, if the error is that an update or a patch was refused.
    pub fn refusal(&self) -> Option<Refusal> {
        self.0.refusal
    }

    #[cold]
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Arc::new(ErrorDetails {
            message: message.into(),
            other: None,
            kind,
            call: None,
            code: None,
            node: None,
            refusal: None,
        }))
    }

    /// Out of line, so that checks add little to the code around them.
    #[cold]
    #[inline(never)]
    pub(crate) fn formatted(kind: ErrorKind, message: fmt::Arguments<'_>) -> Self {
        Self::new(kind, message.to_string())
    }

    #[cold]
    pub(crate) fn refused(refusal: Refusal, advice: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Refused, format!("{refusal}: {advice}")).with_refusal(refusal)
    }

    pub(crate) fn with_call(mut self, call: &'static str, code: u32) -> Self {
        let details = self.details();
        (details.call, details.code) = (Some(call), Some(code));
        self
    }

    /// Makes an error of CUDA's into a refusal.
    pub(crate) fn into_refusal(self, reason: Refusal) -> Self {
        self.with_kind(ErrorKind::Refused)
            .with_refusal(reason)
            .context(reason)
    }

    fn with_refusal(mut self, refusal: Refusal) -> Self {
        self.details().refusal = Some(refusal);
        self
    }

    /// Changes the kind, except that a lost device stays the news.
    pub(crate) fn with_kind(mut self, kind: ErrorKind) -> Self {
        if self.kind() != ErrorKind::DeviceLost {
            self.details().kind = kind;
        }
        self
    }

    pub(crate) fn with_node(mut self, node: NodeId) -> Self {
        self.details().node = Some(node);
        self
    }

    pub(crate) fn at(self, node: NodeId) -> Self {
        self.with_node(node).context(node)
    }

    pub(crate) fn context(mut self, context: impl fmt::Display) -> Self {
        let details = self.details();
        details.message = format!("{context}: {}", details.message);
        self
    }

    pub(crate) fn advise(mut self, advice: impl fmt::Display) -> Self {
        let details = self.details();
        details.message = format!("{}; {advice}", details.message);
        self
    }

    fn details(&mut self) -> &mut ErrorDetails {
        Arc::make_mut(&mut self.0)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}

/// Returns an error of the given kind with a formatted message.
macro_rules! bail {
    ($kind:ident, $($message:tt)+) => {
        return Err($crate::error::Error::formatted($crate::error::ErrorKind::$kind, format_args!($($message)+)))
    };
}
pub(crate) use bail;
