//! What is asked of a runner between calls: how ready it is, what it holds, and to give that back.

use std::sync::Arc;

use candle_core::{Result, Tensor};

use super::Runner;
use super::candidates::Candidate;
use crate::fusion::{self, Plan, Report};
use crate::graphed::Key;
use crate::graphed::gpu::stage::Way;
use crate::kv_cache::Reservations;
use crate::{Stats, hooks};

/// How far some shapes are from their best graph.
pub(in crate::graphed) enum Readiness {
    Settled,
    NeedsCall,
    Compiling(Arc<Plan>),
}

impl<K: Key> Runner<K> {
    pub(in crate::graphed) fn readiness(&mut self, own: &K, inputs: &[&Tensor]) -> Readiness {
        let key = Self::key(own, inputs, &Reservations::among(inputs));
        let is_tracing = |candidate: &Candidate| {
            candidate.stage.losses() <= 1
                && candidate.writes.allow_copies_of(inputs)
                && matches!(
                    candidate.stage.way(|| true),
                    Way::First | Way::Observed | Way::Guarded
                )
        };
        if hooks::is_in_call() || self.obstacle(inputs).is_some() {
            return Readiness::Settled;
        }
        match self.graphs.peek(&key).map(|kept| &kept.built.pending) {
            Some(Some(plan)) if plan.is_compiling() => Readiness::Compiling(plan.clone()),
            Some(Some(_)) => Readiness::NeedsCall,
            None if self.candidates.peek(&key).is_some_and(is_tracing) => Readiness::NeedsCall,
            _ => Readiness::Settled,
        }
    }

    /// Gives back the memory that only tracing and trying kernels have needed.
    pub(in crate::graphed) fn release_spare(&self) -> Result<()> {
        self.turns.wait_for_all_calls()?;
        self.observer.release_spare();
        self.graphs.give_back();
        Ok(())
    }

    /// Fills in those of `stats` that describe what is kept now.
    pub(in crate::graphed) fn count(&self, stats: &mut Stats) {
        let sum = |count: fn(&Report) -> usize| {
            self.graphs
                .iter()
                .map(|(_, kept)| count(&kept.built.report))
                .sum()
        };
        stats.graphs = self.graphs.len();
        stats.bytes = self.bytes();
        stats.replaced_launches = sum(|report| report.replaced);
        stats.generated_launches = sum(|report| report.generated);
        stats.left_launches = sum(|report| report.left);
        stats.rejected_launches = sum(|report| report.rejected);
    }

    pub(in crate::graphed) fn explain(&self) -> String {
        let (mut text, mut listed) = (String::new(), Default::default());
        for (key, kept) in self.graphs.iter() {
            text += &format!(
                "// ==== The graph for {:?}\n{}\n",
                key.inputs,
                kept.built.report.explain(&mut listed)
            );
        }
        if listed.is_empty() {
            text
        } else {
            format!("{}\n{text}", fusion::PRELUDE)
        }
    }

    pub(super) fn bytes(&self) -> usize {
        self.graphs.bytes() + self.observer.spare_bytes()
    }

    /// Drops the graphs, and forgets all shapes.
    pub(in crate::graphed) fn clear(&mut self) -> Result<()> {
        self.candidates.clear();
        self.drop_graphs()
    }

    pub(super) fn drop_graphs(&mut self) -> Result<()> {
        let waited = self.turns.wait_for_all_calls();
        self.observer.release_spare();
        self.graphs.clear();
        waited
    }
}

impl<K: Key> Drop for Runner<K> {
    fn drop(&mut self) {
        // The model is freed next, on a stream that may know nothing of the last launch.
        let _ = self.drop_graphs();
        fusion::cancel_unneeded();
    }
}
