//! Capturing, recording and inspecting graphs, and conditionals.

mod answers;
mod capture;
mod conditionals;
mod inspection;
mod kernel_nodes;
mod limits;
mod loops;
mod nodes;
