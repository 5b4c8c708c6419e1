//! A program as one of the core's graphs.

mod issue;

use cuda_graph::{Arena, Graph, GraphExec, GraphOptions, Queue, Result, Stream};

use crate::program::Program;
pub(crate) use issue::Ends;
use issue::{Constants, EndArgument, Issuer};

/// A graph that reads its inputs and writes its outputs wherever they lie, so that it holds no copy of either.
pub(crate) struct Frozen {
    exec: GraphExec,
    /// Each with the address that the exec has for it now.
    end_arguments: Vec<(EndArgument, Option<u64>)>,
    constant_bytes: usize,
}

impl Frozen {
    /// With `is_chain`, no two kernels overlap.
    pub(crate) fn build(program: &Program, arena: &Arena, is_chain: bool) -> Result<Self> {
        let device = arena.device();
        let constants = Constants::upload(program, &*Stream::per_thread(&device)?)?;
        let record = |q: &mut Queue<'_>| {
            let ends = Ends::default();
            let mut issuer = Issuer::new(q, program, &constants, &ends, is_chain)?;
            for (at, step) in program.steps.iter().enumerate() {
                // SAFETY: nothing runs before `launch`, whose caller makes this promise.
                unsafe { issuer.issue(q, step) }?;
                issuer.release(at, step);
            }
            Ok::<_, cuda_graph::Error>(issuer.end_arguments)
        };
        let (graph, end_arguments) =
            Graph::record_with(&device, GraphOptions::new().arena(arena), record)?;
        Ok(Self {
            exec: graph.instantiate()?,
            end_arguments: end_arguments.into_iter().map(|one| (one, None)).collect(),
            constant_bytes: constants.bytes(),
        })
    }

    /// The memory that it holds outside its arena.
    pub(crate) fn own_bytes(&self) -> usize {
        self.constant_bytes
    }

    /// # Safety
    /// The program's kernels are loaded and its outside memory is live, until the work is done. So are `ends`, which
    /// have the sizes that the program was traced with.
    pub(crate) unsafe fn launch(&mut self, ends: &Ends, stream: &Stream) -> Result<()> {
        for (argument, current) in &mut self.end_arguments {
            let address = ends.address_of(argument.place);
            if let Some(address) = address.filter(|_| address != *current) {
                // SAFETY: the caller's promise.
                unsafe {
                    self.exec
                        .set_arg(argument.node, argument.parameter, address)
                }?;
                *current = Some(address);
            }
        }
        self.exec.launch(stream)
    }
}
