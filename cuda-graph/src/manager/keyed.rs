//! Making, launching and updating a manager's graphs by key.

use std::borrow::Borrow;
use std::hash::Hash;
use std::ops::Deref;

use super::GraphManager;
use super::kept::{Freshness, Origin};
use crate::device::Stream;
use crate::error::{Result, bail};
use crate::exec::{GraphExec, Outcome};
use crate::graph::{CaptureSession, CaptureStream, Graph};
use crate::queue::Queue;

/// A [`CaptureSession`] whose graph goes into a manager when it ends.
#[derive(Debug)]
#[must_use = "dropping the session discards the capture"]
pub struct KeyedCapture<'a, K> {
    manager: &'a GraphManager<K>,
    key: K,
    session: CaptureSession<'a>,
}

impl<K: Hash + Eq> GraphManager<K> {
    /// [Records](Graph::record) a graph and stores its exec under `key`, replacing any that was
    /// there. Nothing runs.
    pub fn record<Q: ToOwned<Owned = K> + ?Sized, T>(
        &self,
        key: &Q,
        work: impl FnOnce(&mut Queue<'_>) -> Result<T>,
    ) -> Result<GraphExec> {
        let options = self.graph_options.clone();
        let (graph, ()) = Graph::record_with(&self.device, options, |q| work(q).map(drop))?;
        self.insert(key, &graph)
    }

    /// [Captures](CaptureStream::capture) a graph and stores its exec under `key`, replacing any that was
    /// there. Nothing runs.
    pub fn capture<Q: ToOwned<Owned = K> + ?Sized, T>(
        &self,
        key: &Q,
        stream: &mut impl CaptureStream,
        work: impl FnOnce(&mut Queue<'_>) -> Result<T>,
    ) -> Result<GraphExec> {
        self.device.expect(stream.as_ref().device(), "stream")?;
        let options = self.graph_options.clone();
        let (graph, ()) = stream.capture_with(options, |q| work(q).map(drop))?;
        self.insert(key, &graph)
    }

    /// Begins a [capture](Self::capture) without a closure. [`KeyedCapture::end`] stores the result
    /// under `key`.
    pub fn begin_capture<'a, Q: ToOwned<Owned = K> + ?Sized>(
        &'a self,
        key: &Q,
        stream: &'a mut impl CaptureStream,
    ) -> Result<KeyedCapture<'a, K>> {
        self.device.expect(stream.as_ref().device(), "stream")?;
        Ok(KeyedCapture {
            manager: self,
            key: key.to_owned(),
            session: stream.begin_capture_with(self.graph_options.clone())?,
        })
    }

    /// Returns the exec under `key`, or [captures](Self::capture) one if there is none. An exec
    /// that already exists keeps the values that it was captured with; to keep them current, use
    /// [`run`](Self::run).
    pub fn get_or_capture<Q: ToOwned<Owned = K> + Hash + Eq + ?Sized, T>(
        &self,
        key: &Q,
        stream: &mut impl CaptureStream,
        work: impl FnOnce(&mut Queue<'_>) -> Result<T>,
    ) -> Result<GraphExec>
    where
        K: Borrow<Q>,
    {
        self.get(key)
            .map_or_else(|| self.capture(key, stream, work), Ok)
    }

    /// Launches the exec under `key`, without bringing it up to date.
    ///
    /// # Errors
    /// [`NotFound`](crate::ErrorKind::NotFound) if there is no exec under `key`. It may have been
    /// evicted, and after an eager [run](Self::run) there is none that is up to date. Otherwise as for
    /// [`GraphExec::launch`].
    pub fn launch<Q: Hash + Eq + ?Sized>(&self, key: &Q, stream: &Stream) -> Result<()>
    where
        K: Borrow<Q>,
    {
        let (exec, freshness) = self.existing(key)?;
        match freshness {
            Freshness::Current => {}
            Freshness::Outdated => bail!(
                NotFound,
                "the last run under this key was in eager mode, so its graph has an older run's values; call run"
            ),
            Freshness::Emptied => bail!(
                NotFound,
                "a run under this key has freed its graph's dropped buffers, and has failed or is still under way; call run"
            ),
        }
        exec.launch(stream)
            .inspect(|()| self.note_used(key, &exec, |_| {}))
    }

    /// [Updates or rebuilds](GraphExec::update_or_rebuild) the exec under `key`.
    ///
    /// # Errors
    /// [`NotFound`](crate::ErrorKind::NotFound) if there is no exec under `key`.
    pub fn update<Q: Hash + Eq + ?Sized>(&self, key: &Q, graph: &Graph) -> Result<Outcome>
    where
        K: Borrow<Q>,
    {
        let (exec, _) = self.existing(key)?;
        let outcome = exec.update_or_rebuild(graph)?;
        self.note_used(key, &exec, |kept| {
            (kept.origin, kept.freshness) = (Origin::User, Freshness::Current);
        });
        Ok(outcome)
    }

    /// The exec under `key`, and whether it is up to date.
    fn existing<Q: Hash + Eq + ?Sized>(&self, key: &Q) -> Result<(GraphExec, Freshness)>
    where
        K: Borrow<Q>,
    {
        let mut store = self.store()?;
        let evictions = store.totals.evictions;
        match store.graphs.get(key) {
            Some(kept) => Ok((kept.exec.clone(), kept.freshness)),
            None if self.is_eager() => bail!(
                NotFound,
                "the manager has no graph under this key; it is in eager mode, where run makes none"
            ),
            None if evictions == 0 => {
                bail!(NotFound, "the manager has no graph under this key")
            }
            None => bail!(
                NotFound,
                "the manager has no graph under this key; it has evicted {evictions}, so it may need a larger capacity or more memory"
            ),
        }
    }
}

impl<K: Hash + Eq> KeyedCapture<'_, K> {
    /// Returns the queue whose operations are captured.
    pub fn queue(&mut self) -> Queue<'_> {
        self.session.queue()
    }

    /// Ends the capture, and puts its graph under the key.
    pub fn end(self) -> Result<GraphExec> {
        self.manager.insert_owned(self.key, &self.session.end()?)
    }
}

impl<'a, K> Deref for KeyedCapture<'a, K> {
    type Target = CaptureSession<'a>;

    fn deref(&self) -> &Self::Target {
        &self.session
    }
}
