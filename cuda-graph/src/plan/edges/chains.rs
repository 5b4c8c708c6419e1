//! Cutting a graph into long chains, and finding when each node is wanted.

use super::Order;
use crate::plan::Vertex;

/// Every vertex lies on one chain, in which each directly follows the last.
pub(crate) struct Chains {
    /// By place.
    links: Vec<ChainLink>,
    count: usize,
}

/// Times are in units of one node.
#[derive(Clone, Default)]
pub(super) struct ChainLink {
    pub(super) chain: usize,
    /// How many vertices its chain has from here on.
    pub(super) left: u32,
    pub(super) followers: usize,
    /// The earliest that it can start, and the latest that delays nothing after it.
    earliest_start: u32,
    wanted_start: Option<u32>,
    /// The length of the longest path that begins after it.
    height: u32,
    is_continued: bool,
}

impl Chains {
    pub(crate) fn of(order: &Order) -> Self {
        let mut links = vec![ChainLink::default(); order.places().len()];
        let time = |place: u32| u32::from(matches!(order.vertex_at(place), Vertex::Node(_)));
        for place in order.places() {
            let ends = order
                .sources(place)
                .iter()
                .map(|&source| links[source as usize].earliest_start + time(source));
            links[place as usize].earliest_start = ends.max().unwrap_or(0);
        }
        for place in order.places().rev() {
            let link = &mut links[place as usize];
            let (start, height) = (
                *link.wanted_start.get_or_insert(link.earliest_start),
                link.height + time(place),
            );
            for &source in order.sources(place) {
                let (link, wanted) = (&mut links[source as usize], start - time(source));
                link.wanted_start =
                    Some(link.wanted_start.map_or(wanted, |known| known.min(wanted)));
                link.height = link.height.max(height);
                link.followers += 1;
            }
        }
        let mut lengths = Vec::new();
        for place in order.places() {
            // A vertex's chain goes on along its longest path. Of several such chains, the deepest goes on.
            let height = links[place as usize].height + time(place);
            let sources = order.sources(place).iter().map(|&source| source as usize);
            let open = sources
                .filter(|&source| !links[source].is_continued && links[source].height == height);
            let before = open
                .rev()
                .max_by_key(|&source| links[source].earliest_start);
            let chain = before.map_or(lengths.len(), |before| links[before].chain);
            match before {
                Some(before) => links[before].is_continued = true,
                None => lengths.push(0),
            }
            links[place as usize].chain = chain;
        }
        for link in links.iter_mut().rev() {
            lengths[link.chain] += 1;
            link.left = lengths[link.chain];
        }
        Self {
            links,
            count: lengths.len(),
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.count
    }

    pub(super) fn at(&self, place: u32) -> &ChainLink {
        &self.links[place as usize]
    }

    /// The latest start that would delay nothing, if every node took one unit of time.
    pub(crate) fn wanted_start(&self, place: u32) -> u32 {
        self.links[place as usize].wanted_start.unwrap_or(0)
    }
}
