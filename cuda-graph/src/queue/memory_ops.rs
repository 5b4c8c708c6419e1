//! Copies and fills.

use bytemuck::Pod;

use super::{Destination, Queue};
use crate::device::Device;
use crate::error::{Result, bail};
use crate::kernel::Builtin;
use crate::memory::{Region, Source, Target, snapshot};
use crate::node_id::NodeId;
use crate::op::{Action, Arg, NEAR_PATTERN, Op, ValueBytes};
use crate::raw::CopyRows;
use crate::track::{Access, Span};

/// An eager upload of more than this goes straight from the caller's slice, and so blocks.
const MOST_STAGED: usize = 1 << 20;

/// The shape of a [strided copy](Queue::copy_2d), in elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Strides {
    width: usize,
    height: usize,
    source: usize,
    target: usize,
}

impl Strides {
    /// Describes `height` rows of `width` elements, with no gaps between rows in the source or the
    /// target.
    pub fn new(width: usize, height: usize) -> Self {
        Self {
            width,
            height,
            source: width,
            target: width,
        }
    }

    /// Sets the distance from the start of one row of the source to the start of the next.
    pub fn source_pitch(mut self, elements: usize) -> Self {
        self.source = elements;
        self
    }

    /// Sets the distance from the start of one row of the target to the start of the next.
    pub fn target_pitch(mut self, elements: usize) -> Self {
        self.target = elements;
        self
    }

    /// Narrows `region` to the bytes from the first row's start to the last row's end.
    fn bound<'a, T>(&self, mut region: Region<'a>, pitch: usize, side: &str) -> Result<Region<'a>> {
        let Self { width, height, .. } = *self;
        if pitch < width {
            bail!(
                InvalidArgument,
                "the {side}'s pitch, {pitch}, is less than the width, {width}"
            );
        }
        let has = region.span.len() / size_of::<T>();
        let needs = if width == 0 || height == 0 {
            0
        } else {
            (height - 1).saturating_mul(pitch).saturating_add(width)
        };
        if needs > has {
            bail!(
                InvalidArgument,
                "{height} rows of {width} at a pitch of {pitch} are out of bounds for the {side}'s {has} elements"
            );
        }
        region.span = Span::new(region.span.start, needs * size_of::<T>());
        Ok(region)
    }
}

pub(super) fn check_lengths<T>(source: usize, target: usize) -> Result<()> {
    if source != target {
        let (source, target) = (source / size_of::<T>(), target / size_of::<T>());
        bail!(
            InvalidArgument,
            "the copy's source has {source} elements, but its target has {target}"
        );
    }
    Ok(())
}

#[inline]
pub(super) fn copy_args<'a>(from: Region<'a>, to: Region<'a>) -> [Arg<'a>; 2] {
    let from = Arg::Direct(from, Access::Read);
    [from, Arg::Direct(to, Access::Write)]
}

/// Lends `f` the operation that copies `source` to `target`.
#[inline]
pub(crate) fn with_copy<T, R>(
    source: Region<'_>,
    target: Region<'_>,
    f: impl FnOnce(Op<'_>) -> Result<R>,
) -> Result<R> {
    check_lengths::<T>(source.span.len(), target.span.len())?;
    f(Op::new(&Action::Copy(None), &copy_args(source, target)))
}

/// The value that a fill repeats.
#[derive(Clone, Copy)]
pub(crate) struct FillElement<'a> {
    pub(crate) bytes: &'a [u8],
    /// What the target is known to be aligned to.
    pub(crate) alignment: usize,
}

impl<'a> FillElement<'a> {
    #[inline]
    pub(crate) fn of<T: Pod>(value: &'a T) -> Self {
        Self {
            bytes: bytemuck::bytes_of(value),
            alignment: align_of::<T>(),
        }
    }
}

