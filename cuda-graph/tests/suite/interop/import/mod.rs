//! `Graph::import`. The other code is plain runtime calls.

mod checked;
mod kept;
mod library;
mod limits;
mod outside;
mod random;
mod refusals;
mod unseen;
mod uses;
mod vouched;
