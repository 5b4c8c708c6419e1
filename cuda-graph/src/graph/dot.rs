//! A graph as a picture.

use std::cmp::min_by_key;
use std::collections::{HashMap, VecDeque};
use std::fmt::Write;

use super::{Graph, NodeInfo, NodeKind, title};
use crate::error::Result;
use crate::kernel::Builtin;
use crate::memory::{MemoryRef, Region};
use crate::op::{Action, ConditionalKind, regions};
use crate::plan::{MemoryKey, Node, Plan};
use crate::track::{Access, Usage};

/// Longer lists of buffers, and longer names, are cut short.
const MOST_NAMES: usize = 3;
const MOST_CHARS: usize = 200;

impl Graph {
    /// Describes the graph in Graphviz's DOT language, with each edge labelled by the buffers that
    /// need it. Render the text with `dot -Tsvg`.
    ///
    /// Name buffers with [`DeviceBuffer::named`](crate::DeviceBuffer::named), and nodes with
    /// [`Queue::label`](crate::Queue::label). A dashed edge is one that no buffer needs: it was
    /// added with [`Queue::after`](crate::Queue::after), or comes from stream order.
    #[doc(alias = "cudaGraphDebugDotPrint")]
    pub fn to_dot(&self) -> Result<String> {
        let topology = self.inspect()?;
        let mut picture = DotWriter {
            plan: &self.plan,
            nodes: topology.nodes(),
            numbers: HashMap::new(),
            text: String::new(),
        };
        picture.text.push_str(
            "digraph {\n  graph [fontname=\"Helvetica\", fontsize=10, compound=true, ranksep=0.35];\n  \
             node [fontname=\"Helvetica\", fontsize=11, shape=box, style=\"rounded,filled\", color=\"#666666\"];\n  \
             edge [fontname=\"Helvetica\", fontsize=9, color=\"#666666\", arrowsize=0.7];\n",
        );
        for index in (0..self.len()).filter(|&index| self.plan.nodes[index].scope == 0) {
            picture.node(index);
        }
        let uses: Vec<_> = (self.plan.nodes.iter())
            .map(|node| uses_of(&self.plan, node))
            .collect();
        for (from, to) in topology.edges() {
            let (from, to) = (from.index(), to.index());
            picture.edge(&uses[from], &uses[to], from, to);
        }
        Ok(picture.text + "}\n")
    }
}

/// How a node and its bodies use one buffer, and where among their arguments it first stands.
struct BufferUse<'a> {
    region: &'a Region<'static>,
    position: usize,
    usage: Usage,
}

type NodeUses<'a> = HashMap<MemoryKey, BufferUse<'a>>;

fn uses_of<'a>(plan: &'a Plan, node: &'a Node) -> NodeUses<'a> {
    let (mut uses, mut to_do) = (NodeUses::new(), VecDeque::from([node]));
    while let Some(node) = to_do.pop_front() {
        for (region, access) in regions(&node.work.args) {
            let first = BufferUse {
                region,
                position: uses.len(),
                usage: Usage::default(),
            };
            uses.entry(MemoryKey::of(region))
                .or_insert(first)
                .usage
                .add(region.span, access);
        }
        to_do.extend(
            plan.members_of(node)
                .map(|&member| &plan.nodes[member as usize]),
        );
    }
    uses
}

struct DotWriter<'a> {
    plan: &'a Plan,
    nodes: &'a [NodeInfo],
    /// By slot, a number for each buffer that has no name.
    numbers: HashMap<u32, usize>,
    text: String,
}

impl<'a> DotWriter<'a> {
    fn node(&mut self, index: usize) {
        let (info, work) = (&self.nodes[index], &self.plan.nodes[index].work);
        let used = |at: usize| Some(work.args.get(at)?.memory()?.0);
        let mut lines: Vec<String> = info.label.iter().cloned().collect();
        let name = info.kernel.clone().unwrap_or_else(|| title(&work.action));
        let is_test = name == Builtin::SetCondition.name();
        lines.push(match &work.action {
            _ if is_test => format!("test {}", self.names(used(1).into_iter())),
            Action::Kernel(_, config) => format!("{name} <<<{}, {}>>>", config.grid, config.block),
            Action::Child(child) => format!("{name} of {} nodes", child.summary.nodes),
            Action::Copy(_) if used(0).is_some_and(|source| source.kind().is_constant()) => {
                "upload".into()
            }
            Action::Copy(_) => format!("{name} {}", self.names(used(0).into_iter())),
            _ => name,
        });
        let written =
            regions(&work.args).filter(|(_, access)| *access == Access::Write && !is_test);
        let written = written.map(|(region, _)| region);
        let written = self.names(written.filter(|region| region.kind().is_memory()));
        lines.extend((!written.is_empty()).then(|| format!("writes {written}")));
        let colour = match info.kind {
            kind if is_test || kind == NodeKind::Conditional => "#fae8ff",
            NodeKind::Kernel => "#dbeafe",
            NodeKind::Copy | NodeKind::Fill => "#dcfce7",
            NodeKind::Host => "#fef3c7",
            _ => "#f3f4f6",
        };
        let escaped: Vec<_> = lines.iter().map(|line| escape(line)).collect();
        let label = escaped.join("\\n");
        let _ = writeln!(
            self.text,
            "  n{index} [label=\"{label}\", fillcolor=\"{colour}\"];"
        );
        if let Action::Conditional(branching, bodies) = &work.action {
            for (case, &scope) in bodies.iter().enumerate() {
                self.body(index, *branching, case, scope);
            }
        }
    }

