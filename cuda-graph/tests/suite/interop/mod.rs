//! Other code's work in a graph.

mod foreign;
mod import;
mod launches;
