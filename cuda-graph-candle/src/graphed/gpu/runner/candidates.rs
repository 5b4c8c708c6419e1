//! Calls with shapes that have no graph, up to the graph that they get.

use std::time::Duration;

use cuda_graph::ErrorKind;

use super::{Afterwards, CallKey, Invocation, Outcome, Runner, note_refusal};
use crate::graphed::Key;
use crate::graphed::gpu::build::{Build, Built, Source};
use crate::graphed::gpu::kept::{Demand, Facts};
use crate::graphed::gpu::stage::{Seen, Stage, Way};
use crate::graphed::gpu::tensors::Signature;
use crate::graphed::gpu::writes::Writes;
use crate::hooks::Needs;
use crate::{NotGraphable, Stats};

/// A set of shapes with no graph.
pub(super) struct Candidate {
    pub(super) stage: Stage,
    /// What the last trace of these shapes needed.
    needs: Option<Needs>,
    pub(super) writes: Writes,
    /// The number of the graph that is being made for these shapes.
    build: Option<u64>,
    host_time: Duration,
    demand: Demand,
}

impl Candidate {
    pub(super) fn new(stage: Stage) -> Self {
        Self {
            stage,
            needs: None,
            writes: Writes::default(),
            build: None,
            host_time: Duration::MAX,
            demand: Demand::default(),
        }
    }
}

impl<K: Key> Runner<K> {
    pub(super) fn run_candidate(
        &mut self,
        key: CallKey<K>,
        call: &mut Invocation<'_>,
    ) -> Outcome<K> {
        let candidate =
            (self.candidates).get_or_insert_mut(key.clone(), || Candidate::new(Stage::start(0)));
        let way = match candidate
            .stage
            .way(|| self.graphs.admits(&mut candidate.demand))
        {
            Way::Observed | Way::Guarded if !candidate.writes.allow_copies_of(call.inputs) => {
                Way::Plain
            }
            way => way,
        };
        if matches!(way, Way::Plain | Way::Refused(_)) {
            return self.run_plain(&way, call);
        }
        let has_lost_memory = candidate.needs.as_mut().is_some_and(Needs::are_gone);
        let observed = self.observe(&way, call).inspect_err(|error| {
            // Any other error is the function's own, and says nothing of later calls.
            if let Some(reason) = NotGraphable::of(error) {
                self.refuse_for_good(key.clone(), reason.clone(), call.stats);
            }
        })?;
        let trace = observed.trace.expect("it had a log");
        let candidate = self
            .candidates
            .peek_mut(&key)
            .expect("it was put there above");
        candidate.writes.update(&trace);
        candidate.host_time = candidate.host_time.min(observed.host_time);
        if trace.obstacle == Some(NotGraphable::OutOfMemory) {
            note_refusal(NotGraphable::OutOfMemory, call.stats);
        }
        let seen = Seen {
            digest: trace.digest,
            obstacle: trace.obstacle,
            has_lost_memory,
            was_guarded: trace.was_guarded,
        };
        let losses = candidate.stage.losses();
        candidate.stage.advance(&way, seen);
        if let Stage::Refused(reason) = &candidate.stage {
            note_refusal(reason.clone(), call.stats);
        }
        if candidate.stage != Stage::Building {
            candidate.needs = Some(trace.needs);
            return Ok((observed.outputs, Afterwards::Nothing));
        }
        self.builds += 1;
        candidate.build = Some(self.builds);
        let facts = Facts {
            number: self.builds,
            digest: trace.digest,
            needs: trace.needs,
            outputs: Signature::of(&observed.outputs),
            writes: candidate.writes.clone(),
            host_time: candidate.host_time,
            losses,
        };
        let mut program = trace.program;
        program.read_constants_in_place();
        self.graphs.building += 1;
        Ok((
            observed.outputs,
            self.build(key, Source::Traced(program, Box::new(facts))),
        ))
    }

    pub(super) fn refuse_for_good(
        &mut self,
        key: CallKey<K>,
        reason: NotGraphable,
        stats: &mut Stats,
    ) {
        note_refusal(reason.clone(), stats);
        self.candidates
            .put(key, Candidate::new(Stage::Refused(reason)));
    }

    /// Keeps the graph that `build` has made, or notes why there is none.
    pub(in crate::graphed) fn finish(
        &mut self,
        build: Build<CallKey<K>>,
        mut built: cuda_graph::Result<Built>,
        stats: &mut Stats,
    ) {
        let is_full = |built: &cuda_graph::Result<_>| {
            built
                .as_ref()
                .is_err_and(|error| error.kind() == ErrorKind::OutOfMemory)
        };
        let number = match &build.source {
            Source::Traced(_, facts) => facts.number,
            &Source::Tried(_, number) => {
                return match built {
                    Ok(built) => self.graphs.replace(&build.key, number, built),
                    Err(error) => log::warn!("a graph keeps candle's own kernels: {error}"),
                };
            }
        };
        self.graphs.building -= 1;
        // The wrapper may have been cleared meanwhile, because its function now does something else.
        if (self.candidates.peek(&build.key))
            .is_none_or(|candidate| candidate.build != Some(number))
        {
            return;
        }
        if is_full(&built) {
            stats.evictions += self.graphs.len() as u64;
            let _ = self.drop_graphs();
            built = build.run();
        }
        let key = build.key;
        let Source::Traced(_, facts) = build.source else {
            unreachable!("the other kind has returned above");
        };
        self.candidates.pop(&key);
        if is_full(&built) {
            // There may be room later.
            note_refusal(NotGraphable::OutOfMemory, stats);
            self.candidates
                .put(key, Candidate::new(Stage::start(facts.losses + 1)));
            return;
        }
        let inserted = built.map_err(NotGraphable::other).and_then(|built| {
            (self.graphs.insert(key.clone(), built, *facts, stats))
                .map_err(|bytes| NotGraphable::TooLarge { bytes })
        });
        if let Err(reason) = inserted {
            self.refuse_for_good(key, reason, stats);
        }
        if self.bytes() > self.options.memory_limit {
            self.observer.release_spare();
        }
    }
}
