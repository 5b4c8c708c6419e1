//! Fitting a recording's edges to what the driver runs well.
//!
//! The driver launches a few long chains in almost no time, but each short one costs it about a microsecond, and
//! instantiating is quadratic in a graph's width. So the nodes are dealt into *lanes*, in each of which every node
//! follows the last. That implies most of the plan's edges, and those are left out. Where two wide phases meet, a
//! join becomes an idle kernel, which the driver runs several times faster than an empty node.
//!
//! Edges are added only in the order of issue, and never put work behind a gate that it did not depend on. The
//! result depends on the plan's edges and the kinds of its nodes, and on nothing that a patch can change.
//!
//! Lanes make slow kernels take turns, and nothing here can tell which those are. So an exec times its launches,
//! and may ask for the [`Shape`] that has no lanes.

use std::mem;

use rustc_hash::FxHashSet;
use smallvec::SmallVec;

use super::Order;
use super::chains::{ChainLink, Chains};
use crate::kernel::has_priority;
use crate::op::Action;
use crate::plan::{Node, Plan, Vertex};
use crate::track::{Gates, count_steps};

/// More lanes run tiny kernels no faster, and make a launch slower.
pub(crate) const LANES: usize = 32;
/// A graph of many chains gets this many lanes freely, and more only for work that would run at the same time.
/// A chain whose side inputs come from several lanes runs no faster than its capture, and from one much faster.
const FREE_LANES: usize = 2;
/// A join is worth a kernel if it saves about this many edges.
const EDGES_PER_KERNEL: usize = 100;

/// The two forms in which CUDA can be given a wide recording. Both have idle kernels where wide phases meet.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Shape {
    /// Edges are added to make a few long chains, which is best for fast kernels.
    #[default]
    Lanes,
    /// No node waits for more than the plan says, which is best for slow kernels.
    Open,
}

/// A plan as CUDA should get it.
#[derive(Default)]
pub(crate) struct DealtPlan {
    /// The nodes of each scope. A scope has no entry here, or an empty one, if its own edges will do.
    pub(crate) scopes: Vec<Vec<LaneNode>>,
    /// How many edges make a node wait only because it shares a lane.
    pub(crate) lane_edges: usize,
}

/// A node or an idle kernel of CUDA's graph, and what it follows.
pub(crate) struct LaneNode {
    pub(crate) vertex: Vertex,
    pub(crate) sources: SmallVec<[Vertex; 2]>,
}

/// For each lane, one more than the place of its last vertex that is known to have finished.
type LaneClock = [u32; LANES];

struct Lane {
    /// The place of the lane's last vertex, and when that ends.
    last: u32,
    end: u32,
    /// How many vertices the chains that were dealt to the lane have yet to add.
    promised: u32,
}

#[derive(Default)]
struct LaneVertex {
    lane: Option<usize>,
    /// What has finished once the vertex has.
    clock: LaneClock,
    /// When the vertex would end if every node took one unit of time.
    end: u32,
    /// For a join that is no kernel, what its followers get their edges from.
    inlined: Option<Vec<u32>>,
}

struct LaneDealer<'a> {
    order: &'a Order,
    chains: Chains,
    /// The lane of each chain, if it has one.
    chain_lanes: Vec<Option<usize>>,
    gates: Gates,
    /// The lanes of the scope that is being dealt, and how many of them it gets freely.
    lanes: Vec<Lane>,
    free_lanes: usize,
    lane_edges: usize,
    /// What is known of the vertex at each place.
    dealt: Vec<LaneVertex>,
}

