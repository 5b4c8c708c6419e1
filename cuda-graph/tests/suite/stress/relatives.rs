//! Threads make and drop execs, parents and copies of one graph, which the driver links to it.

use std::sync::Mutex;
use std::sync::mpsc::{self, Sender};
use std::thread;
use std::time::Duration;

use cuda_graph::prelude::*;
use cuda_graph::{GraphOptions, Result, sys};
use cuda_graph_sim::{Child, is_simulated};

use super::test_with_deadline;
use crate::basics::support::{PATIENCE, in_child};

const THREADS: u32 = 4;

/// Without the library's lock over those links, driver 580 crashes here.
#[test]
fn threads_copy_one_graph_and_drop_the_copies() {
    test_with_deadline(|rig| {
        let turns = if is_simulated() { 64 } else { 1024 };
        let own = rig.stream();
        let mut total = own.zeroed(1)?;
        let (graph, add) = Graph::record_with(&rig.device, GraphOptions::new(), |q| {
            rig.add(q, &mut total, 0)
        })?;
        let turn = |stream: &Stream, launches: bool| -> Result<()> {
            let exec = graph.instantiate()?;
            // SAFETY: the amount added does not matter.
            unsafe { exec.set_arg(add, 1, 1u32) }?;
            let (parent, child) =
                Graph::record_with(&rig.device, GraphOptions::new(), |q| q.child(&graph))?;
            parent.instantiate()?.set_child(child, &graph)?;
            assert_eq!(graph.inspect()?.nodes().len(), 1);
            for raw in [parent.into_raw()?, graph.clone().into_raw()?] {
                // SAFETY: the graph was given up to this thread.
                assert_eq!(unsafe { sys::cudaGraphDestroy(raw) }.0, 0);
            }
            if launches {
                exec.launch(stream)
            } else {
                Ok(())
            }
        };
        thread::scope(|scope| {
            for _ in 0..THREADS {
                scope.spawn(|| {
                    let stream = rig.stream();
                    (0..turns).for_each(|number| turn(&stream, number % 32 == 0).unwrap());
                });
            }
        });
        assert_eq!(own.download(&total)?, [THREADS * turns / 32]);
        Ok(())
    });
}

/// The call to stop in, and where to say that it has been reached.
static STOP: Mutex<Option<(&str, Sender<()>)>> = Mutex::new(None);
static SEEN: Mutex<Vec<&str>> = Mutex::new(Vec::new());

fn observe(name: &'static str) -> Option<sys::cudaError_t> {
    let stop = STOP.lock().unwrap().take_if(|stop| stop.0 == name);
    if let Some((_, reached)) = stop {
        reached.send(()).unwrap();
        thread::sleep(Duration::from_millis(100));
    }
    SEEN.lock().unwrap().push(name);
    None
}

/// Drops `victim` while `work` is in the call named `copies`.
#[track_caller]
fn assert_destroyed_after<T>(
    copies: &'static str,
    work: impl FnOnce() -> Result<T>,
    victim: impl Send,
) {
    let (reached, wait) = mpsc::channel();
    *STOP.lock().unwrap() = Some((copies, reached));
    SEEN.lock().unwrap().clear();
    let _made = thread::scope(|scope| {
        scope.spawn(move || {
            wait.recv_timeout(PATIENCE).unwrap();
            drop(victim);
        });
        work().unwrap()
    });
    let mut seen = SEEN.lock().unwrap().clone();
    seen.retain(|&name| [copies, "cudaGraphDestroy", "cudaGraphExecDestroy"].contains(&name));
    assert!(seen.len() > 1 && seen[0] == copies, "{seen:?}");
}

#[test]
fn nothing_is_destroyed_while_its_original_is_being_copied() {
    in_child(Child::new(), |rig| {
        let mut x = rig.stream().zeroed(1)?;
        let graph = Graph::record(&rig.device, |q| rig.add(q, &mut x, 1))?;
        let parent = || Graph::record(&rig.device, |q| q.child(&graph));
        let instantiate = || graph.instantiate();
        // SAFETY: the graph is live, and this process never launches the copy.
        let copy = || unsafe { Graph::copy_of_raw(&rig.device, graph.as_raw(), ()) };
        sys::intercept::set_observer(Some(observe));
        assert_destroyed_after(
            "cudaGraphInstantiateWithParams",
            instantiate,
            instantiate()?,
        );
        assert_destroyed_after("cudaGraphInstantiateWithParams", instantiate, parent()?);
        assert_destroyed_after("cudaGraphAddNode", parent, instantiate()?);
        assert_destroyed_after("cudaGraphClone", copy, parent()?);
        Ok(())
    });
}
