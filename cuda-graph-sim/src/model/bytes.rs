//! The host memory behind an allocation.

use std::alloc::{self, Layout};
use std::ops::Range;
use std::ptr::NonNull;

/// Reached only through raw pointers, as the program under test has its own to pinned memory.
pub struct Bytes {
    start: NonNull<u8>,
    /// None for memory that the program owns.
    layout: Option<Layout>,
}

// SAFETY: the memory is owned, and tied to no thread.
unsafe impl Send for Bytes {}

impl Bytes {
    pub fn new(len: usize, pattern: [u8; 8]) -> Option<Self> {
        // The spare byte keeps an address just past the end from being that of another allocation.
        let layout = Layout::from_size_align(len.checked_add(1)?, 256).ok()?;
        // SAFETY: the size is not zero.
        let start = NonNull::new(unsafe { alloc::alloc(layout) })?;
        let mut bytes = Self {
            start,
            layout: Some(layout),
        };
        bytes.fill(0..len, pattern);
        Some(bytes)
    }

    pub fn start(&self) -> *mut u8 {
        self.start.as_ptr()
    }

    /// # Safety
    ///
    /// The memory stays valid for every access that is made through the result.
    pub unsafe fn borrowed(start: NonNull<u8>) -> Self {
        Self {
            start,
            layout: None,
        }
    }

    /// How many bytes it owns.
    pub fn len(&self) -> usize {
        self.layout.map_or(0, |layout| layout.size() - 1)
    }

    pub fn fill(&mut self, range: Range<usize>, pattern: [u8; 8]) {
        let range = range.start.min(self.len())..range.end.min(self.len());
        // SAFETY: the range lies within the allocation.
        unsafe { repeat(&pattern, self.start().add(range.start), range.len()) }
    }

    /// Keeps its contents, and gets at least `len` bytes.
    pub fn grow(&mut self, len: usize, pattern: [u8; 8]) {
        if len > self.len() {
            let larger =
                Self::new(len.max(self.len() / 2 * 3), pattern).expect("host memory ran out");
            // SAFETY: both hold that many bytes.
            unsafe {
                larger
                    .start
                    .copy_from_nonoverlapping(self.start, self.len())
            };
            *self = larger;
        }
    }
}

impl Drop for Bytes {
    fn drop(&mut self) {
        if let Some(layout) = self.layout {
            // SAFETY: allocated in `new` with this layout.
            unsafe { alloc::dealloc(self.start(), layout) }
        }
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
