//! Timing each node of one launch.

use std::fmt::Write;
use std::time::Duration;

use super::disable::blanked;
use super::handle::Source;
use super::inspect::title;
use super::instance::Instance;
use super::{ExecOptions, GraphExec, NodeKind};
use crate::device::{After, Event, Stream};
use crate::error::{Result, bail};
use crate::node_id::NodeId;
use crate::queue::{Node, Plan, Probe, Work, emit};
use crate::runtime::cuda;

/// How many empty nodes are timed to find the overhead.
const CALIBRATION: u32 = 15;

/// When one node ran.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct NodeTime {
    /// Its id.
    pub id: NodeId,
    /// What it does.
    pub kind: NodeKind,
    /// Its label, or else its kernel's name or its kind.
    pub name: String,
    /// When it could start, counted from the first node.
    pub start: Duration,
    /// How long it took from then, the [overhead](Profile::overhead) included.
    pub duration: Duration,
    /// Whether it lies on the path whose work adds up to the most time.
    pub critical: bool,
}

/// The times of one launch, from [`GraphExec::profile`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Profile {
    /// Every node outside conditionals' bodies. A child or a conditional is timed whole.
    pub nodes: Vec<NodeTime>,
    /// From the first node's start to the last one's end.
    pub total: Duration,
    /// What measuring adds to each node: the median time measured for an empty one.
    pub overhead: Duration,
}

impl GraphExec {
    /// Launches it once with an event before and after each node, and waits for the times.
    ///
    /// It is a real launch, with the usual effects. An exec that was adopted, or captured with
    /// foreign work, cannot be profiled.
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
    pub fn profile(&self, stream: &Stream) -> Result<Profile> {
        let line = self.line_of(stream)?;
        let empty = calibrate(stream)?;
        let origin = Event::with_timing(&self.device())?;
        let (plan, probes) = self.change(|state| {
            if !state.plan.is_complete() {
                bail!(
                    Unsupported,
                    "the graph holds nodes that other code made, so it cannot be built \
                     again with probes; use Graph::record"
                );
            }
            state.check_outside_allocations()?;
            let (instance, probes) =
                probed(&blanked(&state.plan, state.disabled.keys()), &state.options)?;
            stream.record_event(&origin)?;
            self.device()
                .run_relaxed(|| state.launch_as(instance.raw.raw(), line, None))?;
            self.count_launch(state);
            state.retire((instance, probes.clone(), state.plan.clone()));
            Ok((state.plan.clone(), probes))
        })?;
        stream.synchronize()?;

        let mut idle = empty
            .iter()
            .flatten()
            .map(|[start, end]| end.elapsed_since(start))
            .collect::<Result<Vec<_>>>()?;
        idle.sort_unstable();
        let mut profile = Profile {
            nodes: Vec::new(),
            total: Duration::ZERO,
            overhead: idle[idle.len() / 2],
        };
        for (index, (node, probe)) in plan.nodes.iter().zip(&probes).enumerate() {
            let Some([start, end]) = probe else { continue };
            let name = node
                .label
                .as_deref()
                .map_or_else(|| title(&node.work.action), Into::into);
            let (start, duration) = (start.elapsed_since(&origin)?, end.elapsed_since(start)?);
            profile.nodes.push(NodeTime {
                id: plan.id_of(index),
                kind: NodeKind::of(&node.work.action),
                name,
                start,
                duration,
                critical: false,
            });
        }
        let first = profile
            .nodes
            .iter()
            .map(|node| node.start)
            .min()
            .unwrap_or_default();
        profile
            .nodes
            .iter_mut()
            .for_each(|node| node.start -= first);
        profile.total = profile
            .nodes
            .iter()
            .map(|node| node.start + node.duration)
            .max()
            .unwrap_or_default();
        profile.mark_critical_path(&plan);
        Ok(profile)
    }
}

fn probed(plan: &Plan, options: &ExecOptions) -> Result<(Instance, Vec<Option<Probe>>)> {
    let probe = |node: &Node| {
        (node.scope == 0)
            .then(|| {
                Ok([
                    Event::with_timing(&plan.device)?,
                    Event::with_timing(&plan.device)?,
                ])
            })
            .transpose()
    };
    let probes = plan.nodes.iter().map(probe).collect::<Result<Vec<_>>>()?;
    let (raw, handles) = emit(plan, &probes)?;
    Ok((
        Instance::new(&Source::new(raw, plan.traits(), handles), plan, options)?,
        probes,
    ))
}

