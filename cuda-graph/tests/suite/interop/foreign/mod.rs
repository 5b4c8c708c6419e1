//! Work, memory and graphs that other code makes. Here that code is plain runtime calls.

mod allocations;
mod audit;
mod empty;
mod failures;
mod handles;
mod keys;
mod lifetimes;
mod ordering;
mod own_stream;
mod strays;
