//! The GPU work of one call as plain data, with no address of a temporary in it.
//!
//! The hooks write a [`Program`], `fusion` rewrites it, and `frozen` makes a graph of it.

mod constants;
mod kernels;
mod product;

use std::sync::Arc;

use cuda_graph::{Kernel, LaunchConfig};
use rustc_hash::{FxHashMap, FxHashSet};

pub(crate) use kernels::{ALL as ALL_TYPES, KnownKernel, Meaning};
#[cfg(test)]
pub(crate) use kernels::{FAMILIES, Family};
pub(crate) use product::{Matrix, Product, Shape};

/// An address in the GPU's memory.
pub(crate) type Address = u64;

/// The size of an address among a kernel's arguments.
pub(crate) const WORD: usize = size_of::<Address>();

/// Every allocation starts at a multiple of this. Libraries choose their kernels by an address's remainder.
pub(crate) const ALIGNMENT: usize = 256;

/// One allocation that a program uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Memory {
    /// A tensor that is made and dropped within the call.
    Temporary(usize),
    /// One of the caller's tensors, which lie elsewhere on each call.
    Input(usize),
    /// One of the results, which lie elsewhere on each call.
    Output(usize),
    /// Data that the call uploads.
    Constant(usize),
    /// Memory that is older than the call, such as a weight, by its start.
    Outside(Address),
}

/// A byte of some memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Place {
    pub(crate) memory: Memory,
    /// A library may point a little before or after the memory that it uses.
    pub(crate) offset: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Access {
    Read,
    /// Written memory may be read as well.
    Write,
}

/// An address among a kernel's arguments.
#[derive(Clone, Copy, Debug, Hash)]
pub(crate) struct Pointer {
    /// Where the address lies in [`KernelCall::arguments`].
    pub(crate) at: usize,
    pub(crate) place: Place,
    pub(crate) access: Access,
}

/// A launch whose addresses are yet to be filled in.
#[derive(Clone, Debug)]
pub(crate) struct KernelCall {
    pub(crate) kernel: Kernel,
    pub(crate) config: LaunchConfig,
    /// The arguments end to end, with zeros for the pointers.
    pub(crate) arguments: Vec<u8>,
    /// The addresses among the arguments, in the order in which they lie there.
    pub(crate) pointers: Vec<Pointer>,
}

/// One operation of candle's.
#[derive(Clone, Debug)]
pub(crate) struct Step {
    pub(crate) kind: StepKind,
    pub(crate) calls: Vec<KernelCall>,
    /// Memory that each call may use, whether or not it points there.
    pub(crate) implied: Vec<(Memory, Access)>,
}

#[derive(Clone, Debug)]
pub(crate) enum StepKind {
    /// A kernel whose parameters are listed in `kernels`.
    Known(KnownKernel),
    /// cuBLAS's kernels for a product, and the places of its three matrices.
    Product(Product, [Place; 3]),
    /// A kernel of `fusion`'s.
    Generated,
    /// Kernels that may share state with any other, and so keep their place among all of them.
    Unknown,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Program {
    pub(crate) steps: Vec<Step>,
    /// The size of each temporary.
    pub(crate) temporaries: Vec<usize>,
    pub(crate) constants: Arc<[Vec<u8>]>,
    /// The size of each input, output and outside allocation.
    pub(crate) sizes: FxHashMap<Memory, usize>,
}

impl Place {
    pub(crate) fn start_of(memory: Memory) -> Self {
        Self { memory, offset: 0 }
    }
}

impl KernelCall {
    /// Takes the addresses at `pointers` out of a launch.
    pub(crate) fn of(
        kernel: Kernel,
        config: LaunchConfig,
        mut arguments: Vec<u8>,
        pointers: Vec<Pointer>,
    ) -> Self {
        for pointer in &pointers {
            arguments[pointer.at..][..WORD].fill(0);
        }
        Self {
            kernel,
            config,
            arguments,
            pointers,
        }
    }
}

/// The word that starts at byte `at` of some arguments.
pub(crate) fn word_at(arguments: &[u8], at: usize) -> Address {
    Address::from_ne_bytes(*arguments[at..].first_chunk().expect("a word lies there"))
}

/// The bytes of each of a kernel's parameters, among its arguments.
pub(crate) fn parameters(kernel: &Kernel) -> impl Iterator<Item = std::ops::Range<usize>> {
    kernel.parameter_sizes().iter().scan(0, |end, size| {
        *end += size;
        Some(*end - size..*end)
    })
}

impl Step {
    pub(crate) fn of(kind: StepKind, call: KernelCall) -> Self {
        Self {
            kind,
            calls: vec![call],
            implied: Vec::new(),
        }
    }

    pub(crate) fn is_unknown(&self) -> bool {
        matches!(self.kind, StepKind::Unknown)
    }

    pub(crate) fn pointers(&self) -> impl Iterator<Item = &Pointer> {
        self.calls.iter().flat_map(|call| &call.pointers)
    }

    /// All the memory that the step uses. The same memory may come more than once.
    pub(crate) fn uses(&self) -> impl Iterator<Item = (Memory, Access)> {
        let direct = self.pointers().map(|one| (one.place.memory, one.access));
        direct.chain(self.implied.iter().copied())
    }
}

impl Program {
    /// All the memory that the steps use. The same memory may come more than once.
    pub(crate) fn uses(&self) -> impl Iterator<Item = (Memory, Access)> {
        self.steps.iter().flat_map(Step::uses)
    }

    /// The memory that some step may write.
    pub(crate) fn written(&self) -> FxHashSet<Memory> {
        let writes = self.uses().filter(|&(_, access)| access == Access::Write);
        writes.map(|(memory, _)| memory).collect()
    }

    /// A program with the same memory as this one, and with other steps.
    pub(crate) fn with_steps(&self, steps: Vec<Step>) -> Self {
        Self {
            steps,
            temporaries: self.temporaries.clone(),
            constants: self.constants.clone(),
            sizes: self.sizes.clone(),
        }
    }

    pub(crate) fn bytes_of(&self, memory: Memory) -> usize {
        match memory {
            Memory::Temporary(index) => self.temporaries[index],
            Memory::Constant(index) => self.constants[index].len(),
            _ => self.sizes[&memory],
        }
    }

    /// Adds a temporary of this size.
    pub(crate) fn add_temporary(&mut self, bytes: usize) -> Memory {
        self.temporaries.push(bytes);
        Memory::Temporary(self.temporaries.len() - 1)
    }

    /// Makes every step use the new memory of each pair in place of the old.
    pub(crate) fn rename(&mut self, names: &FxHashMap<Memory, Memory>) {
        let rename = |memory: &mut Memory| *memory = *names.get(memory).unwrap_or(memory);
        for step in &mut self.steps {
            for pointer in step.calls.iter_mut().flat_map(|call| &mut call.pointers) {
                rename(&mut pointer.place.memory);
            }
            for (memory, _) in &mut step.implied {
                rename(memory);
            }
            if let StepKind::Product(_, places) = &mut step.kind {
                for place in places {
                    rename(&mut place.memory);
                }
            }
        }
    }
}
