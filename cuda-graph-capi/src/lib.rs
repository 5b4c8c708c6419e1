//! cuda-graph as a C library. `docs/c-library.md` is the guide.
//!
//! `include/cuda_graph.h` is generated from these sources, and their doc comments are its comments.
//!
//! # Safety
//!
//! Every function needs what the top of that header asks of its caller (see `cbindgen.toml`): a
//! handle is null or has not been destroyed, any other pointer is null or valid for its stated size,
//! a callback returns normally, and declared reads and writes are true.

#![allow(non_camel_case_types, reason = "the names are those of the header")]

/// The `# Safety` section of an exported function. Being a macro keeps it out of the header.
macro_rules! contract {
    () => {
        "\n# Safety\nThe caller keeps the [header's contract](crate#safety), and the terms above."
    };
}

// In the order of the header. The blank lines keep rustfmt from sorting them.
mod status;

mod stream;

mod pool;

mod buffer;

mod kernel;

mod queue;

mod operations;

mod graph;

mod manager;

mod handle;
mod owner;

#[cfg(test)]
mod header;

pub use self::{
    buffer::*, graph::*, kernel::*, manager::*, operations::*, owner::cgr_destructor, pool::*,
    queue::*, status::*, stream::*,
};