pub(crate) fn deal_into_lanes(plan: &Plan, shape: Shape, has_idle_kernel: bool) -> DealtPlan {
    let is_wide = wide_scopes(plan);
    if !is_wide.contains(&true) {
        return DealtPlan::default();
    }
    let order = Order::row_of(plan, |node| is_wide[node.scope as usize]);
    let chains = Chains::of(&order);
    let mut dealer = LaneDealer {
        order: &order,
        chain_lanes: vec![None; chains.len()],
        chains,
        gates: Gates::default(),
        lanes: Vec::new(),
        free_lanes: 0,
        lane_edges: 0,
        dealt: Vec::from_iter(order.places().map(|_| LaneVertex::default())),
    };
    // A join lies just before the first node that follows it, and is of that node's scope.
    let (mut places, mut joins) = (vec![Vec::new(); plan.scopes.len()], Vec::new());
    for place in order.places() {
        let node = match order.vertex_at(place) {
            Vertex::Node(index) => Some(&plan.nodes[index as usize]),
            Vertex::Join(_) => None,
        };
        let is_gate = node.is_some_and(|node| node.work.is_gate());
        dealer.gates.push(place, is_gate, order.sources(place));
        joins.push(place);
        if let Some(node) = node {
            places[node.scope as usize].append(&mut joins);
        }
    }
    // The end of an imported kernel that starts early does not show that its source has ended.
    let early_sources: FxHashSet<u32> = plan
        .nodes
        .iter()
        .flat_map(Node::imported_early_sources)
        .collect();
    let may_take_lane = |vertex| match vertex {
        _ if shape == Shape::Open => false,
        Vertex::Node(index) => {
            takes_lane(&plan.nodes[index as usize]) && !early_sources.contains(&index)
        }
        Vertex::Join(_) => true,
    };
    let mut scopes = Vec::new();
    for places in places {
        dealer.begin_scope(&places);
        let mut nodes = Vec::with_capacity(places.len());
        for place in places {
            let (vertex, sources) = (order.vertex_at(place), dealer.sources_of(place));
            let followers = dealer.chains.at(place).followers;
            let is_node = match (vertex, shape) {
                (Vertex::Node(_), _) => true,
                _ if !has_idle_kernel => false,
                (_, Shape::Lanes) => {
                    let [sources, followers] =
                        [order.sources(place).len(), followers].map(|count| count.min(LANES));
                    sources * followers >= EDGES_PER_KERNEL
                }
                (_, Shape::Open) => followers > 1 && sources.len() * followers >= EDGES_PER_KERNEL,
            };
            let sources = dealer.add(place, sources, is_node && may_take_lane(vertex));
            if is_node {
                let sources = sources.iter().map(|&source| order.vertex_at(source));
                let sources = sources.collect();
                nodes.push(LaneNode { vertex, sources });
            } else {
                dealer.dealt[place as usize].inlined = Some(sources);
            }
        }
        scopes.push(nodes);
    }
    DealtPlan {
        scopes,
        lane_edges: dealer.lane_edges,
    }
}

/// For each scope, whether it has a join or more than a few chains. This is quick, since most have neither.
fn wide_scopes(plan: &Plan) -> Vec<bool> {
    let (mut is_continued, mut chains) =
        (vec![false; plan.nodes.len()], vec![0; plan.scopes.len()]);
    for node in &plan.nodes {
        let mut continues = false;
        for edge in &node.edges {
            match edge.from {
                Vertex::Node(from) => {
                    continues = continues || !mem::replace(&mut is_continued[from as usize], true);
                }
                Vertex::Join(_) => chains[node.scope as usize] += LANES + 1,
            }
        }
        chains[node.scope as usize] += usize::from(!continues);
    }
    chains.into_iter().map(|chains| chains > LANES).collect()
}

/// Whether edges may be added to and from a node. Not if the user cares when it starts, or if it may take any time.
fn takes_lane(node: &Node) -> bool {
    match &node.work.action {
        Action::Kernel(function, config) => {
            !node.starts_early() && !has_priority(&config.attributes, &function.raw_attributes)
        }
        Action::Record(_) | Action::Conditional(..) => false,
        _ => !node.work.is_gate(),
    }
}

