//! The time of each node.

use std::ffi::{CString, c_char};

use cuda_graph::Profile;

use crate::exec::cgr_exec;
use crate::handle::{create, destroy, get, nanoseconds, put};
use crate::status::{Failure, boundary, c_string, cgr_status};
use crate::stream::cgr_stream;
use crate::string::give_string;

/// When each node of one launch ran.
pub struct cgr_profile {
    profile: Profile,
    names: Vec<CString>,
}

/// Launches the exec's work once on `stream`, with each node timed, and waits for it.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_exec_profile(
    exec: *const cgr_exec,
    stream: *const cgr_stream,
    out: *mut *mut cgr_profile,
) -> cgr_status {
    // SAFETY: the contract.
    unsafe {
        create(out, || {
            let exec = get(exec)?;
            let profile = get(stream)?.shared(|stream| exec.0.profile(stream))?;
            let names = profile
                .nodes
                .iter()
                .map(|node| c_string(&node.name))
                .collect();
            Ok(cgr_profile { profile, names })
        })
    }
}

/// Gives the number of its nodes.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_profile_count(
    profile: *const cgr_profile,
    out: *mut usize,
) -> cgr_status {
    // SAFETY: the contract.
    boundary(|| unsafe { put(out, get(profile)?.names.len()) })
}

/// Gives a node's name, which lives as long as the profile, and its start and duration in nanoseconds.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_profile_node(
    profile: *const cgr_profile,
    index: usize,
    name: *mut *const c_char,
    start: *mut u64,
    duration: *mut u64,
) -> cgr_status {
    // SAFETY: the contract.
    boundary(|| unsafe {
        let profile = get(profile)?;
        let absent = || Failure::invalid(format!("the profile has no node {index}"));
        let node = profile.profile.nodes.get(index).ok_or_else(absent)?;
        put(name, profile.names[index].as_ptr())?;
        put(start, nanoseconds(node.start))?;
        put(duration, nanoseconds(node.duration))
    })
}

/// Gives it as JSON in Chrome's trace format, which Perfetto shows as a timeline.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_profile_trace(
    profile: *const cgr_profile,
    out: *mut *mut c_char,
) -> cgr_status {
    // SAFETY: the contract.
    unsafe { give_string(out, || Ok(get(profile)?.profile.to_chrome_trace())) }
}

/// Destroys the handle.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_profile_destroy(profile: *mut cgr_profile) -> cgr_status {
    // SAFETY: the contract.
    unsafe { destroy(profile) }
}
