//! [`Replay`].

use candle_core::{Result, Tensor};
use cuda_graph::{ErrorKind, GraphExec, Stream};

use super::{cuda_error, tensors};

/// A graph, with the tensors that it reads its inputs from and writes its outputs to.
pub(super) struct Replay {
    pub(super) exec: GraphExec,
    pub(super) inputs: Vec<Tensor>,
    pub(super) outputs: Vec<Tensor>,
    /// What the graph allocates on each launch, which for an imported one is nothing.
    pub(super) temporary_bytes: usize,
    /// What an imported graph needs of the arena.
    pub(super) arena_bytes: usize,
}

/// Whether a call was launched. If not, none of its work has run.
pub(super) enum Launched {
    Yes(Vec<Tensor>),
    /// A tensor that the graph uses has been freed.
    Stale,
    OutOfMemory,
}

impl Replay {
    pub(super) fn call(&self, stream: &Stream, inputs: &[&Tensor]) -> Result<Launched> {
        tensors::copy_into(&self.inputs, inputs.iter().copied())?;
        match self.exec.launch(stream) {
            Ok(()) => tensors::copies(&self.outputs).map(Launched::Yes),
            Err(error) if error.kind() == ErrorKind::Check => {
                log::warn!("a graph of a candle function will be made again: {error}");
                Ok(Launched::Stale)
            }
            Err(error) if error.kind() == ErrorKind::OutOfMemory => Ok(Launched::OutOfMemory),
            Err(error) => Err(cuda_error(error)),
        }
    }

    /// The memory that it shares with no other graph.
    pub(super) fn own_bytes(&self) -> usize {
        let bytes = |tensor: &Tensor| tensor.elem_count() * tensor.dtype().size_in_bytes();
        self.temporary_bytes
            + self
                .inputs
                .iter()
                .chain(&self.outputs)
                .map(bytes)
                .sum::<usize>()
    }
}