impl LaneDealer<'_> {
    /// Starts with no lanes on the scope that has these `places`.
    fn begin_scope(&mut self, places: &[u32]) {
        let chain_ends = places
            .iter()
            .filter(|&&place| self.chains.at(place).left == 1);
        self.lanes.clear();
        self.free_lanes = if chain_ends.count() <= LANES {
            LANES
        } else {
            FREE_LANES
        };
    }

    /// The places that a vertex follows, with the joins that are no kernels spelt out.
    fn sources_of(&self, place: u32) -> Vec<u32> {
        let mut sources = Vec::new();
        for source in self.order.sources(place) {
            let inlined = self.dealt[*source as usize].inlined.as_deref();
            sources.extend_from_slice(inlined.unwrap_or(std::slice::from_ref(source)));
        }
        sources
    }

    /// Adds the next vertex of the scope, and returns the places that it needs an edge from.
    fn add(&mut self, place: u32, mut sources: Vec<u32>, takes_lane: bool) -> Vec<u32> {
        let mut vertex = self.follow(&mut sources);
        let chain = self.chains.at(place).chain;
        let lane = takes_lane.then(|| self.lane_for(place, &vertex)).flatten();
        if let Some(own) = self.chain_lanes[chain] {
            self.lanes[own].promised -= 1;
        }
        if let Some(lane) = lane {
            let last = mem::replace(&mut self.lanes[lane].last, place);
            if last != place && vertex.clock[lane] <= last {
                sources.push(last);
                self.lane_edges += 1;
                vertex = self.follow(&mut sources);
            }
            (vertex.lane, vertex.clock[lane]) = (Some(lane), place + 1);
        }
        vertex.end += u32::from(matches!(self.order.vertex_at(place), Vertex::Node(_)));
        if let Some(lane) = lane {
            self.lanes[lane].end = vertex.end;
        }
        self.dealt[place as usize] = vertex;
        sources
    }

    /// A vertex that takes no time and follows `sources`, from which those are taken out that others imply.
    fn follow(&self, sources: &mut Vec<u32>) -> LaneVertex {
        count_steps(sources.len());
        let mut vertex = LaneVertex::default();
        // Latest first, since only a later vertex can imply an earlier one.
        sources.sort_unstable_by(|a, b| b.cmp(a));
        sources.dedup();
        sources.retain(|&place| {
            let source = &self.dealt[place as usize];
            let is_needed = source.lane.is_none_or(|lane| vertex.clock[lane] <= place);
            if is_needed {
                vertex.end = vertex.end.max(source.end);
                vertex.clock =
                    std::array::from_fn(|lane| vertex.clock[lane].max(source.clock[lane]));
            }
            is_needed
        });
        sources.reverse();
        vertex
    }

    /// The lane of the vertex's chain, which is dealt one if it has none that it may go on in.
    fn lane_for(&mut self, place: u32, vertex: &LaneVertex) -> Option<usize> {
        let &ChainLink { chain, left, .. } = self.chains.at(place);
        if let Some(own) = self.chain_lanes[chain] {
            if self.may_join(own, place, vertex) {
                return Some(own);
            }
            self.lanes[own].promised -= left;
        }
        let lane = self.choose_lane(place, vertex);
        if lane == Some(self.lanes.len()) {
            self.lanes.push(Lane {
                last: place,
                end: 0,
                promised: 0,
            });
        }
        self.chain_lanes[chain] = lane;
        self.lanes[lane?].promised += left;
        lane
    }

    fn may_join(&self, lane: usize, place: u32, vertex: &LaneVertex) -> bool {
        let last = self.lanes[lane].last;
        vertex.clock[lane] > last || self.gates.allow_edge(last, place)
    }

    /// The lane that is likely to delay a new chain least. It may be the next new one.
    fn choose_lane(&self, place: u32, vertex: &LaneVertex) -> Option<usize> {
        let all = 0..self.lanes.len();
        let unpromised = all.clone().filter(|&lane| self.lanes[lane].promised == 0);
        let is_allowed = |&lane: &usize| self.may_join(lane, place, vertex);
        let end = |&lane: &usize| self.lanes[lane].end;
        let new_below = |most| (self.lanes.len() < most).then_some(self.lanes.len());
        let start = vertex.end.max(self.chains.wanted_start(place));

        let finished = unpromised
            .clone()
            .find(|&lane| vertex.clock[lane] > self.lanes[lane].last);
        let mut free_in_time = unpromised
            .filter(|lane| end(lane) <= start)
            .filter(is_allowed);
        let load = |lane: &usize| end(lane) + self.lanes[*lane].promised;
        finished
            .or_else(|| new_below(self.free_lanes))
            .or_else(|| free_in_time.next())
            .or_else(|| new_below(LANES))
            .or_else(|| all.filter(is_allowed).min_by_key(load))
    }
}