    fn body(&mut self, owner: usize, branching: ConditionalKind, case: usize, scope: u32) {
        let members = &self.plan.scopes[scope as usize].members;
        let Some(first) = members.first() else { return };
        let name = match (branching, case) {
            (ConditionalKind::If, 0) => "then".into(),
            (ConditionalKind::If, _) => "else".into(),
            (ConditionalKind::While, _) => "each turn".into(),
            (ConditionalKind::Switch, case) => format!("case {case}"),
        };
        let _ = writeln!(
            self.text,
            "  subgraph cluster_{scope} {{\n  label=\"{name}\"; labeljust=l; style=rounded; color=\"#c084fc\";"
        );
        for &member in members {
            self.node(member as usize);
        }
        let _ = writeln!(
            self.text,
            "  }}\n  n{owner} -> n{first} [lhead=cluster_{scope}, color=\"#c084fc\", arrowhead=none];"
        );
    }

    fn edge(&mut self, earlier: &NodeUses<'a>, later: &NodeUses<'a>, from: usize, to: usize) {
        // Only the shorter of each two lists is gone through, since one node may have many uses and many edges.
        let shorter = min_by_key(earlier, later, |uses| uses.len());
        let both = shorter
            .keys()
            .filter_map(|key| earlier.get(key).zip(later.get(key)));
        let mut shared: Vec<_> = both
            .filter(|(a, b)| a.usage.conflicts_with(&b.usage))
            .map(|(_, later)| later)
            .collect();
        shared.sort_unstable_by_key(|one| one.position);
        let _ = match self.names(shared.iter().map(|one| one.region)) {
            names if names.is_empty() => writeln!(self.text, "  n{from} -> n{to} [style=dashed];"),
            names => writeln!(
                self.text,
                "  n{from} -> n{to} [label=\" {}\"];",
                escape(&names)
            ),
        };
    }

    fn names<'r>(&mut self, regions: impl Iterator<Item = &'r Region<'static>>) -> String {
        let mut names = Vec::new();
        for name in regions.map(|region| self.name(region)) {
            if names.len() == MOST_NAMES && !names.contains(&name) {
                return names.join(", ") + ", ...";
            }
            names.extend((!names.contains(&name)).then_some(name));
        }
        names.join(", ")
    }

    fn name(&mut self, region: &Region<'_>) -> String {
        match &region.memory {
            MemoryRef::Scratch { index, .. } => match self.plan.layout.names.get(index) {
                Some(name) => name.to_string(),
                None => format!("scratch {index}"),
            },
            MemoryRef::Condition { .. } => "condition".into(),
            MemoryRef::Real(resource) => resource.name().map(Into::into).unwrap_or_else(|| {
                let next = self.numbers.len();
                let kind = if resource.kind.is_memory() {
                    "buffer"
                } else {
                    "closure"
                };
                let number = self.numbers.entry(resource.slot).or_insert(next);
                format!("{kind} {number}")
            }),
        }
    }
}

/// Graphviz reads backslash sequences and HTML entities in labels.
fn escape(text: &str) -> String {
    let mut escaped = String::new();
    for c in text.chars().take(MOST_CHARS) {
        match c {
            '"' | '\\' => escaped.extend(['\\', c]),
            '&' => escaped.push_str("&amp;"),
            '\n' => escaped.push_str("\\n"),
            c if c.is_control() => escaped.push(' '),
            c => escaped.push(c),
        }
    }
    if text.chars().nth(MOST_CHARS).is_some() {
        escaped.push_str("...");
    }
    escaped
}