/// Lends `f` the operation that fills `target`.
#[inline]
pub(crate) fn with_fill<R>(
    device: Device,
    eager: bool,
    target: Region<'_>,
    element: FillElement<'_>,
    f: impl FnOnce(Op<'_>) -> Result<R>,
) -> Result<R> {
    let pattern = element.bytes;
    // A stream can only repeat a byte. A node's kind must not depend on the value, or a patch could
    // not change that.
    let native = if eager {
        pattern.iter().all(|&byte| byte == pattern[0])
    } else {
        pattern.len() <= 4 && pattern.len() == element.alignment
    };
    let native = native && target.kind().is_on_device();
    let action = Action::Fill(if native {
        None
    } else {
        Some(Builtin::Fill.on(device)?)
    });
    let far = (!native && pattern.len() > NEAR_PATTERN)
        .then(|| snapshot(device, pattern))
        .transpose()?;
    let pattern = far
        .as_ref()
        .map_or(Arg::Value(ValueBytes::Borrowed(pattern)), |far| {
            Arg::Direct(Region::whole(far), Access::Read)
        });
    let args = [Arg::Direct(target, Access::Write), pattern];
    f(Op::new(&action, &args))
}

impl Queue<'_> {
    /// Copies between buffers or views of the same length, of any kind of memory.
    ///
    /// On an eager queue, CUDA blocks for a copy from host memory to host memory, and may for one with managed memory.
    ///
    /// # Errors
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if the lengths differ, or the source
    /// and the target overlap.
    #[inline]
    #[doc(alias = "cudaMemcpyAsync", alias = "cudaGraphAddMemcpyNode")]
    pub fn copy<T: Pod>(
        &mut self,
        source: &impl Source<T>,
        target: &mut impl Target<T>,
    ) -> Result<NodeId> {
        self.operation(|destination| {
            with_copy::<T, _>(source.region(), target.region(), |op| {
                destination.submit(op)
            })
        })
    }

    /// Copies rows that may have gaps between them. When the library orders this copy with other
    /// work, the gaps count as used too.
    ///
    /// ```
    /// # use cuda_graph::{prelude::*, Strides};
    /// # cuda_graph_sim::init();
    /// # let stream = Stream::new(&Device::new(0)?)?;
    /// let matrix = stream.upload(&[1u8, 2, 3, 4, 5, 6])?;
    /// let mut column = stream.alloc(2)?;
    /// stream.queue().copy_2d(&matrix.view(1..)?, &mut column, Strides::new(1, 2).source_pitch(3))?;
    /// assert_eq!(stream.download(&column)?, [2, 5]);
    /// # Ok::<(), cuda_graph::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if a pitch is less than the width or
    /// more than the device allows, or the rows are out of bounds.
    #[doc(alias = "cudaMemcpy2DAsync")]
    pub fn copy_2d<T: Pod>(
        &mut self,
        source: &impl Source<T>,
        target: &mut impl Target<T>,
        strides: Strides,
    ) -> Result<NodeId> {
        self.operation(|destination| {
            let source = strides.bound::<T>(source.region(), strides.source, "source")?;
            let target = strides.bound::<T>(target.region(), strides.target, "target")?;
            let Strides { width, height, .. } = strides;
            if width == 0 || height <= 1 || (strides.source == width && strides.target == width) {
                return with_copy::<T, _>(source, target, |op| destination.submit(op));
            }
            let size = size_of::<T>();
            let rows = CopyRows {
                width: width * size,
                height,
                source_pitch: strides.source * size,
                target_pitch: strides.target * size,
            };
            let most = destination.device().properties().memPitch;
            if rows.source_pitch.max(rows.target_pitch) > most {
                bail!(
                    InvalidArgument,
                    "a pitch is more than the device's limit of {most} bytes"
                );
            }
            let args = copy_args(source, target);
            destination.submit(Op::new(&Action::Copy(Some(rows)), &args))
        })
    }

    /// Sets every element of `target` to `value`.
    #[inline]
    #[doc(alias = "cudaMemsetAsync", alias = "cudaGraphAddMemsetNode")]
    pub fn fill<T: Pod>(&mut self, target: &mut impl Target<T>, value: T) -> Result<NodeId> {
        self.fill_region(target.region(), FillElement::of(&value))
    }

    #[inline]
    pub(crate) fn fill_region(
        &mut self,
        target: Region<'_>,
        element: FillElement<'_>,
    ) -> Result<NodeId> {
        self.operation(|destination| {
            let (device, eager) = (destination.device(), destination.is_eager());
            let submit = |op: Op<'_>| destination.submit(op);
            with_fill(device, eager, target, element, submit)
        })
    }

    /// Copies the current contents of `data` into `target`. A graph keeps a snapshot of `data`,
    /// which every launch uploads. For input that changes, [`copy`](Self::copy) from a
    /// [`PinnedBuffer`](crate::PinnedBuffer) instead.
    ///
    /// On an eager queue, the call blocks until the data has arrived if there is more than 1 MiB of
    /// it, or if the target is pinned.
    ///
    /// # Errors
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if the lengths differ.
    pub fn upload<T: Pod>(&mut self, data: &[T], target: &mut impl Target<T>) -> Result<NodeId> {
        self.operation(|destination| {
            let (data, target) = (bytemuck::cast_slice::<T, u8>(data), target.region());
            check_lengths::<T>(data.len(), target.span.len())?;
            if let Destination::Stream(stream) = destination
                && data.len() > MOST_STAGED
            {
                let (target, host) = (Arg::Direct(target, Access::Write), data.as_ptr().cast_mut());
                // SAFETY: `data` is as long as the region, borrowed until the copy has ended, and only read.
                return unsafe { stream.copy_and_wait(target, host.cast()) }
                    .map(|()| NodeId::EAGER);
            }
            let snapshot = snapshot(destination.device(), data)?;
            with_copy::<T, _>(Region::whole(&snapshot), target, |op| {
                destination.submit(op)
            })
        })
    }
}
