//! The build script's decisions, on folders laid out as each kind of installation is.

// The fixtures use symlinks.
#![cfg(unix)]

#[allow(dead_code, reason = "the rest is for the build script's `main`")]
#[path = "../../build"]
mod build {
    pub mod find;
    pub mod link;
    pub mod target;
    pub mod toolkit;
    pub mod version;
}

mod layouts;
mod linking;
mod machine;
mod search;
