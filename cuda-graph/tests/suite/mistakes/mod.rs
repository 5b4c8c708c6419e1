//! Ordinary mistakes, with default settings. Each must give the right result or an error that names the cure.

mod addresses;
mod foreign;
mod overtaking;
mod sleeping;
mod wrapping;
