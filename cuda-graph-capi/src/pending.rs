//! The arguments, buffers and launch options that a queue holds for its next operation.

use std::sync::Arc;

use cuda_graph::binding::struct_of_bytes;
use cuda_graph::{ArgList, ConditionHandle, LaunchConfig, Priority, StructArg, indirect};
use smallvec::SmallVec;

use crate::buffer::cgr_buffer;
use crate::handle::{Tagged, get, slice_of};
use crate::status::{Failure, Result};
use crate::stream::cgr_stream;

/// What an operation does with a buffer. Two operations are ordered if one writes bytes that
/// the other uses.
pub type cgr_access = i32;
/// It only reads.
pub const CGR_READ: cgr_access = 1;
/// It may read and write. `CGR_READ | CGR_WRITE` means the same.
pub const CGR_WRITE: cgr_access = 2;

pub(crate) fn writes(access: cgr_access) -> Result<bool> {
    if ![CGR_READ, CGR_WRITE, CGR_READ | CGR_WRITE].contains(&access) {
        let message = format!("the access, {access}, is neither CGR_READ nor CGR_WRITE");
        return Err(Failure::invalid(message));
    }
    Ok(access != CGR_READ)
}

/// The kind of a number that is passed to a kernel.
pub type cgr_number = i32;
/// An integer of 4 or 8 bytes, signed or not.
pub const CGR_INTEGER: cgr_number = 1;
/// A `float` or a `double`.
pub const CGR_FLOAT: cgr_number = 2;

/// A number with a type, which a launch can check against its parameter.
#[derive(Clone, Copy)]
pub(crate) enum Number {
    U32(u32),
    U64(u64),
    F32(f32),
    F64(f64),
}

impl Number {
    pub(crate) fn new(bytes: &[u8], kind: cgr_number) -> Result<Self> {
        match (kind, bytes.try_into(), bytes.try_into()) {
            (CGR_INTEGER, Ok(four), _) => Ok(Self::U32(u32::from_ne_bytes(four))),
            (CGR_INTEGER, _, Ok(eight)) => Ok(Self::U64(u64::from_ne_bytes(eight))),
            (CGR_FLOAT, Ok(four), _) => Ok(Self::F32(f32::from_ne_bytes(four))),
            (CGR_FLOAT, _, Ok(eight)) => Ok(Self::F64(f64::from_ne_bytes(eight))),
            _ => Err(Failure::invalid(format!(
                "a number is a CGR_INTEGER or a CGR_FLOAT of 4 or 8 bytes, but this has the kind {kind} and {} bytes",
                bytes.len()
            ))),
        }
    }
}

/// A buffer, and what an operation does with it.
pub(crate) struct Declared {
    buffer: Arc<Tagged<cgr_buffer>>,
    writes: bool,
}

impl Declared {
    /// # Safety
    /// As for [`get`].
    pub(crate) unsafe fn new(buffer: *const cgr_buffer, access: cgr_access) -> Result<Self> {
        let writes = writes(access)?;
        // SAFETY: the caller's promise.
        unsafe { get(buffer) }.map(|buffer| Self { buffer, writes })
    }

    /// # Safety
    /// Both arrays have `count` elements, and each buffer is as [`get`] needs it.
    pub(crate) unsafe fn of_arrays(
        buffers: *const *const cgr_buffer,
        accesses: *const cgr_access,
        count: usize,
    ) -> Result<Vec<Self>> {
        // SAFETY: the caller's promise.
        unsafe {
            (slice_of(buffers, count, "array of buffers")?.iter())
                .zip(slice_of(accesses, count, "array of accesses")?)
                .map(|(&buffer, &access)| Self::new(buffer, access))
                .collect()
        }
    }
}

/// A struct of these bytes, with each buffer's address at its offset.
pub(crate) fn struct_with<'a>(
    bytes: &[u8],
    fields: impl Iterator<Item = (usize, &'a Declared)>,
) -> Result<StructArg<'a>> {
    let mut value = struct_of_bytes(bytes);
    for (offset, field) in fields {
        if field.writes {
            value.put(offset, field.buffer.argument_mut())?;
        } else {
            value.put(offset, field.buffer.argument())?;
        }
    }
    Ok(value)
}

pub(crate) enum Argument {
    /// A value's bytes, and the offset of each buffer's address in them.
    Value(SmallVec<[u8; 16]>, Vec<(usize, Declared)>),
    Number(Number),
    Pointer(Declared),
    Condition(Arc<Tagged<ConditionHandle>>),
    /// A buffer that fills no parameter.
    Use(Declared),
}

/// What has been chosen for the next launch.
#[derive(Default, PartialEq)]
pub(crate) struct LaunchOptions {
    pub(crate) cluster: Option<[u32; 3]>,
    pub(crate) priority: Option<i32>,
    pub(crate) l2_window: Option<(usize, f32)>,
    pub(crate) cooperative: bool,
    pub(crate) programmatic: bool,
}

