//! Threads make and drop execs, parents and copies of one graph, which the driver links to it.
//!
//! There is no leak check here, since CUDA releases a graph that was given up in its own time.

use std::sync::Mutex;
use std::sync::mpsc::{self, Sender};
use std::thread;
use std::time::Duration;

use cuda_graph::prelude::*;
use cuda_graph::{GraphOptions, Result, sys};
use cuda_graph_sim::{Child, is_simulated};

use crate::support::{PATIENCE, in_child};

const THREADS: u32 = 4;

/// Without the library's lock over those links, driver 580 crashes here.
#[test]
fn threads_copy_one_graph_and_drop_the_copies() {
    in_child(Child::new(), |rig| {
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

/// Makes the call `second`, by `intrude`, while `work` is in the call `first`. It must wait.
#[track_caller]
fn assert_in_turn<T: Send>(
    [first, second]: [&'static str; 2],
    work: impl FnOnce() -> Result<T> + Send,
    intrude: impl FnOnce(),
) {
    let (reached, wait) = mpsc::channel();
    *STOP.lock().unwrap() = Some((first, reached));
    SEEN.lock().unwrap().clear();
    let _made = thread::scope(|scope| {
        let worker = scope.spawn(work);
        wait.recv_timeout(PATIENCE).unwrap();
        intrude();
        worker.join().unwrap().unwrap()
    });
    let mut seen = SEEN.lock().unwrap().clone();
    seen.retain(|name| [first, second].contains(name));
    assert!(seen[0] == first && seen.contains(&second), "{seen:?}");
}

#[test]
fn nothing_is_destroyed_while_its_original_is_being_copied() {
    const INSTANTIATE: &str = "cudaGraphInstantiateWithParams";
    const DROP_EXEC: &str = "cudaGraphExecDestroy";
    const DROP_GRAPH: &str = "cudaGraphDestroy";
    fn dropping<T>(victim: T) -> impl FnOnce() {
        || drop(victim)
    }
    in_child(Child::new(), |rig| {
        let mut stream = rig.stream();
        let mut x = stream.zeroed(1)?;
        let graph = Graph::record(&rig.device, |q| rig.add(q, &mut x, 1))?;
        let parent = || Graph::record(&rig.device, |q| q.child(&graph));
        let exec = || graph.instantiate();
        // SAFETY: the graph is live, and this process never launches the copy.
        let copy = || unsafe { Graph::copy_of_raw(&rig.device, graph.as_raw(), ()) };
        sys::intercept::set_observer(Some(observe));
        assert_in_turn([INSTANTIATE, DROP_EXEC], exec, dropping(exec()?));
        assert_in_turn([INSTANTIATE, DROP_GRAPH], exec, dropping(parent()?));
        assert_in_turn(["cudaGraphAddNode", DROP_EXEC], parent, dropping(exec()?));
        assert_in_turn(["cudaGraphClone", DROP_GRAPH], copy, dropping(parent()?));
        let mut session = stream.begin_capture()?;
        session.queue().child(&graph)?;
        assert_in_turn(
            [INSTANTIATE, "cudaStreamEndCapture"],
            exec,
            dropping(session),
        );
        Ok(())
    });
}

#[test]
fn a_graph_is_given_up_itself_only_if_nothing_can_be_linked_to_it() {
    in_child(Child::new(), |rig| {
        let mut x = rig.stream().zeroed(1)?;
        let mut fresh = || Graph::record(&rig.device, |q| rig.add(q, &mut x, 1));
        let [unused, instantiated, replaced, other] = [fresh()?, fresh()?, fresh()?, fresh()?];
        drop(instantiated.instantiate()?);
        let (parent, node) =
            Graph::record_with(&rig.device, GraphOptions::new(), |q| q.child(&replaced))?;
        let exec = parent.instantiate()?;
        drop(parent);
        // The exec's own graph still embeds the child that it no longer runs.
        exec.set_child(node, &other)?;
        let with_child = Graph::record(&rig.device, |q| q.child(&other))?;
        let given_itself = [unused, instantiated, replaced, with_child].map(|graph| {
            let (own, given) = (graph.as_raw(), graph.into_raw().unwrap());
            // SAFETY: the graph was given up to this test.
            assert_eq!(unsafe { sys::cudaGraphDestroy(given) }.0, 0);
            own == given
        });
        assert_eq!(given_itself, [true, false, false, false]);
        Ok(())
    });
}
