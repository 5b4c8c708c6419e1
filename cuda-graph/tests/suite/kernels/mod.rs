//! Kernels as people write them: structs, variables, clusters, loops, and checking their launches.

mod arguments;
mod checked;
mod globals;
mod loops;
mod structs;
mod tuning;
