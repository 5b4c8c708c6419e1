//! A wrapped function on a GPU.
//!
//! | File | Job |
//! |---|---|
//! | `runner/` | chooses what each call does |
//! | `stage` | how a set of shapes gets a graph |
//! | `observe` | runs the function against the hooks |
//! | `build` | makes a graph |
//! | `kept` | the graphs, and their limits |
//! | `turns` | orders calls from different threads |
//! | `writes` | which inputs may be copied |
//! | `tensors` | where tensors lie |

mod build;
mod kept;
mod observe;
mod runner;
mod stage;
mod tensors;
mod turns;
mod writes;

pub(super) use runner::{Afterwards, Readiness, Runner};
