//! Modules and kernels as people write them: structs, variables, clusters, and checking their launches.

mod arguments;
mod checked;
mod globals;
mod modules;
mod structs;
mod tuning;
