//! A program as one of the core's graphs.

mod issue;

use cuda_graph::{Arena, Graph, GraphExec, GraphOptions, Queue, Result, Stream};

use crate::program::{Address, Memory, Place, Program};
use issue::{Constants, EndArgument, issue};

/// Where one call's inputs and outputs lie.
#[derive(Default)]
pub(crate) struct Ends {
    pub(crate) inputs: Vec<Address>,
    pub(crate) outputs: Vec<Address>,
}

impl Ends {
    fn address_of(&self, Place { memory, offset }: Place) -> Address {
        let start = match memory {
            Memory::Input(index) => self.inputs[index],
            Memory::Output(index) => self.outputs[index],
            _ => unreachable!("all other memory has one address"),
        };
        start.wrapping_add_signed(offset)
    }
}

/// A graph that reads its inputs and writes its outputs wherever they lie, so that it holds no copy of either.
pub(crate) struct Frozen {
    exec: GraphExec,
    /// The arguments that point into inputs and outputs, each with the address that the exec has for it now.
    end_arguments: Vec<(EndArgument, Address)>,
    constant_bytes: usize,
}

impl Frozen {
    /// With `is_chain`, no two kernels overlap.
    pub(crate) fn build(program: &Program, arena: &Arena, is_chain: bool) -> Result<Self> {
        let device = arena.device();
        let constants = Constants::upload(program, &*Stream::per_thread(&device)?)?;
        let record = |q: &mut Queue<'_>| {
            // SAFETY: nothing runs before `launch`, whose caller makes this promise.
            unsafe { issue(q, program, &constants, is_chain) }
        };
        let (graph, end_arguments) =
            Graph::record_with(&device, GraphOptions::new().arena(arena), record)?;
        Ok(Self {
            exec: graph.instantiate()?,
            end_arguments: end_arguments.into_iter().map(|one| (one, 0)).collect(),
            constant_bytes: constants.bytes(),
        })
    }

    /// The memory that the graph holds outside its arena.
    pub(crate) fn own_bytes(&self) -> usize {
        self.constant_bytes
    }

    /// # Safety
    /// The program's kernels are loaded and its outside memory is live, until the work is done. So are `ends`, which
    /// have the sizes that the program was traced with.
    pub(crate) unsafe fn launch(&mut self, ends: &Ends, stream: &Stream) -> Result<()> {
        for (argument, current) in &mut self.end_arguments {
            let address = ends.address_of(argument.place);
            if address != *current {
                // SAFETY: the caller's promise.
                unsafe {
                    self.exec
                        .set_arg(argument.node, argument.parameter, address)
                }?;
                *current = address;
            }
        }
        self.exec.launch(stream)
    }
}
