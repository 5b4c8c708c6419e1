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
}

impl Replay {
    /// Gives `None`, having launched nothing, if a tensor that the graph uses has been freed.
    pub(super) fn call(&self, stream: &Stream, inputs: &[&Tensor]) -> Result<Option<Vec<Tensor>>> {
        tensors::copy_into(&self.inputs, inputs.iter().copied())?;
        match self.exec.launch(stream) {
            Ok(()) => tensors::copies(&self.outputs).map(Some),
            Err(error) if error.kind() == ErrorKind::Audit => {
                log::warn!("a graph of a candle function will be made again: {error}");
                Ok(None)
            }
            Err(error) => Err(cuda_error(error)),
        }
    }

    pub(super) fn bytes(&self) -> usize {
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
