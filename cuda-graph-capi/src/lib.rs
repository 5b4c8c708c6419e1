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

mod string;

mod warnings;

mod stream;

mod event;

mod pool;

mod buffer;

mod pinned;

mod managed;

mod growing;

mod arena;

mod kernel;

mod queue;

mod pending;

mod arguments;

mod launch;

mod operations;

mod foreign;

mod control;

mod node;

mod options;

mod graph;

mod import;

mod exec;

mod patch;

mod profile;

mod manager;

mod handle;
mod owner;
mod wording;

#[cfg(test)]
mod header;

pub use self::{
    arena::*, arguments::*, buffer::*, control::*, event::*, exec::*, foreign::*, graph::*,
    growing::*, import::*, kernel::*, launch::*, managed::*, manager::*, node::*, operations::*,
    options::*, owner::cgr_destructor, patch::*, pending::*, pinned::*, pool::*, profile::*,
    queue::*, status::*, stream::*, string::*, warnings::*,
};
