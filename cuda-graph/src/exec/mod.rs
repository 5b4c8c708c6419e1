//! To do.

mod change;
mod description;
mod disable;
mod exec;
mod instance;
mod options;
mod profile;
mod rebind;
mod setters;
mod update;
mod uses;

pub use exec::GraphExec;
pub use options::ExecOptions;
pub use update::Outcome;
