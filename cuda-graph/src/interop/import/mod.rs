//! Turning a capture of other code's work into an ordinary recording.
//!
//! A capture is a chain of opaque nodes with allocations among them. Import finds out which memory each node
//! uses, and issues the nodes again to a `Recorder`, which infers their edges and places their temporaries as it
//! does for any recording. The steps, one to a file:
//!
//! 1. `capture` runs the closure at least twice. After the first time, `decoys` give every temporary and buffer
//!    another address.
//! 2. `read` copies each node out of CUDA as a `CapturedNode`.
//! 3. `pointers` compares the captures. A word that moved with some memory is a pointer into it. A word that stayed is
//!    a number, or points at memory that the closure holds itself, such as a model's weights. `host_memory` tells
//!    what such words point at on the host, and `stored_addresses` searches there.
//! 4. `order` says which nodes the capture kept in order, and `dependencies` which of those orders must stay.
//! 5. `translate` records the nodes.
//! 6. If asked to, `check` runs them in other orders, and compares the `contents` of their memory.
//!
//! `launches` is no step. It uses `read` for `Graph::launches_of_raw`.
//!
//! # Invariants
//!
//! - Nothing says how a kernel uses its memory, so any use may be a write, except that of a buffer passed as `&`.
//! - Two nodes that the capture kept in order stay in that order. With overlap, that holds only if they point into
//!   the same memory.
//! - Without overlap, any node may use a temporary until its free, through an address that a kernel has stored.
//! - A word is changed only if it moved with its memory, down to its low 16 bits. One that moved in any other
//!   way refuses the import, unless it is a stale pointer that no kernel can use, or the caller vouches for the work.
//! - No programmatic edge is added, since a kernel that does not expect one would read its input too soon.

mod capture;
mod check;
mod contents;
mod decoys;
mod dependencies;
mod host_memory;
mod import;
mod launches;
mod node;
mod order;
mod pointers;
mod read;
mod report;
mod stored_addresses;
mod translate;

pub use import::ImportOptions;
pub use launches::Launch;
pub use report::ImportReport;
