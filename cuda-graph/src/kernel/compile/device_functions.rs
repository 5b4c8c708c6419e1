//! The runtime's device functions that graphs need. nvcc knows them, and NVRTC only with a header that it may not have.

use std::ffi::CString;

use super::nvrtc::SourceFile;

const HEADER: &str = "cuda_graph_device_functions.h";

/// Each name, and what defines it. Before compute capability 9.0 no kernel starts early, so none has to wait.
const DEFINITIONS: [(&str, &str); 4] = [
    (
        "cudaGraphConditionalHandle",
        "typedef unsigned long long cudaGraphConditionalHandle;",
    ),
    (
        "cudaGraphSetConditional",
        r#"extern "C" __device__ void cudaGraphSetConditional(unsigned long long, unsigned);"#,
    ),
    (
        "cudaGridDependencySynchronize",
        r#"__device__ __forceinline__ void cudaGridDependencySynchronize() {
        #if __CUDA_ARCH__ >= 900
            asm volatile("griddepcontrol.wait;" ::: "memory");
        #endif
        }"#,
    ),
    (
        "cudaTriggerProgrammaticLaunchCompletion",
        r#"__device__ __forceinline__ void cudaTriggerProgrammaticLaunchCompletion() {
        #if __CUDA_ARCH__ >= 900
            asm volatile("griddepcontrol.launch_dependents;");
        #endif
        }"#,
    ),
];

/// `source` with a header that defines those that the compiler's `log` has missed, if there are any. Defining the
/// others too would clash with a source that has its own, or includes the toolkit's.
pub(super) fn supply(source: &SourceFile, log: &str) -> Option<SourceFile> {
    let is_missed = |name| log.contains(&format!("identifier \"{name}\" is undefined"));
    let missed = DEFINITIONS.iter().filter(|(name, _)| is_missed(name));
    let text: Vec<_> = missed.map(|&(_, definition)| definition).collect();
    if text.is_empty() {
        return None;
    }
    let c_string = |text: String| CString::new(text).expect("the definitions have no NUL");
    let mut source = source.clone();
    (source.headers).push((c_string(HEADER.into()), c_string(text.join("\n"))));
    (source.flags).insert(0, c_string(format!("--pre-include={HEADER}")));
    Some(source)
}
