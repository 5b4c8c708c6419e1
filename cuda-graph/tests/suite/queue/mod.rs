//! What a queue's operations accept, and host functions.

mod bad_input;
mod host_functions;
