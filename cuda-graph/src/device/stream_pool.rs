//! A set of streams that work is spread over.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use super::{Device, Priority, Stream};
use crate::error::{Result, bail};
use crate::runtime::{lock, lock_unless_forked, next_id};

/// Identifies a stream in a [`StreamPool`]. Ids are never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct StreamId(u64);

/// A set of streams on one device, which threads share and look up by id.
///
/// A capture needs exclusive use of its stream, so make graphs for these streams with
/// [`Graph::record`](crate::Graph::record).
///
/// ```
/// # use cuda_graph::{Device, Priority, StreamPool};
/// # cuda_graph_sim::init();
/// let streams = StreamPool::new(&Device::new(0)?);
/// let urgent = streams.create(Priority::High)?;
/// let _zeros = streams.get(urgent).unwrap().zeroed::<u8>(64)?;
/// streams.synchronize_all()?;
/// # Ok::<(), cuda_graph::Error>(())
/// ```
#[derive(Debug)]
pub struct StreamPool {
    device: Device,
    streams: Mutex<BTreeMap<StreamId, Arc<Stream>>>,
    turns: AtomicUsize,
}

impl StreamPool {
    /// Creates a pool with no streams.
    pub fn new(device: &Device) -> Self {
        Self {
            device: *device,
            streams: Mutex::default(),
            turns: AtomicUsize::new(0),
        }
    }

    /// Creates a stream in the pool, and returns its id.
    pub fn create(&self, priority: Priority) -> Result<StreamId> {
        let stream = Arc::new(Stream::with_priority(&self.device, priority)?);
        let id = StreamId(next_id());
        lock(&self.streams).insert(id, stream);
        Ok(id)
    }

    /// Returns the stream with this id, if it is in the pool.
    pub fn get(&self, id: StreamId) -> Option<Arc<Stream>> {
        lock_unless_forked(&self.streams)?.get(&id).cloned()
    }

    /// Returns the stream of this priority that has the fewest operations left to run. Idle streams
    /// are returned in turn.
    ///
    /// # Errors
    /// [`NotFound`](crate::ErrorKind::NotFound) if the pool has no stream of that priority.
    pub fn least_busy(&self, priority: Priority) -> Result<Arc<Stream>> {
        self.device.usable()?;
        let level = priority.level(self.device)?;
        let mut streams: Vec<_> = lock(&self.streams)
            .values()
            .filter(|stream| stream.priority_level() == level)
            .cloned()
            .collect();
        if streams.is_empty() {
            bail!(
                NotFound,
                "the pool has no stream of priority {priority:?}; create one first"
            );
        }
        // Two threads that ask at once, before either has issued anything, then get different streams.
        let turn = self.turns.fetch_add(1, Ordering::Relaxed) % streams.len();
        streams.rotate_left(turn);
        let backlogs = streams.iter().map(|stream| stream.timeline().backlog());
        let backlogs = backlogs.collect::<Result<Vec<u64>>>()?;
        let least = (0..streams.len()).min_by_key(|&at| backlogs[at]);
        Ok(streams.swap_remove(least.unwrap_or(0)))
    }

    /// Takes a stream out of the pool. Work that was issued on the stream still runs.
    pub fn remove(&self, id: StreamId) -> Option<Arc<Stream>> {
        lock_unless_forked(&self.streams)?.remove(&id)
    }

    /// The number of streams.
    pub fn len(&self) -> usize {
        lock_unless_forked(&self.streams).map_or(0, |streams| streams.len())
    }

    /// Whether the pool has no streams.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Waits for everything issued on the stream with this id.
    ///
    /// # Errors
    /// [`NotFound`](crate::ErrorKind::NotFound) if the stream is not in this pool, and otherwise as
    /// for [`Stream::synchronize`].
    pub fn synchronize(&self, id: StreamId) -> Result<()> {
        self.device.usable()?;
        match self.get(id) {
            Some(stream) => stream.synchronize(),
            None => bail!(
                NotFound,
                "{id:?} is not in this pool; it was removed, or is another pool's"
            ),
        }
    }

    /// Waits for every stream, and then returns the first error, if any.
    pub fn synchronize_all(&self) -> Result<()> {
        self.device.usable()?;
        let streams: Vec<_> = lock(&self.streams).values().cloned().collect();
        let results: Vec<_> = streams.iter().map(|stream| stream.synchronize()).collect();
        results.into_iter().collect()
    }
}
