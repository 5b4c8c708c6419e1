//! Which *gates* each node of a growing DAG waits for.
//!
//! A gate is a node that waits for something outside the graph: a host function, or a wait for an event. It may
//! take any time, so no edge is added that would put work behind a gate which it did not depend on.
//!
//! Nodes that are known to wait for the same gates have the same class, and class 0 waits for none.

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

#[derive(Default)]
pub(crate) struct Gates {
    /// By node. Empty until the first gate.
    classes: Vec<u32>,
    /// The class of the nodes that follow nodes of several classes.
    unions: FxHashMap<SmallVec<[u32; 2]>, u32>,
}

impl Gates {
    /// Adds the next node. A class is named after the first node that has it.
    #[inline]
    pub(crate) fn push(&mut self, node: u32, is_gate: bool, sources: &[u32]) {
        if self.classes.is_empty() && !is_gate {
            return;
        }
        self.classes.resize(node as usize, 0);
        let classes = sources.iter().map(|&source| self.class(source));
        let mut classes: SmallVec<[u32; 2]> = classes.filter(|&class| class != 0).collect();
        classes.sort_unstable();
        classes.dedup();
        self.classes.push(match classes[..] {
            _ if is_gate => node + 1,
            [] => 0,
            [only] => only,
            _ => *self.unions.entry(classes).or_insert(node + 1),
        });
    }

    /// Whether `node` is known to wait for every gate that `source` is or waits for.
    pub(crate) fn allow_edge(&self, source: u32, node: u32) -> bool {
        self.is_clear(source) || self.class(source) == self.class(node)
    }

    /// Whether `node` is no gate, and waits for none.
    pub(crate) fn is_clear(&self, node: u32) -> bool {
        self.class(node) == 0
    }

    fn class(&self, node: u32) -> u32 {
        self.classes.get(node as usize).copied().unwrap_or(0)
    }
}