impl LaunchOptions {
    pub(crate) fn apply(self, mut config: LaunchConfig) -> LaunchConfig {
        if let Some(blocks) = self.cluster {
            config = config.cluster(blocks);
        }
        if let Some(level) = self.priority {
            config = config.priority(Priority::Level(level));
        }
        if let Some((argument, hit_ratio)) = self.l2_window {
            config = config.l2_window(argument, hit_ratio);
        }
        config
            .cooperative(self.cooperative)
            .programmatic(self.programmatic)
    }
}

/// What has been declared for the next launch, foreign call or host function.
#[derive(Default)]
pub(crate) struct Pending {
    pub(crate) arguments: SmallVec<[Argument; 16]>,
    pub(crate) launch: LaunchOptions,
    /// The stream that the next foreign work is bound to.
    pub(crate) stream: Option<Arc<Tagged<cgr_stream>>>,
    /// An empty list, which keeps its memory from one launch to the next.
    spare: ArgList<'static>,
}

impl Pending {
    /// Declares the buffers of two parallel arrays.
    ///
    /// # Safety
    /// As for [`Declared::of_arrays`].
    pub(crate) unsafe fn of_arrays(
        buffers: *const *const cgr_buffer,
        accesses: *const cgr_access,
        count: usize,
    ) -> Result<Self> {
        // SAFETY: the caller's promise.
        let declared = unsafe { Declared::of_arrays(buffers, accesses, count) }?;
        let arguments = declared.into_iter().map(Argument::Use).collect();
        Ok(Self {
            arguments,
            ..Self::default()
        })
    }

    pub(crate) fn expect_none(&self) -> Result {
        match self.arguments.len() {
            _ if self.stream.is_some() => Err(Failure::invalid(
                "a stream was named that no cgr_foreign follows",
            )),
            0 if self.launch == LaunchOptions::default() => Ok(()),
            0 => Err(Failure::invalid(
                "a launch option was set that no cgr_launch follows",
            )),
            count => Err(Failure::invalid(format!(
                "{count} arguments were declared that no cgr_launch or cgr_foreign follows"
            ))),
        }
    }

    /// Hands `operation` the arguments, and forgets them.
    pub(crate) fn consume<T>(
        &mut self,
        operation: impl FnOnce(&ArgList<'_>) -> cuda_graph::Result<T>,
    ) -> Result<T> {
        let mut structs = Vec::new();
        for argument in &self.arguments {
            if let Argument::Value(bytes, fields) = argument
                && !fields.is_empty()
            {
                structs.push(struct_with(
                    bytes,
                    fields.iter().map(|(offset, field)| (*offset, field)),
                )?);
            }
        }
        let (mut list, mut structs_left) =
            (std::mem::take(&mut self.spare).recycle(), structs.iter());
        // Uses go last, so that an argument's number is that of its parameter.
        let is_use = |argument: &&Argument| matches!(argument, Argument::Use(_));
        let parameters = self.arguments.iter().filter(|argument| !is_use(argument));
        for argument in parameters.chain(self.arguments.iter().filter(is_use)) {
            match argument {
                Argument::Value(bytes, fields) if fields.is_empty() => list.push_bytes(bytes),
                Argument::Value(..) => list.push(structs_left.next().expect("made above")),
                Argument::Number(Number::U32(value)) => list.push(*value),
                Argument::Number(Number::U64(value)) => list.push(*value),
                Argument::Number(Number::F32(value)) => list.push(*value),
                Argument::Number(Number::F64(value)) => list.push(*value),
                Argument::Pointer(one) if one.writes => list.push(one.buffer.argument_mut()),
                Argument::Pointer(one) => list.push(one.buffer.argument()),
                Argument::Condition(handle) => list.push(&***handle),
                Argument::Use(one) if one.writes => list.push(indirect(one.buffer.argument_mut())),
                Argument::Use(one) => list.push(indirect(one.buffer.argument())),
            };
        }
        let value = operation(&list)?;
        self.spare = list.recycle();
        drop(structs);
        self.arguments.clear();
        Ok(value)
    }

    /// [`consume`](Self::consume) for `what`, which has buffers and no parameters.
    pub(crate) fn consume_buffers<T>(
        &mut self,
        what: &str,
        operation: impl FnOnce(&ArgList<'_>) -> cuda_graph::Result<T>,
    ) -> Result<T> {
        if !self
            .arguments
            .iter()
            .all(|one| matches!(one, Argument::Use(_)))
        {
            return Err(Failure::invalid(format!(
                "{what} takes no arguments; declare its buffers with cgr_use_buffer"
            )));
        }
        self.consume(operation)
    }
}
