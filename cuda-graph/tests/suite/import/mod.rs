//! `Graph::import`. The other code is plain runtime calls.

mod kept;
mod library;
mod random;
mod refusals;
mod uses;
