//! The times of the nodes in one launch, and their critical path.

use std::cmp::Reverse;
use std::fmt::Write;
use std::time::Duration;

use crate::device::Event;
use crate::error::Result;
use crate::graph::{NodeKind, title};
use crate::node_id::NodeId;
use crate::plan::{EventPair, Node, Plan};

/// When one node ran, and for how long, in a [`Profile`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct NodeTime {
    /// The node's id.
    pub id: NodeId,
    /// What the node does.
    pub kind: NodeKind,
    /// The node's label, or else its kernel's name or its kind.
    pub name: String,
    /// When the node was able to start, counted from the start of the first node.
    pub start: Duration,
    /// How long the node took from `start`, the [overhead](Profile::overhead) included.
    pub duration: Duration,
    /// Whether the node lies on the critical path, which is the path whose work adds up to the most
    /// time.
    pub critical: bool,
}

/// The times of one launch, from [`GraphExec::profile`](crate::GraphExec::profile).
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Profile {
    /// Every node outside conditionals' bodies. A child or a conditional is timed whole.
    pub nodes: Vec<NodeTime>,
    /// The time from the start of the first node to the end of the last.
    pub total: Duration,
    /// The time that measuring adds to each node, which is the median time measured for an empty
    /// node.
    pub overhead: Duration,
}

impl Profile {
    /// Reads the finished `probes` around the nodes of `plan`. `origin` was recorded before the launch, and
    /// `empty` were around empty nodes.
    pub(crate) fn of(
        plan: &Plan,
        probes: &[Option<EventPair>],
        origin: &Event,
        empty: &[Option<EventPair>],
    ) -> Result<Self> {
        let elapsed = |[start, end]: &EventPair| end.elapsed_since(start);
        let idle = empty.iter().flatten().map(elapsed);
        let mut idle = idle.collect::<Result<Vec<_>>>()?;
        idle.sort_unstable();
        let mut nodes = Vec::new();
        for (index, (Node { work, label, .. }, probe)) in plan.nodes.iter().zip(probes).enumerate()
        {
            let Some([start, end]) = probe else { continue };
            nodes.push(NodeTime {
                id: plan.id_of(index),
                kind: NodeKind::of(&work.action),
                name: label
                    .as_deref()
                    .map_or_else(|| title(&work.action), Into::into),
                start: start.elapsed_since(origin)?,
                duration: end.elapsed_since(start)?,
                critical: false,
            });
        }
        let starts = nodes.iter().map(|node| node.start);
        let first = starts.min().unwrap_or_default();
        let mut total = Duration::ZERO;
        for node in &mut nodes {
            node.start -= first;
            total = total.max(node.start + node.duration);
        }
        let overhead = idle[idle.len() / 2];
        let mut profile = Self {
            nodes,
            total,
            overhead,
        };
        profile.mark_critical_path(plan);
        Ok(profile)
    }

    fn mark_critical_path(&mut self, plan: &Plan) {
        // For each node: the work on the longest path that ends with it, that path's length, and
        // the node before it there.
        let mut best = vec![(Duration::ZERO, 0, None); plan.nodes.len()];
        for node in &self.nodes {
            let deps = plan.shown_deps(&plan.nodes[node.id.index()]).into_iter();
            let before = deps.map(|dep| dep as usize).max_by_key(|&dep| best[dep]);
            let (work, length, _) = before.map_or((Duration::ZERO, 0, None), |dep| best[dep]);
            let own = node.duration.saturating_sub(self.overhead);
            best[node.id.index()] = (work + own, length + 1, before);
        }
        let mut next = (0..best.len()).max_by_key(|&index| best[index]);
        for node in self.nodes.iter_mut().rev() {
            node.critical = next == Some(node.id.index());
            if node.critical {
                next = best[node.id.index()].2;
            }
        }
    }

    /// Formats the profile as a Chrome trace, which Perfetto opens. The critical path has a track
    /// of its own, and the process's name states the overhead.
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
                track = match tracks.peek() {
                    Some(&Reverse((end, free))) if end <= node.start => {
                        tracks.pop();
                        free
                    }
                    _ => tracks.len() + 1,
                };
                tracks.push(Reverse((node.start + node.duration, track)));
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
