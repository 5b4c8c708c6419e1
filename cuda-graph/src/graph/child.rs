//! Graphs inside graphs.

use super::Graph;
use crate::error::Result;
use crate::node_id::NodeId;
use crate::op::Action;
use crate::plan::NodeWork;
use crate::queue::{Destination, Queue};

impl Queue<'_> {
    /// Runs `graph` as one node, a *child*. For ordering, that node uses every buffer that `graph`
    /// uses.
    ///
    /// If the child has scratch, give it an [`Arena`](crate::Arena) other than its parent's.
    /// Sharing an arena is refused once the parent's scratch has been given addresses, which is the
    /// case in a capture and after foreign work.
    ///
    /// An eager queue instantiates the graph for this one launch. To launch it repeatedly, keep a
    /// [`GraphExec`](crate::GraphExec).
    ///
    /// ```
    /// # use cuda_graph::prelude::*;
    /// # cuda_graph_sim::init();
    /// # let device = Device::new(0)?;
    /// # let stream = Stream::new(&device)?;
    /// let (mut input, mut output) = (stream.alloc::<u32>(1)?, stream.alloc::<u32>(1)?);
    /// let layer = Graph::record(&device, |q| q.copy(&input, &mut output))?;
    /// let model = Graph::record(&device, |q| {
    ///     q.fill(&mut input, 3)?;
    ///     q.child(&layer) // follows the fill, since it reads `input`
    /// })?;
    /// model.instantiate()?.launch(&stream)?;
    /// assert_eq!(stream.download(&output)?, [3]);
    /// # Ok::<(), cuda_graph::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if `graph` has conditional or allocation
    /// nodes, which CUDA forbids in a child.
    #[doc(alias = "cudaGraphAddChildGraphNode")]
    pub fn child(&mut self, graph: &Graph) -> Result<NodeId> {
        self.operation(|destination| {
            destination.device().expect(graph.device(), "graph")?;
            match destination {
                Destination::Stream(stream) => {
                    graph.instantiate()?.launch(stream).map(|()| NodeId::EAGER)
                }
                Destination::Recorder(recorder) => {
                    if let Some(id) = recorder.match_child(&graph.built.raw) {
                        return Ok(id);
                    }
                    let work = graph.as_child();
                    recorder.submit(work.op(), work.child.as_ref())
                }
            }
        })
    }
}

impl Graph {
    pub(crate) fn as_child(&self) -> NodeWork {
        NodeWork {
            action: Action::Child(self.built.raw.clone()),
            args: self.plan.as_args(),
            child: Some(self.plan.clone()),
            is_stand_in: false,
        }
    }
}