/// Launches a chain of probed empty nodes.
fn calibrate(stream: &Stream) -> Result<Vec<Option<Probe>>> {
    let mut plan = Plan::new(stream.device());
    let empty = Node::new(Work::empty(), 0);
    plan.nodes.extend((0..CALIBRATION).map(|index| Node {
        deps: index.checked_sub(1).into_iter().collect(),
        ..empty.clone()
    }));
    let (instance, probes) = probed(&plan, &ExecOptions::default())?;
    let line = stream.ready()?;
    plan.device
        // SAFETY: both handles are live, and the exec and its events are kept until it has run.
        .run_relaxed(|| unsafe { cuda!(cudaGraphLaunch(instance.raw.raw(), line.raw())) })?;
    line.advance(false);
    plan.device
        .retire(After::latest(line), (instance, probes.clone()));
    Ok(probes)
}

impl Profile {
    fn mark_critical_path(&mut self, plan: &Plan) {
        // For each node: the work on the longest path that ends with it, that path's length, and
        // the node before it there.
        let mut best = vec![(Duration::ZERO, 0, None); plan.nodes.len()];
        for node in &self.nodes {
            let before = plan.nodes[node.id.index()]
                .deps
                .iter()
                .map(|&dep| dep as usize)
                .max_by_key(|&dep| best[dep]);
            let (work, length, _) = before.map_or((Duration::ZERO, 0, None), |dep| best[dep]);
            best[node.id.index()] = (
                work + node.duration.saturating_sub(self.overhead),
                length + 1,
                before,
            );
        }
        let mut next = (0..best.len()).max_by_key(|&index| best[index]);
        for node in self.nodes.iter_mut().rev() {
            node.critical = next == Some(node.id.index());
            if node.critical {
                next = best[node.id.index()].2;
            }
        }
    }

    /// The profile in Chrome's trace format, which Perfetto opens. The critical path has a track of
    /// its own, and the process's name states the overhead.
    pub fn to_chrome_trace(&self) -> String {
        let micros = |time: Duration| time.as_secs_f64() * 1e6;
        let overhead = micros(self.overhead);
        let mut json = format!(
            "{{\"displayTimeUnit\":\"ns\",\"otherData\":{{\"overhead_us\":{overhead:.3}}},\"traceEvents\":[\n\
             {{\"ph\":\"M\",\"pid\":1,\"name\":\"process_name\",\"args\":{{\"name\":\"cuda-graph (measuring adds about {overhead:.1} us to each node)\"}}}}"
        );
        let mut order: Vec<_> = self.nodes.iter().collect();
        order.sort_by_key(|node| node.start);
        // Nodes that overlap need separate tracks. The one that falls free first is on top.
        let mut tracks = std::collections::BinaryHeap::new();
        for node in order {
            let mut track = 0;
            if !node.critical {
                let free = tracks
                    .peek()
                    .is_some_and(|&std::cmp::Reverse((end, _))| end <= node.start);
                track = if free {
                    tracks.pop().map_or(0, |first| first.0.1)
                } else {
                    tracks.len() + 1
                };
                tracks.push(std::cmp::Reverse((node.start + node.duration, track)));
            }
            let _ = write!(
                json,
                ",\n{{\"ph\":\"X\",\"pid\":1,\"tid\":{},\"name\":{},\"cat\":\"{}\",\"ts\":{:.3},\"dur\":{:.3},\"args\":{{\"node\":{},\"critical\":{}}}}}",
                track + 1,
                quote(&node.name),
                node.kind,
                micros(node.start),
                micros(node.duration),
                node.id.index(),
                node.critical
            );
        }
        for track in 0..=tracks.len() {
            let name = if track == 0 {
                "critical path".into()
            } else {
                format!("beside it {track}")
            };
            let _ = write!(
                json,
                ",\n{{\"ph\":\"M\",\"pid\":1,\"tid\":{},\"name\":\"thread_name\",\"args\":{{\"name\":\"{name}\"}}}}",
                track + 1
            );
        }
        json + "\n]}\n"
    }
}

fn quote(text: &str) -> String {
    let escape = |c: char| match c {
        '"' | '\\' => format!("\\{c}"),
        c if c < ' ' => format!("\\u{:04x}", c as u32),
        c => c.to_string(),
    };
    format!("\"{}\"", text.chars().map(escape).collect::<String>())
}
