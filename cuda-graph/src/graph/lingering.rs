//! The dropped exec of a graph that CUDA allows only one, while it still runs.

use std::sync::{Arc, Mutex};

use cuda_graph_sys::CUgraphExec_st;

use super::instance::Leftovers;
use crate::device::{Device, Point};
use crate::error::Result;
use crate::runtime::{Owned, lock};

type Exec = Arc<Owned<CUgraphExec_st>>;

/// A graph's dropped exec, until its last launch has finished.
#[derive(Clone, Default)]
pub(super) struct Lingering(Arc<Mutex<Remains>>);

#[derive(Default)]
struct Remains {
    exec: Option<(Exec, Option<Leftovers>, Point)>,
    /// Whether the library's stream frees addresses that the next exec allocates again.
    frees: bool,
}

/// Destroys the exec on drop, if its last launch is known to have finished.
pub(super) struct Reaper(Lingering);

impl Lingering {
    pub(super) fn keep(&self, exec: Exec, leftovers: Option<Leftovers>, last: Point) -> Reaper {
        let mut remains = lock(&self.0);
        remains.frees |= leftovers.is_some();
        remains.exec = Some((exec, leftovers, last));
        Reaper(self.clone())
    }

    /// Waits for it and destroys it, since CUDA allows its graph no other exec until then.
    pub(super) fn finish(&self, device: Device) -> Result<()> {
        let remains = lock(&self.0);
        let last = remains.exec.as_ref().map(|(.., last)| last.clone());
        let frees = remains.frees;
        drop(remains);
        if last.is_none() && !frees {
            return Ok(());
        }
        device.run_relaxed(|| {
            last.iter().try_for_each(Point::wait)?;
            self.reap();
            if frees {
                device.service()?.synchronize()?;
            }
            Ok(())
        })
    }

    fn reap(&self) {
        // Destroyed under the lock, so that whoever finds nothing here can instantiate.
        let mut remains = lock(&self.0);
        drop(remains.exec.take_if(|(.., last)| last.is_known_past()));
    }
}

impl Drop for Reaper {
    fn drop(&mut self) {
        self.0.reap();
    }
}
