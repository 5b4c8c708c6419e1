//! Executable graphs: instantiating one, and unfolding it into tasks.

use std::collections::BTreeMap;
use std::sync::Arc;

use cuda_graph_sys::cudaGraphConditionalNodeType;

use super::Sim;
use super::error::{INVALID, Result, ensure};
use super::graph::{Kind, Node};
use super::handle::Handle;
use super::host::UserObject;
use super::memory::{Memory, Space};
use super::schedule::{Origin, Point};
use super::stream::Mark;
use super::work::{Condition, Work};
use crate::{Violation, ViolationKind};

/// An exec's copy of one graph.
#[derive(Clone)]
pub struct Part {
    pub nodes: Vec<Node>,
    order: Vec<usize>,
}

/// All that a launch runs and retains. Launches share it, and a patch copies it first.
#[derive(Clone, Default)]
pub struct Plan {
    pub root: Handle,
    /// The root, its children and its bodies, under the handles of the graphs that they copy.
    pub parts: BTreeMap<Handle, Part>,
    pub conditions: BTreeMap<u64, Arc<Condition>>,
    pub objects: BTreeMap<Handle, Vec<Arc<UserObject>>>,
}

impl Plan {
    pub fn kinds(&self) -> impl Iterator<Item = &Kind> {
        self.parts
            .values()
            .flat_map(|part| &part.nodes)
            .map(|node| &node.kind)
    }

    pub fn fills_unmapped(&self, memory: &Memory) -> bool {
        self.kinds().any(
            |kind| matches!(kind, Kind::Work(Work::Fill(fill)) if fill.to.lacks_memory(memory)),
        )
    }
}

pub struct Exec {
    pub plan: Arc<Plan>,
    pub auto_free: bool,
    pub node_priorities: bool,
    /// Launches of one exec never overlap.
    pub latest: Option<Point>,
}

fn may_be_in_body(kind: &Kind) -> bool {
    match kind {
        Kind::Work(Work::Copy(copy)) => {
            copy.from.space != Space::Pageable && copy.to.space != Space::Pageable
        }
        Kind::Work(Work::Kernel(_) | Work::Fill(_) | Work::Nothing | Work::Branch(_))
        | Kind::Child(_) => true,
        _ => false,
    }
}

impl Sim {
    pub fn plan(&self, root: Handle) -> Result<Plan> {
        let mut plan = Plan {
            root,
            ..Plan::default()
        };
        let mut stack = vec![(root, false)];
        while let Some((handle, in_body)) = stack.pop() {
            let graph = self.graphs.get(handle)?;
            for node in &graph.nodes {
                ensure(!in_body || may_be_in_body(&node.kind), INVALID)?;
                self.check_names(&node.kind)?;
                if let Kind::Work(Work::Branch(branch)) = &node.kind
                    && branch.kind == cudaGraphConditionalNodeType::cudaGraphCondTypeWhile
                {
                    self.check_loop(branch.bodies[0])?;
                }
                let is_branch = matches!(node.kind, Kind::Work(Work::Branch(_)));
                stack.extend(
                    node.kind
                        .graphs()
                        .iter()
                        .map(|&inner| (inner, in_body || is_branch)),
                );
            }
            for (&handle, (condition, taken)) in &graph.conditions {
                ensure(*taken, INVALID)?;
                plan.conditions.insert(handle, condition.clone());
            }
            plan.objects.insert(handle, graph.objects.clone());
            plan.parts.insert(
                handle,
                Part {
                    nodes: graph.nodes.clone(),
                    order: graph.sorted().ok_or(INVALID)?,
                },
            );
        }
        Ok(plan)
    }

    /// Driver 580 can fault on a loop with a node that is both first and last in its turn.
    fn check_loop(&self, body: Handle) -> Result {
        let body = self.graphs.get(body)?;
        let works = |index: usize| !matches!(body.nodes[index].kind, Kind::Work(Work::Nothing));
        let mut linked = vec![false; body.nodes.len()];
        for index in (0..linked.len()).filter(|&index| works(index)) {
            let mut earlier: Vec<_> = body.nodes[index]
                .edges
                .iter()
                .map(|edge| edge.from)
                .collect();
            while let Some(from) = earlier.pop() {
                if works(from) {
                    (linked[from], linked[index]) = (true, true);
                } else {
                    earlier.extend(body.nodes[from].edges.iter().map(|edge| edge.from));
                }
            }
        }
        if (0..linked.len()).any(|index| works(index) && !linked[index]) {
            let message = "a node of a loop's body has no edge to another that does work";
            return Err(Violation::new(ViolationKind::DriverFault, message).into());
        }
        Ok(())
    }

