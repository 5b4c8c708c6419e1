//! Timing each node of one launch.

use super::disable::blanked;
use super::instance::{Instance, shaped};
use super::measure::{Profile, event_pair};
use super::{ExecOptions, GraphExec};
use crate::device::{Event, ReleaseAfter, Stream};
use crate::error::{Result, bail};
use crate::graph::BuiltGraph;
use crate::plan::{EdgeOrigin, EventPair, Node, NodeWork, Plan, Vertex, emit};
use crate::runtime::cuda;

/// How many empty nodes are timed to find the overhead.
const CALIBRATION: u32 = 15;

impl GraphExec {
    /// Launches the exec once with an event before and after each node, waits for it, and returns
    /// the time of each node.
    ///
    /// This is a real launch, with the usual effects on buffers.
    ///
    /// ```
    /// # use cuda_graph::prelude::*;
    /// # cuda_graph_sim::init();
    /// # let device = Device::new(0)?;
    /// # let stream = Stream::new(&device)?;
    /// let mut values = stream.alloc::<u32>(1 << 16)?;
    /// let exec = Graph::record(&device, |q| q.label("clear").fill(&mut values, 0))?.instantiate()?;
    /// let trace = exec.profile(&stream)?.to_chrome_trace(); // for ui.perfetto.dev
    /// assert!(trace.contains("clear"));
    /// # Ok::<(), cuda_graph::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if the exec's graph was
    /// [adopted](crate::Graph::from_raw) from a raw handle, or was captured with
    /// [foreign](crate#terms) work.
    pub fn profile(&self, stream: &Stream) -> Result<Profile> {
        let line = self.timeline_of(stream)?;
        let empty = calibrate(stream)?;
        let origin = Event::with_timing(&self.device())?;
        let (plan, probes) = self.change(|state| {
            let plan = state.plan().clone();
            if !plan.is_complete() {
                bail!(
                    Unsupported,
                    "the graph holds nodes that other code made, so it cannot be built \
                     again with probes; use Graph::record"
                );
            }
            state.uses.check_allocations(&plan)?;
            let blanked = blanked(&plan, state.description.disabled().keys());
            let (instance, probes) =
                probed(&*shaped(&blanked, state.instance.shape)?, &state.options)?;
            stream.record_event(&origin)?;
            self.device()
                .run_relaxed(|| state.uses.launch(&plan, instance.raw(), line, None, None))?;
            self.count_launch(state);
            state.uses.retire((instance, probes.clone(), plan.clone()));
            Ok((plan, probes))
        })?;
        stream.synchronize()?;

        Profile::of(&plan, &probes, &origin, &empty)
    }
}

/// An instance of `plan` that records an event before and after each node.
fn probed(plan: &Plan, options: &ExecOptions) -> Result<(Instance, Vec<Option<EventPair>>)> {
    let probe = |node: &Node| {
        (node.scope == 0)
            .then(|| event_pair(plan.device))
            .transpose()
    };
    let probes = plan.nodes.iter().map(probe).collect::<Result<Vec<_>>>()?;
    let (raw, handles) = emit(plan, &probes)?;
    let built = BuiltGraph::new(raw, plan.summary(), handles);
    Ok((Instance::new(&built, plan, options)?, probes))
}

/// Launches a chain of probed empty nodes.
fn calibrate(stream: &Stream) -> Result<Vec<Option<EventPair>>> {
    let mut plan = Plan::new(stream.device());
    for index in 0..CALIBRATION {
        let mut node = Node::new(NodeWork::empty(), 0);
        node.add_edges(EdgeOrigin::Added, index.checked_sub(1).map(Vertex::Node));
        plan.push(node);
    }
    let (instance, probes) = probed(&plan, &ExecOptions::default())?;
    let line = stream.ready()?;
    plan.device
        // SAFETY: both handles are live, and the exec and its events are kept until it has run.
        .run_relaxed(|| unsafe { cuda!(cudaGraphLaunch(instance.raw(), line.raw())) })?;
    line.advance(false);
    plan.device
        .retire(ReleaseAfter::latest(line), (instance, probes.clone()));
    Ok(probes)
}
