//! A kernel's struct argument that holds the addresses of buffers.

use std::marker::PhantomData;

use super::{Arg, KernelArg, ValueBytes, sealed};
use crate::error::{Result, bail};
use crate::limits::MAX_ARGUMENT_BYTES;

/// A C struct or array that holds buffers, as one argument of a kernel. Pass it as `&params`.
///
/// The buffers inside are ordered, kept alive, rebound and patched like any others, and may be
/// scratch. Each stays borrowed for as long as the struct. A struct that holds only numbers does
/// not need this type: derive [`bytemuck::NoUninit`] for it, and pass it by value.
///
/// ```
/// # use cuda_graph::{prelude::*, StructArg};
/// # cuda_graph_sim::init();
/// # let device = Device::new(0)?;
/// # let stream = Stream::new(&device)?;
/// # let gather = unsafe { Module::load(&device, cuda_graph_sim::kernels::BASIC) }?.kernel("gather")?;
/// // struct Gather { u32 n; u32* sum; const u32* rows[3]; u32 bias; };
/// let rows = [stream.upload(&[1u32])?, stream.upload(&[20])?, stream.upload(&[300])?];
/// let mut sum = stream.alloc::<u32>(1)?;
/// let mut params = StructArg::new();
/// params.push(1u32).push(&mut sum);
/// for row in &rows {
///     params.push(row);
/// }
/// params.push(4000u32);
/// // SAFETY: the kernel reads one element of each row, and writes one of `sum`.
/// unsafe { stream.queue().launch(&gather, LaunchConfig::new(1, 32), (&params,)) }?;
/// assert_eq!(stream.download(&sum)?, [4321]);
/// # Ok::<(), cuda_graph::Error>(())
/// ```
#[derive(Default)]
pub struct StructArg<'a> {
    /// With zeros where the addresses go, and padded to the alignment.
    bytes: Vec<u8>,
    /// Where the last field ends.
    end: usize,
    /// 0 while it has no fields.
    alignment: usize,
    buffers: Vec<Arg<'static>>,
    borrows: PhantomData<&'a mut ()>,
}

impl<'a> StructArg<'a> {
    /// Creates a struct with no fields yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Starts from a copy of `value`, into which [`put`](Self::put) then places the buffers. This
    /// suits a large struct that has a Rust definition, with a `usize` for each pointer.
    /// [`offset_of!`](std::mem::offset_of) gives each pointer's offset.
    pub fn from_value<T: bytemuck::NoUninit>(value: &T) -> Self {
        Self::from_bytes(bytemuck::bytes_of(value), align_of::<T>())
    }

    pub(crate) fn from_bytes(bytes: &[u8], alignment: usize) -> Self {
        Self {
            bytes: bytes.to_vec(),
            end: bytes.len(),
            alignment,
            ..Self::default()
        }
    }

    /// Adds the next field, at the offset where C would put it. A field can be any
    /// [kernel argument](KernelArg) except [`indirect`](crate::indirect), including another
    /// `&StructArg`. For an array, push each element.
    pub fn push<A: KernelArg + 'a>(&mut self, field: A) -> &mut Self {
        self.align(field.alignment());
        let (start, size) = (self.end, size_of_field(&field));
        self.end += size;
        self.bytes
            .resize(self.end.next_multiple_of(self.alignment), 0);
        self.store(start, &field)
    }

    /// Makes the next field start at a multiple of `bytes`, and makes the struct's size a multiple
    /// of `bytes` too. Use it for `alignas`, and for a type such as `float4`, which is more aligned
    /// than Rust's `[f32; 4]`.
    ///
    /// # Panics
    /// If `bytes` is not a power of two, or is more than any argument can be.
    pub fn align(&mut self, bytes: usize) -> &mut Self {
        assert!(
            bytes.is_power_of_two() && bytes <= MAX_ARGUMENT_BYTES,
            "{bytes} is not an alignment"
        );
        self.alignment = self.alignment.max(bytes);
        self.end = self.end.next_multiple_of(bytes);
        self.bytes
            .resize(self.end.next_multiple_of(self.alignment), 0);
        self
    }

    /// Replaces the bytes at `offset` with `field`.
    ///
    /// # Errors
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if the field would reach past the end
    /// of the struct, or cover only a part of a buffer's address.
    pub fn put<A: KernelArg + 'a>(&mut self, offset: usize, field: A) -> Result<&mut Self> {
        let (size, len) = (size_of_field(&field), self.end);
        let end = offset.saturating_add(size);
        if end > len {
            bail!(
                InvalidArgument,
                "a field of {size} bytes at offset {offset} does not fit in a struct of {len}"
            );
        }
        let start_of = |buffer: &Arg<'_>| match *buffer {
            Arg::Field(.., at) => at as usize,
            _ => unreachable!("a struct's buffers are fields"),
        };
        let is_cut = |&start: &usize| {
            [offset, end]
                .iter()
                .any(|edge| (start + 1..start + size_of::<usize>()).contains(edge))
        };
        if let Some(start) = self.buffers.iter().map(start_of).find(is_cut) {
            bail!(
                InvalidArgument,
                "a field at offset {offset} would cover a part of the address at offset {start}"
            );
        }
        self.buffers
            .retain(|buffer| !(offset..end).contains(&start_of(buffer)));
        Ok(self.store(offset, &field))
    }

    fn store(&mut self, start: usize, field: &impl KernelArg) -> &mut Self {
        match field.kernel_arg() {
            Arg::Value(bytes) => self.bytes[start..start + bytes.len()].copy_from_slice(&bytes),
            Arg::Direct(region, access) => {
                self.bytes[start..start + size_of::<usize>()].fill(0);
                self.buffers
                    .push(Arg::Field(region.to_static(), access, start as u32));
            }
            _ => unreachable!("every field fills a place"),
        }
        for inner in field.fields() {
            if let Arg::Field(region, access, at) = inner {
                self.buffers
                    .push(Arg::Field(region.clone(), *access, start as u32 + at));
            }
        }
        self
    }
}

fn size_of_field<A: KernelArg>(field: &A) -> usize {
    const {
        assert!(
            A::FILLS_PARAMETER,
            "pass an indirect buffer to the kernel, beside the struct"
        )
    };
    field.kernel_arg().size().unwrap_or(0)
}

impl sealed::KernelArg for &StructArg<'_> {
    const HAS_FIELDS: bool = true;

    fn kernel_arg(&self) -> Arg<'_> {
        Arg::Value(ValueBytes::Borrowed(&self.bytes))
    }

    fn fields(&self) -> &[Arg<'static>] {
        &self.buffers
    }

    fn alignment(&self) -> usize {
        self.alignment.max(1)
    }
}

debug_as!(StructArg<'_>, |this| bytes: this.bytes.len(), buffers: this.buffers.len());
