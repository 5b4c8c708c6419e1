//! What the build script chose.

/// How the runtime is reached: `"static"`, `"shared"` or `"load"`.
pub const LINK: &str = env!("CUDA_GRAPH_SYS_LINK");

/// The toolkit that the crate was built against. `None` means that there was none, and that the
/// bindings are the bundled snapshot.
pub const TOOLKIT_ROOT: Option<&str> = option_env!("CUDA_GRAPH_SYS_ROOT");
