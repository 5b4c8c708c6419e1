//! Graphs inside graphs.

use super::Graph;
use crate::error::Result;
use crate::node_id::NodeId;
use crate::op::Action;
use crate::queue::{Queue, Sink, Work};

impl Queue<'_> {
    /// Runs `graph` as one node, which uses every buffer that the graph does.
    ///
    /// Give a child that has scratch an [`Arena`](crate::Arena) other than its parent's: sharing one is
    /// refused once the parent's scratch has addresses, as it has in a capture or after foreign work.
    ///
    /// CUDA forbids conditional and allocation nodes in a child. An eager queue instantiates the
    /// graph for this one launch; to repeat it, keep a [`GraphExec`](crate::GraphExec).
    #[doc(alias = "cudaGraphAddChildGraphNode")]
    pub fn child(&mut self, graph: &Graph) -> Result<NodeId> {
        self.operation(|q| {
            q.device().expect(graph.device(), "graph")?;
            match &mut q.sink {
                Sink::Stream(stream) => graph.instantiate()?.launch(stream).map(|()| NodeId::EAGER),
                Sink::List(recorder) => {
                    let work = graph.as_child();
                    recorder.submit(work.op(), work.child.as_ref())
                }
            }
        })
    }
}

impl Graph {
    pub(super) fn as_child(&self) -> Work {
        Work {
            action: Action::Child(self.source.raw.clone()),
            args: self.plan.as_args(),
            child: Some(self.plan.clone()),
        }
    }
}
