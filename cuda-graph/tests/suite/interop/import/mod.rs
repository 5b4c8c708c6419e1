//! `Graph::import`. The other code is plain runtime calls.

mod kept;
mod library;
mod outside;
mod random;
mod refusals;
mod unseen;
mod uses;
