//! The functions whose CUDA 13 signature has a suffixed name in CUDA 12.

macro_rules! renamed {
    ($($(#[$since:meta])? $name:ident = $in_cuda_12:ident;)*) => {
        pub mod functions {
            renamed!(@reexport crate; $($(#[$since])? $name = $in_cuda_12;)*);
        }

        /// Under its CUDA 13 name, the slot of the function that each [`compat`](crate::compat)
        /// name stands for.
        #[cfg(feature = "intercept")]
        pub mod slots {
            use crate::intercept::slots as all;
            renamed!(@reexport all; $($(#[$since])? $name = $in_cuda_12;)*);
        }
    };
    (@reexport $from:tt; $($(#[$since:meta])? $name:ident = $in_cuda_12:ident;)*) => {$(
        #[cfg(cuda_13_0)]
        pub use $from::$name;
        #[cfg(not(cuda_13_0))]
        $(#[$since])?
        pub use $from::$in_cuda_12 as $name;
    )*};
}

renamed! {
    cudaGetDeviceProperties = cudaGetDeviceProperties_v2;
    cudaSignalExternalSemaphoresAsync = cudaSignalExternalSemaphoresAsync_v2;
    cudaWaitExternalSemaphoresAsync = cudaWaitExternalSemaphoresAsync_v2;
    #[cfg(cuda_12_2)] cudaMemAdvise = cudaMemAdvise_v2;
    #[cfg(cuda_12_2)] cudaMemPrefetchAsync = cudaMemPrefetchAsync_v2;
    #[cfg(cuda_12_3)] cudaGraphAddDependencies = cudaGraphAddDependencies_v2;
    #[cfg(cuda_12_3)] cudaGraphAddNode = cudaGraphAddNode_v2;
    #[cfg(cuda_12_3)] cudaGraphGetEdges = cudaGraphGetEdges_v2;
    #[cfg(cuda_12_3)] cudaGraphNodeGetDependencies = cudaGraphNodeGetDependencies_v2;
    #[cfg(cuda_12_3)] cudaGraphNodeGetDependentNodes = cudaGraphNodeGetDependentNodes_v2;
    #[cfg(cuda_12_3)] cudaGraphRemoveDependencies = cudaGraphRemoveDependencies_v2;
    #[cfg(cuda_12_3)] cudaStreamGetCaptureInfo = cudaStreamGetCaptureInfo_v3;
    #[cfg(cuda_12_3)] cudaStreamUpdateCaptureDependencies = cudaStreamUpdateCaptureDependencies_v2;
    #[cfg(cuda_12_8)] cudaEventElapsedTime = cudaEventElapsedTime_v2;
}
