//! Re-record, compare, and replay, patch or rebuild.

use std::borrow::Borrow;
use std::hash::{BuildHasher, Hash};

use super::GraphManager;
use super::kept::{Freshness, Origin};
use crate::device::Stream;
use crate::error::{Error, ErrorKind, Result};
use crate::exec::{GraphExec, Outcome};
use crate::graph::Graph;
use crate::queue::Queue;
use crate::record::Recorder;

impl<K: Hash + Eq> GraphManager<K> {
    /// Runs the operations that `work` issues on `stream`, exactly once, by bringing the graph
    /// under `key` up to date and launching it.
    ///
    /// The closure is called every time, and what it issues is compared with the last run under
    /// this key. The result is the same as running the closure on `stream.queue()`, provided that
    /// it issues all its work through the queue. A guard, a download or eager work that conflicts with
    /// what it has issued so far fails with [`Busy`](crate::ErrorKind::Busy). If the closure fails, none of its work runs,
    /// unless this run is [eager](Self::set_eager).
    ///
    /// A graph keeps alive the buffers of its last run. When an allocation finds no room, idle
    /// graphs that this method built are evicted if that could help, and are built again on their
    /// next run.
    ///
    /// Unless you hold the exec, a run begins by freeing those of its buffers that you have dropped,
    /// so that the closure can allocate new ones in their place. If there were any,
    /// [`get`](Self::get) and [`launch`](Self::launch) find no graph until a run has succeeded.
    ///
    /// A [`NodeId`](crate::NodeId) names a position in the graph, so after a rebuild, ids from
    /// earlier runs may mean other nodes.
    ///
    /// Launches, copies, fills and scratch that differ from the last run only in values and launch
    /// shapes cost no heap allocation. A different view, buffer or size of scratch costs a patch of
    /// the nodes that use it. If the change needs an edge that the graph lacks, the graph is
    /// rebuilt, and keeps the edges of both runs.
    ///
    /// Graphs that hold dropped buffers are evicted first, and then those whose arena would shrink
    /// without them. A graph is not evicted for memory if you hold its exec, if its closure is
    /// running, or if you inserted or updated it yourself.
    ///
    /// A copy or a fill that has become empty is a patch too. Of the edges that earlier runs
    /// needed, the graph drops those that would make work wait for a host function or an event
    /// wait.
    pub fn run<Q: ToOwned<Owned = K> + Hash + Eq + ?Sized, T>(
        &self,
        key: &Q,
        stream: &Stream,
        work: impl FnOnce(&mut Queue<'_>) -> Result<T>,
    ) -> Result<Outcome>
    where
        K: Borrow<Q>,
    {
        self.run_with(key, stream, |q| work(q).map(drop))
            .map(|(outcome, _)| outcome)
    }

    /// [Runs](Self::run) `work`, and also returns the closure's value. The closure can use your own
    /// error type.
    pub fn run_with<Q: ToOwned<Owned = K> + Hash + Eq + ?Sized, T, E: From<Error>>(
        &self,
        key: &Q,
        stream: &Stream,
        work: impl FnOnce(&mut Queue<'_>) -> Result<T, E>,
    ) -> Result<(Outcome, T), E>
    where
        K: Borrow<Q>,
    {
        self.device.expect(stream.device(), "stream")?;
        let later = self.device.defer_releases();
        let mut store = self.store()?;
        let is_eager = self.is_eager();
        let exec = store.graphs.get_mut(key).map(|kept| {
            if kept.origin == Origin::Run && kept.exec.let_go_of_dropped_buffers() {
                kept.freshness = Freshness::Emptied;
            } else if is_eager && kept.freshness == Freshness::Current {
                kept.freshness = Freshness::Outdated;
            }
            kept.exec.clone()
        });
        let unproven = exec.is_none() && self.eager_runs > 0 && {
            let hash = store.hasher.hash_one(key);
            let runs = store.sightings.get_or_insert_mut(hash, || 0);
            *runs = runs.saturating_add(1);
            *runs <= self.eager_runs
        };
        if unproven || is_eager {
            store.totals.eager_runs += 1;
            drop(store);
            // The step may need the memory of the key's graph, which can be evicted only once this has let go.
            drop((exec, later));
            let mut queue = stream.queue();
            queue.scratch_pool = Some(self.arena.pool());
            queue.rules = self.graph_options.rules;
            return Ok((Outcome::Eager, work(&mut queue)?));
        }
        let spare = store.recorders.pop();
        drop(store);
        drop(later);

        let mut recorder = match spare {
            Some(recorder) => recorder,
            None => Box::new(self.graph_options.clone().recorder(self.device)?),
        };
        recorder.compare_with(exec.as_ref().map(GraphExec::plan).transpose()?, stream);
        let value = work(&mut recorder.queue())?;
        recorder.check_nothing_escaped()?;
        let outcome = match exec {
            Some(exec) => self.run_again(key, exec, &mut recorder, stream)?,
            None => self.build(key.to_owned(), &mut recorder, stream)?,
        };
        recorder.reset();
        self.peek(|store| store.recorders.push(recorder));
        Ok((outcome, value))
    }

    fn run_again<Q: ToOwned<Owned = K> + Hash + Eq + ?Sized>(
        &self,
        key: &Q,
        exec: GraphExec,
        recorder: &mut Recorder,
        stream: &Stream,
    ) -> Result<Outcome>
    where
        K: Borrow<Q>,
    {
        let outcome = match exec.run_if_matched(recorder, stream)? {
            Some(outcome) => outcome,
            None => match recorder.finish() {
                // The key's own graph holds memory too. Once this call lets go of it, it can give way as others do.
                Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                    drop(exec);
                    recorder.forget_previous();
                    return self.build(key.to_owned(), recorder, stream);
                }
                plan => exec.run(plan?.into(), stream)?,
            },
        };
        self.note_used(key, &exec, |kept| kept.freshness = Freshness::Current);
        Ok(outcome)
    }

    fn build(&self, key: K, recorder: &mut Recorder, stream: &Stream) -> Result<Outcome> {
        let exec = Graph::of(recorder.finish()?)?.instantiate_with(self.exec_options.clone())?;
        // Launched before another thread can find it and patch in its own values.
        exec.launch(stream)?;
        self.keep(key, exec, Origin::Run).map(|()| Outcome::Built)
    }
}
