//! The host memory behind an allocation.

use std::alloc::{self, Layout};
use std::ptr::NonNull;

/// Reached only through raw pointers, as the program under test has its own to pinned memory.
pub struct Bytes {
    start: NonNull<u8>,
    layout: Layout,
}

// SAFETY: the memory is owned, and tied to no thread.
unsafe impl Send for Bytes {}

impl Bytes {
    pub fn new(len: usize, pattern: [u8; 8]) -> Option<Self> {
        // The spare byte keeps an address just past the end from being that of another allocation.
        let layout = Layout::from_size_align(len.checked_add(1)?, 256).ok()?;
        // SAFETY: the size is not zero.
        let start = NonNull::new(unsafe { alloc::alloc(layout) })?;
        let mut bytes = Self { start, layout };
        bytes.fill(pattern);
        Some(bytes)
    }

    pub fn start(&self) -> *mut u8 {
        self.start.as_ptr()
    }

    pub fn fill(&mut self, pattern: [u8; 8]) {
        // SAFETY: the allocation has this size.
        unsafe { repeat(&pattern, self.start(), self.layout.size()) }
    }
}

impl Drop for Bytes {
    fn drop(&mut self) {
        // SAFETY: allocated in `new` with this layout.
        unsafe { alloc::dealloc(self.start(), self.layout) }
    }
}

/// Fills `len` bytes with `pattern` by doubling, which is fast in a debug build too.
///
/// # Safety
///
/// `to` is valid for `len` bytes of writes, which do not overlap `pattern`.
pub unsafe fn repeat(pattern: &[u8], to: *mut u8, len: usize) {
    assert!(!pattern.is_empty());
    let mut done = pattern.len().min(len);
    // SAFETY: `done` is within both lengths.
    unsafe { to.copy_from_nonoverlapping(pattern.as_ptr(), done) };
    while done < len {
        let more = done.min(len - done);
        // SAFETY: `more <= done` and `done + more <= len`.
        unsafe { to.add(done).copy_from_nonoverlapping(to, more) };
        done += more;
    }
}