    /// Fails if a node names something that is gone.
    fn check_names(&self, kind: &Kind) -> Result {
        match kind {
            Kind::Record(event) | Kind::Wait(event) => drop(self.events.get(*event)?),
            Kind::Work(Work::Kernel(launch)) => launch.function.check_loaded()?,
            Kind::Work(Work::Fill(fill)) => drop(self.memory.space(fill.to.address, 1)?),
            Kind::Work(Work::Copy(copy)) => {
                self.memory
                    .space(copy.to.address, 1)
                    .and(self.memory.space(copy.from.address, 1))?;
            }
            _ => {}
        }
        Ok(())
    }

    pub fn launch(&mut self, exec: Handle, stream: Handle) -> Result {
        let Exec {
            plan,
            auto_free,
            node_priorities,
            latest,
        } = self.execs.get(exec)?;
        let (plan, auto_free) = (plan.clone(), *auto_free);
        let priority = (!node_priorities).then_some(self.streams[stream].priority);
        let mut after = self.predecessors(stream);
        after.extend(latest.clone());
        for kind in plan
            .kinds()
            .filter(|kind| matches!(kind, Kind::Record(_) | Kind::Wait(_)))
        {
            self.check_names(kind)?;
        }
        let leftovers = self.account_for_memory_nodes(&plan, auto_free)?;
        let origin = Origin {
            plan: Some(plan.clone()),
            priority,
            ..self.origin(stream)
        };
        let mut start = self
            .schedule
            .add(Work::ResetConditions, origin.clone(), after);
        for address in leftovers {
            start = self
                .schedule
                .add(Work::Free(address), origin.clone(), vec![start]);
        }
        let end = self.unfold(&origin, plan.root, start);
        self.execs[exec].latest = Some(end.clone());
        self.set_tail(stream, end);
        Ok(())
    }

    /// Books a launch's allocations and frees. Gives what the last launch left, to be freed first.
    fn account_for_memory_nodes(&mut self, plan: &Plan, auto_free: bool) -> Result<Vec<usize>> {
        let root = &plan.parts[&plan.root];
        let mut leftovers = Vec::new();
        for node in &root.nodes {
            if let Kind::Work(Work::Allocate(address)) = node.kind
                && self.memory.block(address).owned
            {
                ensure(auto_free, INVALID)?;
                self.disown(address)?;
                leftovers.push(address);
            }
        }
        for &index in &root.order {
            match root.nodes[index].kind {
                Kind::Work(Work::Allocate(address)) => self.own(address)?,
                Kind::Work(Work::Free(address)) => self.disown(address)?,
                _ => {}
            }
        }
        Ok(leftovers)
    }

    /// Adds the tasks of one graph of a launch after `start`, and gives the end of them all.
    pub fn unfold(&mut self, origin: &Origin, graph: Handle, start: Point) -> Point {
        let part = &origin
            .plan
            .as_ref()
            .expect("only a launch is unfolded")
            .parts[&graph];
        let mut ends = vec![start.clone(); part.nodes.len()];
        let mut is_leaf = vec![true; part.nodes.len()];
        for &index in &part.order {
            let node = &part.nodes[index];
            for edge in &node.edges {
                is_leaf[edge.from] = false;
            }
            let mut after: Vec<_> = node
                .edges
                .iter()
                .map(|edge| ends[edge.from].clone())
                .collect();
            after.extend(after.is_empty().then(|| start.clone()));
            if let Kind::Wait(event) = node.kind
                && let Mark::Work(point) = &self.events[event].mark
            {
                after.push(point.clone());
            }
            let work = match &node.kind {
                Kind::Work(work) => work.clone(),
                _ => Work::Nothing,
            };
            ends[index] = self.add_task(work, origin.clone(), after);
            match node.kind {
                Kind::Child(child) => ends[index] = self.unfold(origin, child, ends[index].clone()),
                Kind::Record(event) => self.events[event].mark = Mark::Work(ends[index].clone()),
                _ => {}
            }
        }
        let leaves = ends
            .into_iter()
            .zip(is_leaf)
            .filter_map(|(end, is_leaf)| is_leaf.then_some(end));
        self.schedule.add(
            Work::Nothing,
            origin.clone(),
            leaves.chain([start]).collect(),
        )
    }
}
