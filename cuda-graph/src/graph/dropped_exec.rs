//! Keeping a dropped exec until its last launch has finished, where its graph can find it.
//!
//! CUDA allows a graph with conditional or allocation nodes only one exec at a time. Other execs simply go
//! on the device's release queue, but the next `instantiate` of such a graph must be able to wait for the
//! old exec and destroy it.

use std::sync::{Arc, Mutex};

use cuda_graph_sys::CUgraphExec_st;

use crate::device::{Device, Point, Points};
use crate::error::Result;
use crate::memory::FreeOnDrop;
use crate::raw::RawGraph;
use crate::runtime::{Owned, lock};

pub(crate) type RawExec = Arc<Owned<CUgraphExec_st>>;

/// What an exec's last launch left allocated, and the graph to which those addresses belong.
pub(crate) type UnfreedAllocations = (Vec<FreeOnDrop>, Arc<RawGraph>);

/// A graph's place for its dropped exec.
#[derive(Clone, Default)]
pub(crate) struct DroppedExec(Arc<Mutex<DroppedExecState>>);

#[derive(Default)]
struct DroppedExecState {
    /// The exec and its allocations, with the end of its last launch if it had one.
    exec: Option<(RawExec, UnfreedAllocations, Points)>,
    /// Whether the library's stream frees addresses that the next exec allocates again.
    frees: bool,
}

impl DroppedExec {
    /// Keeps `exec`. The result goes on the release queue, to be dropped after `last`. That destroys the
    /// exec, if the last launch is known to have finished.
    pub(crate) fn keep(
        &self,
        exec: RawExec,
        unfreed: UnfreedAllocations,
        last: Points,
    ) -> impl Send + use<> {
        let mut state = lock(&self.0);
        state.frees |= !unfreed.0.is_empty();
        state.exec = Some((exec, unfreed, last));
        scopeguard::guard(self.clone(), |this| this.destroy_if_finished())
    }

    pub(crate) fn wait_and_destroy(&self, device: Device) -> Result<()> {
        let state = lock(&self.0);
        let last = state.exec.as_ref().map(|(.., last)| last.clone());
        let frees = state.frees;
        drop(state);
        if last.is_none() && !frees {
            return Ok(());
        }
        device.run_relaxed(|| {
            last.iter().flatten().try_for_each(Point::wait)?;
            self.destroy_if_finished();
            if frees {
                device.service()?.synchronize()?;
            }
            Ok(())
        })
    }

    fn destroy_if_finished(&self) {
        // Destroyed under the lock, so that whoever finds nothing here can instantiate.
        let mut state = lock(&self.0);
        drop(
            state
                .exec
                .take_if(|(.., last)| last.iter().all(Point::is_known_past)),
        );
    }
}
