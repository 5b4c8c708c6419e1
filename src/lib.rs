//! A downstream -sys crate.
