//! Issuing a program's steps to one of the core's queues, which finds their edges and places their temporaries.

use std::ops::Range;

use cuda_graph::{
    ArgList, DeviceBuffer, NodeId, Queue, Result, Stream, StructArg, View, ViewMut, indirect,
};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::program::{
    ALIGNMENT, Access, KernelCall, Memory, Place, Pointer, Program, Step, WORD, parameters,
};

/// A program's constants on the GPU.
pub(crate) struct Constants {
    buffer: DeviceBuffer<u8>,
    /// Where each constant lies in the buffer. One that no step uses is empty.
    ranges: Vec<Range<usize>>,
}

impl Constants {
    pub(crate) fn upload(program: &Program, stream: &Stream) -> Result<Self> {
        let used = FxHashSet::from_iter(program.uses().map(|(memory, _)| memory));
        let (mut data, mut ranges) = (Vec::new(), Vec::new());
        for (index, constant) in program.constants.iter().enumerate() {
            let start = data.len();
            if used.contains(&Memory::Constant(index)) {
                data.extend_from_slice(constant);
            }
            ranges.push(start..data.len());
            data.resize(data.len().next_multiple_of(ALIGNMENT), 0);
        }
        let buffer = stream.upload(&data)?;
        Ok(Self { buffer, ranges })
    }

    pub(crate) fn bytes(&self) -> usize {
        self.buffer.len()
    }
}

/// A kernel's argument that points into an input or an output.
pub(crate) struct EndArgument {
    pub(crate) node: NodeId,
    pub(crate) parameter: usize,
    pub(crate) place: Place,
}

struct Temporary {
    /// The offsets that pointers into the temporary have. The range starts at a multiple of the alignment.
    offsets: Range<i64>,
    last_step: usize,
    scratch: Option<DeviceBuffer<u8>>,
}

/// Issues every step, and gives the arguments that point into inputs and outputs, which are null so far.
/// With `is_chain`, every step waits for the one before it.
///
/// # Safety
/// The program's kernels are loaded, and its outside memory, inputs and outputs are live, whenever this work runs.
pub(super) unsafe fn issue(
    q: &mut Queue<'_>,
    program: &Program,
    constants: &Constants,
    is_chain: bool,
) -> Result<Vec<EndArgument>> {
    let mut issuer = Issuer::new(q, program, constants, is_chain)?;
    for (at, step) in program.steps.iter().enumerate() {
        // SAFETY: the caller's promise.
        unsafe { issuer.issue(q, step) }?;
        issuer.release(at, step);
    }
    Ok(issuer.end_arguments)
}

struct Issuer<'a> {
    constants: &'a Constants,
    temporaries: Vec<Temporary>,
    /// The core is given candle's memory as plain addresses. A byte of this buffer stands for each allocation that is
    /// written, so that its users are ordered. Unknown steps write the first byte, which all others read.
    tokens: DeviceBuffer<u8>,
    token_of: FxHashMap<Memory, usize>,
    is_chain: bool,
    end_arguments: Vec<EndArgument>,
}

