//! What the CUDA runtime does in its corners. The same tests run on a GPU and on the simulator,
//! except those that ask for `Child::simulated`. Tests named `sm90_` need compute capability 9.0.

#[macro_use]
mod rig;
mod nodes;

mod addresses;
mod building;
mod capture;
mod conditionals;
mod faults;
mod forbidden_calls;
mod harness;
mod kernels;
mod machines;
mod memory;
mod objects;
mod scale;
mod streams;
mod updates;
mod violations;
mod virtual_memory;
