//! The driver's own words for why it has refused a call.
//!
//! They say more than an error's code, and cover calls that other code made through its own copy of the runtime.
//! Drivers before 575 keep no log, and CUDA 12.8's headers have no types for it.

use std::ffi::c_void;
use std::mem::transmute;
use std::ptr::null_mut;

use cuda_graph_sys::driver::CUresult;
use once_cell::sync::OnceCell;

use super::driver::look_up;
use crate::error::{ErrorKind, Result};

/// The first refusals are the cause, and the rest mostly follow from them.
const MOST_LINES: usize = 4;
/// All that the driver keeps.
const LOG_BYTES: usize = 25_600;

type Current = unsafe extern "C" fn(position: *mut u32, flags: u32) -> CUresult;
type Dump = unsafe extern "C" fn(
    position: *mut u32,
    text: *mut u8,
    len: *mut usize,
    flags: u32,
) -> CUresult;

/// A position in the log, which all threads share.
pub(crate) struct DriverLog {
    position: u32,
    dump: Dump,
}

impl DriverLog {
    /// The log's end, if the driver has one.
    pub(crate) fn from_now() -> Result<Option<Self>> {
        static FUNCTIONS: OnceCell<Option<(Current, Dump)>> = OnceCell::new();
        let Some((current, dump)) = *FUNCTIONS.get_or_try_init(functions)? else {
            return Ok(None);
        };
        let mut position = 0;
        // SAFETY: the output is a valid place.
        let status = unsafe { current(&mut position, 0) };
        Ok((status == CUresult::CUDA_SUCCESS).then_some(Self { position, dump }))
    }

    /// The start of what has been logged since, if anything has.
    pub(crate) fn read(mut self) -> Option<String> {
        let (mut text, mut len) = (vec![0; LOG_BYTES], LOG_BYTES);
        // SAFETY: the text has room for `len` bytes, and the other two are valid places.
        let status = unsafe { (self.dump)(&mut self.position, text.as_mut_ptr(), &mut len, 0) };
        text.truncate(len);
        let gist = gist_of(&String::from_utf8_lossy(&text));
        (status == CUresult::CUDA_SUCCESS && !gist.is_empty()).then_some(gist)
    }
}

fn functions() -> Result<Option<(Current, Dump)>> {
    let find = |name| match look_up(name, "_v12090") {
        // An older driver refuses to be asked for a later release's function.
        Err(error) if error.kind() != ErrorKind::DeviceLost => Ok(null_mut()),
        found => found,
    };
    let (current, dump) = (find("cuLogsCurrent\0")?, find("cuLogsDumpToMemory\0")?);
    // SAFETY: each is null, or has the signature of the version that was asked for.
    Ok(unsafe {
        transmute::<*mut c_void, Option<Current>>(current)
            .zip(transmute::<*mut c_void, Option<Dump>>(dump))
    })
}

/// The first lines, each without its time, its thread and its level.
fn gist_of(log: &str) -> String {
    let lines = log
        .lines()
        .filter_map(|line| Some(line.split_once("] ")?.1));
    lines.take(MOST_LINES).collect::<Vec<_>>().join("; ")
}

#[cfg(test)]
mod tests {
    use super::gist_of;

    #[test]
    fn the_gist_is_the_words_of_the_first_lines() {
        let log: String = (1..7)
            .map(|n| format!("[20:48:22.378][1403][CUDA][E] a[{n}] b\n"))
            .collect();
        assert_eq!(gist_of(&log), "a[1] b; a[2] b; a[3] b; a[4] b");
        assert_eq!(gist_of(""), "");
    }
}
