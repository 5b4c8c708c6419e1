//! Stream capture, and the calls that ruin it.

use cuda_graph_sys::{cudaGraphEdgeData, cudaStreamCaptureMode as Mode};

use super::error::{Code, Result, ensure};
use super::graph::{Edge, Kind, PROGRAMMATIC, node_handle, split_node};
use super::handle::Handle;
use super::stream::Role;
use super::{Sim, thread};

pub struct Capture {
    pub graph: Handle,
    /// Begun by `cudaStreamBeginCaptureToGraph`, on a graph that is not its own.
    pub borrowed: bool,
    pub mode: Mode,
    pub thread: u64,
    /// The stream that began it, then those that joined.
    pub streams: Vec<Handle>,
    pub invalidated: bool,
}

/// The nodes that the next captured node will depend on, as the arrays that CUDA lends out.
#[derive(Clone)]
pub struct Frontier {
    pub capture: Handle,
    pub nodes: Vec<Handle>,
    pub data: Vec<cudaGraphEdgeData>,
}

impl Frontier {
    pub fn new(capture: Handle) -> Self {
        Self {
            capture,
            nodes: Vec::new(),
            data: Vec::new(),
        }
    }

    pub fn extend(&mut self, more: impl IntoIterator<Item = (Handle, cudaGraphEdgeData)>) {
        let mut present: std::collections::HashSet<_> = self.nodes.iter().copied().collect();
        for (node, data) in more.into_iter().filter(|&(node, _)| present.insert(node)) {
            self.nodes.push(node);
            self.data.push(data);
        }
    }

    pub fn entries(&self) -> impl Iterator<Item = (Handle, cudaGraphEdgeData)> {
        self.nodes.iter().copied().zip(self.data.iter().copied())
    }
}

impl Sim {
    pub fn capture_of(&self, stream: Handle) -> Option<Handle> {
        self.streams[stream]
            .capture
            .as_ref()
            .map(|frontier| frontier.capture)
    }

    /// Whether `stream` is capturing. Fails if its capture is ruined.
    pub fn capturing(&self, stream: Handle) -> Result<bool> {
        let Some(capture) = self.capture_of(stream) else {
            return Ok(false);
        };
        ensure(
            !self.captures[capture].invalidated,
            Code::cudaErrorStreamCaptureInvalidated,
        )?;
        Ok(true)
    }

    /// Ruins `captures` and fails with `code`, unless there are none.
    pub fn invalidate(&mut self, captures: &[Handle], code: Code) -> Result {
        for &capture in captures {
            self.captures[capture].invalidated = true;
        }
        ensure(captures.is_empty(), code)
    }

    /// For a call that cannot be captured.
    pub fn refuse_capture(&mut self, stream: Handle) -> Result {
        self.capturing(stream)?;
        self.invalidate(
            self.capture_of(stream).as_slice(),
            Code::cudaErrorStreamCaptureUnsupported,
        )
    }

    /// For a call that CUDA deems unsafe during a capture, unless the thread's mode allows it.
    pub fn forbidden_in_capture(&mut self) -> Result {
        let mode = thread::CAPTURE_MODE.get();
        let objects = |capture: &Capture| {
            if capture.thread == thread::id() {
                mode != Mode::cudaStreamCaptureModeRelaxed
                    && capture.mode != Mode::cudaStreamCaptureModeRelaxed
            } else {
                mode == Mode::cudaStreamCaptureModeGlobal
                    && capture.mode == Mode::cudaStreamCaptureModeGlobal
            }
        };
        let ruined: Vec<_> = self
            .captures
            .iter()
            .filter(|(_, capture)| objects(capture))
            .map(|(id, _)| id)
            .collect();
        self.invalidate(&ruined, Code::cudaErrorStreamCaptureUnsupported)
    }

    /// The captures that `stream`, if it is a legacy stream, would have to wait for.
    pub fn captures_blocking(&self, stream: Handle) -> Vec<Handle> {
        let this = &self.streams[stream];
        if this.role != Role::Legacy {
            return Vec::new();
        }
        let blocking = self
            .streams
            .iter()
            .filter(|(_, other)| other.blocks_on(this.device));
        blocking
            .filter_map(|(other, _)| self.capture_of(other))
            .collect()
    }

    pub fn frontier(&mut self, stream: Handle) -> Result<&mut Frontier> {
        Ok(self.streams[stream]
            .capture
            .as_mut()
            .ok_or(Code::cudaErrorIllegalState)?)
    }

    /// Appends a node to the capture of `stream`. If `programmatic`, so are its edges from kernels.
    pub fn capture_node(&mut self, stream: Handle, kind: Kind, programmatic: bool) -> Result {
        let frontier = self.frontier(stream)?.clone();
        let handle = self.captures[frontier.capture].graph;
        let graph = self.graphs.get_mut(handle)?;
        let edges = frontier.entries().map(|(node, data)| {
            let from = split_node(node).1;
            Edge {
                from,
                data: if programmatic && graph.nodes[from].kind.is_kernel() {
                    PROGRAMMATIC
                } else {
                    data
                },
            }
        });
        let node = node_handle(handle, graph.push(kind, edges.collect()));
        *self.frontier(stream)? = Frontier {
            nodes: vec![node],
            data: vec![Default::default()],
            ..frontier
        };
        Ok(())
    }

    /// Makes `stream` wait for an event that was recorded in a capture, which it thereby joins.
    pub fn join_capture(&mut self, stream: Handle, recorded: &Frontier) -> Result {
        let capture = recorded.capture;
        ensure(self.captures.contains(capture), Code::cudaErrorInvalidValue)?;
        ensure(
            !self.captures[capture].invalidated,
            Code::cudaErrorStreamCaptureInvalidated,
        )?;
        match self.capture_of(stream) {
            Some(own) if own == capture => {}
            Some(own) => self.invalidate(&[own, capture], Code::cudaErrorStreamCaptureMerge)?,
            None if self.streams[stream].role == Role::Legacy => {
                self.invalidate(&[capture], Code::cudaErrorStreamCaptureImplicit)?
            }
            None => {
                self.captures[capture].streams.push(stream);
                self.streams[stream].capture = Some(Frontier::new(capture));
            }
        }
        self.frontier(stream)?.extend(recorded.entries());
        Ok(())
    }

    /// Ends a capture whatever its state, and gives its graph if it is sound.
    pub fn end_capture(&mut self, capture: Handle) -> Result<Handle> {
        let capture = self.captures.remove(capture)?;
        let frontiers: Vec<_> = capture
            .streams
            .iter()
            .filter_map(|&s| self.streams[s].capture.take())
            .collect();
        let indices = |frontier: &Frontier| {
            frontier
                .nodes
                .iter()
                .map(|&node| split_node(node).1)
                .collect::<Vec<_>>()
        };
        let joined = self
            .graphs
            .get(capture.graph)?
            .ancestors(indices(&frontiers[0]));
        let code = if capture.thread != thread::id()
            && capture.mode != Mode::cudaStreamCaptureModeRelaxed
        {
            Code::cudaErrorStreamCaptureWrongThread
        } else if capture.invalidated {
            Code::cudaErrorStreamCaptureInvalidated
        } else if frontiers.iter().flat_map(indices).any(|node| !joined[node]) {
            Code::cudaErrorStreamCaptureUnjoined
        } else {
            return Ok(capture.graph);
        };
        if !capture.borrowed {
            self.destroy_graph(capture.graph)?;
        }
        Err(code.into())
    }

    pub fn abandon_capture(&mut self, capture: Handle) {
        self.captures[capture].invalidated = true;
        drop(self.end_capture(capture));
    }
}
