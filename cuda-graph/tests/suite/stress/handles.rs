//! Counting CUDA objects from the calls that make and release them, which works on a GPU too.

use std::collections::BTreeMap;

/// Each kind of object, the calls that make one, and those that release one.
const KINDS: [(&str, &str, &str); 9] = [
    (
        "streams",
        "StreamCreateWithFlags StreamCreateWithPriority",
        "StreamDestroy",
    ),
    ("events", "EventCreateWithFlags", "EventDestroy"),
    (
        "graphs",
        "GraphCreate GraphClone StreamEndCapture",
        "GraphDestroy",
    ),
    ("execs", "GraphInstantiateWithParams", "GraphExecDestroy"),
    ("captures", "StreamBeginCapture", "StreamEndCapture"),
    ("modules", "LibraryLoadData", "LibraryUnload"),
    ("pools", "MemPoolCreate", "MemPoolDestroy"),
    (
        "device blocks",
        "Malloc MallocAsync MallocFromPoolAsync MallocManaged",
        "Free FreeAsync",
    ),
    (
        "pinned blocks",
        "HostAlloc HostRegister",
        "FreeHost HostUnregister",
    ),
];

/// By kind, how many more objects were made than released. Kinds that are even are left out.
pub type Balance = BTreeMap<&'static str, isize>;

/// The balance of `log`, in which every call succeeded but one named `failed`.
pub fn balance(log: &[&'static str], failed: Option<&'static str>) -> Balance {
    let mut calls = BTreeMap::<&str, isize>::new();
    log.iter()
        .for_each(|call| *calls.entry(call).or_default() += 1);
    failed
        .iter()
        .for_each(|call| *calls.entry(call).or_default() -= 1);
    let count = |names: &str| -> isize {
        let made = |name| calls.get(&*format!("cuda{name}"));
        names.split(' ').filter_map(made).sum()
    };
    KINDS
        .into_iter()
        .map(|(kind, make, release)| (kind, count(make) - count(release)))
        .filter(|&(_, surplus)| surplus != 0)
        .collect()
}

#[test]
fn the_balance_shows_every_kind_of_object_that_is_kept() {
    use cuda_graph::prelude::*;

    crate::rig::test(|rig| {
        let (kept, log) = cuda_graph_sim::log_calls(|| -> cuda_graph::Result<_> {
            let (stream, pool) = (rig.stream(), MemoryPool::new(&rig.device)?);
            let graph = Graph::record(&rig.device, |q| q.empty())?;
            Ok((
                (
                    pool.alloc::<u8>(&stream, 1)?,
                    PinnedBuffer::<u8>::new(&rig.device, 1)?,
                ),
                (graph.instantiate()?, graph, stream),
                (Event::new(&rig.device)?, crate::rig::Rig::new(&rig.device)?),
            ))
        });
        let _kept = kept?;
        let left = balance(&log, None);
        for (kind, ..) in KINDS {
            let surplus = left.get(kind).copied().unwrap_or(0);
            assert_eq!(surplus.signum(), isize::from(kind != "captures"), "{kind}");
        }
        Ok(())
    });
}
