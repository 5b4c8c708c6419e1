//! The dropped exec of a graph that CUDA allows only one, while it still runs.

use std::sync::{Arc, Mutex};

use cuda_graph_sys::CUgraphExec_st;

use crate::device::{After, Device, Point};
use crate::error::Result;
use crate::runtime::{Owned, lock};

type Exec = Arc<Owned<CUgraphExec_st>>;

/// A graph's dropped exec, until its last launch has finished.
#[derive(Clone, Default)]
pub(super) struct Lingering(Arc<Mutex<Option<(Exec, Point)>>>);

struct Reaper(Lingering);

impl Lingering {
    pub(super) fn keep(&self, device: Device, exec: Exec, last: Point) {
        *lock(&self.0) = Some((exec, last.clone()));
        device.retire(
            After::Points([last].into_iter().collect()),
            Reaper(self.clone()),
        );
    }

    /// Waits for it and destroys it, since CUDA allows its graph no other exec until then.
    pub(super) fn finish(&self) -> Result<()> {
        let last = lock(&self.0).as_ref().map(|(_, last)| last.clone());
        last.iter().try_for_each(Point::wait)?;
        self.reap();
        Ok(())
    }

    fn reap(&self) {
        // Destroyed under the lock, so that whoever finds nothing here can instantiate.
        let mut exec = lock(&self.0);
        drop(exec.take_if(|(_, last)| last.is_known_past()));
    }
}

impl Drop for Reaper {
    fn drop(&mut self) {
        self.0.reap();
    }
}
