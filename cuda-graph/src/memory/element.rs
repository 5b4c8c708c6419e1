//! What a buffer may hold, and the arithmetic on its length.

use std::any::type_name;
use std::ops::{Bound, Range, RangeBounds};

use crate::error::{Result, bail};

/// What CUDA aligns every allocation to.
pub(crate) const ALIGNMENT: usize = 256;

/// The size of `len` elements, if a buffer can hold them.
#[inline]
pub(crate) fn byte_len<T>(len: usize) -> Result<usize> {
    if size_of::<T>() == 0 || align_of::<T>() > ALIGNMENT {
        bail!(
            InvalidArgument,
            "a buffer cannot hold {}: elements need a size, and an alignment of at most {ALIGNMENT}",
            type_name::<T>()
        );
    }
    match len.checked_mul(size_of::<T>()) {
        Some(bytes) if bytes <= isize::MAX as usize / 2 => Ok(bytes),
        _ => bail!(
            InvalidArgument,
            "the size of {len} elements of {} overflows",
            type_name::<T>()
        ),
    }
}

#[inline]
pub(super) fn within(range: impl RangeBounds<usize>, len: usize) -> Result<Range<usize>> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(&start) => start.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&end) => end.saturating_add(1),
        Bound::Excluded(&end) => end,
        Bound::Unbounded => len,
    };
    if start > end || end > len {
        bail!(
            InvalidArgument,
            "the range {start}..{end} is out of bounds for {len} elements"
        );
    }
    Ok(start..end)
}
