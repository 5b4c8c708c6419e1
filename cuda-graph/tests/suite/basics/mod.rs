//! Devices, streams, memory, kernels, capture and launch.