/// A view that knows how it is used.
enum Used<'a> {
    Read(View<'a, u8>),
    Written(ViewMut<'a, u8>),
}

/// Runs `$body` with `$operand` as the reference that declares the use.
macro_rules! with_operand {
    ($used:expr, |$operand:ident| $body:expr) => {
        match $used {
            Used::Read(view) => {
                let $operand = &*view;
                $body;
            }
            Used::Written($operand) => {
                $body;
            }
        }
    };
}

impl<'a> Used<'a> {
    fn new(view: View<'a, u8>, access: Access) -> Self {
        match access {
            Access::Read => Self::Read(view),
            // SAFETY: the view goes to a kernel, and never to a host function.
            Access::Write => Self::Written(unsafe { view.assume_mut() }),
        }
    }
}

impl<'a> Issuer<'a> {
    fn new(
        q: &mut Queue<'_>,
        program: &Program,
        constants: &'a Constants,
        is_chain: bool,
    ) -> Result<Self> {
        let new = |&bytes: &usize| Temporary {
            offsets: 0..bytes as i64,
            last_step: 0,
            scratch: None,
        };
        let mut temporaries = Vec::from_iter(program.temporaries.iter().map(new));
        let mut token_of = FxHashMap::default();
        for (at, step) in program.steps.iter().enumerate() {
            for (memory, access) in step.uses() {
                if let Memory::Temporary(index) = memory {
                    temporaries[index].last_step = at;
                } else if access == Access::Write {
                    let next = token_of.len() + 1;
                    token_of.entry(memory).or_insert(next);
                }
            }
            for Place { memory, offset } in step.pointers().map(|pointer| pointer.place) {
                if let Memory::Temporary(index) = memory {
                    let offsets = &mut temporaries[index].offsets;
                    offsets.start = offsets
                        .start
                        .min(offset - offset.rem_euclid(ALIGNMENT as i64));
                    offsets.end = offsets.end.max(offset);
                }
            }
        }
        Ok(Self {
            constants,
            temporaries,
            tokens: q.scratch(token_of.len() + 1)?,
            token_of,
            is_chain,
            end_arguments: Vec::new(),
        })
    }

    /// # Safety
    /// As for [`issue`].
    unsafe fn issue(&mut self, q: &mut Queue<'_>, step: &Step) -> Result<()> {
        for (memory, _) in step.uses() {
            if let Memory::Temporary(index) = memory
                && let Temporary {
                    offsets,
                    scratch: scratch @ None,
                    ..
                } = &mut self.temporaries[index]
            {
                *scratch = Some(q.scratch((offsets.end - offsets.start) as usize)?);
            }
        }
        for call in &step.calls {
            // SAFETY: the caller's promise.
            let node = unsafe { self.launch(q, step, call) }?;
            for &Pointer { at, place, .. } in &call.pointers {
                if matches!(place.memory, Memory::Input(_) | Memory::Output(_)) {
                    let parameter = parameters(&call.kernel).position(|bytes| bytes.start == at);
                    let parameter =
                        parameter.expect("only candle's copies and our own kernels use these");
                    self.end_arguments.push(EndArgument {
                        node,
                        parameter,
                        place,
                    });
                }
            }
        }
        Ok(())
    }

    /// Drops the temporaries that no step after the one `at` this position uses.
    fn release(&mut self, at: usize, step: &Step) {
        for (memory, _) in step.uses() {
            if let Memory::Temporary(index) = memory
                && self.temporaries[index].last_step == at
            {
                self.temporaries[index].scratch = None;
            }
        }
    }

    /// The bytes from `place` on, if the core has that memory.
    fn view(&self, Place { memory, offset }: Place) -> Option<Result<View<'_, u8>>> {
        match memory {
            Memory::Temporary(index) => {
                let Temporary {
                    offsets, scratch, ..
                } = &self.temporaries[index];
                Some(scratch.as_ref()?.view((offset - offsets.start) as usize..))
            }
            Memory::Constant(index) => {
                let range = &self.constants.ranges[index];
                Some(
                    self.constants
                        .buffer
                        .view(range.start + offset as usize..range.end),
                )
            }
            _ => None,
        }
    }

    /// What orders a call, apart from its pointers into the core's memory.
    fn implied(&self, step: &Step) -> Result<Vec<Used<'_>>> {
        let token = |at: usize, access| Ok(Used::new(self.tokens.view(at..=at)?, access));
        let barrier = if self.is_chain || step.is_unknown() {
            Access::Write
        } else {
            Access::Read
        };
        let mut used = vec![token(0, barrier)?];
        for (memory, access) in step.uses() {
            if let Some(&at) = self.token_of.get(&memory) {
                used.push(token(at, access)?);
            }
        }
        for &(memory, access) in &step.implied {
            if let Some(view) = self.view(Place::start_of(memory)) {
                used.push(Used::new(view?, access));
            }
        }
        Ok(used)
    }

    /// # Safety
    /// As for [`issue`].
    unsafe fn launch(&self, q: &mut Queue<'_>, step: &Step, call: &KernelCall) -> Result<NodeId> {
        let mut arguments = call.arguments.clone();
        let mut views = Vec::new();
        for &Pointer { at, place, access } in &call.pointers {
            if let Memory::Outside(start) = place.memory {
                let address = start.wrapping_add_signed(place.offset);
                arguments[at..][..WORD].copy_from_slice(&address.to_ne_bytes());
            }
            if let Some(view) = self.view(place) {
                views.push((at, Used::new(view?, access)));
            }
        }
        let mut views = views.iter_mut().peekable();
        let mut structs = Vec::new();
        for bytes in parameters(&call.kernel) {
            let mut value = None;
            while let Some((at, used)) = views.next_if(|(at, _)| bytes.contains(at)) {
                let value = value.get_or_insert_with(|| struct_of(&arguments[bytes.clone()]));
                with_operand!(used, |operand| value.put(*at - bytes.start, operand)?);
            }
            structs.push((bytes, value));
        }
        let mut implied = self.implied(step)?;
        let mut list = ArgList::new();
        for (bytes, value) in &structs {
            match value {
                Some(value) => list.push(value),
                None => list.push_bytes(&arguments[bytes.clone()]),
            };
        }
        for used in &mut implied {
            with_operand!(used, |operand| list.push(indirect(operand)));
        }
        // SAFETY: the caller's promise. The launch is the program's own, with each temporary moved as a whole.
        unsafe { q.launch(&call.kernel, call.config, &list) }
    }
}

/// An argument with these bytes, into which pointers can then be put.
fn struct_of<'a>(bytes: &[u8]) -> StructArg<'a> {
    let mut value = StructArg::new();
    let (words, rest) = bytes.as_chunks::<WORD>();
    for &word in words {
        value.push(word);
    }
    for &byte in rest {
        value.push(byte);
    }
    value
}
