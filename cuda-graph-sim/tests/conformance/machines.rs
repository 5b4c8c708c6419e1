//! Machines that only the simulator can be, and how hostile it is.

use std::collections::BTreeSet;
use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex};

use cuda_graph_sim::{Child, Config, register, reseed};

use crate::rig::*;

#[test]
fn a_machine_without_a_usable_driver_or_a_device_says_which() {
    let machines = [
        (
            Config::default().without_driver(),
            Code::cudaErrorInsufficientDriver,
            0,
        ),
        (
            Config::default().driver_version(11040),
            Code::cudaErrorInsufficientDriver,
            11040,
        ),
        (
            Config::default().devices(0),
            Code::cudaErrorNoDevice,
            CUDART_VERSION as i32,
        ),
    ];
    for (config, refusal, version) in machines {
        Child::simulated(config).run(|| {
            assert_eq!(
                [
                    code!(cudaGetDeviceCount(&mut 0)),
                    code!(cudaGraphCreate(&mut null_mut(), 0))
                ],
                [refusal; 2]
            );
            let versions: [i32; 2] = [
                make!(cudaDriverGetVersion(_)),
                make!(cudaRuntimeGetVersion(_)),
            ];
            assert_eq!(versions, [version, CUDART_VERSION as i32]);
        });
    }
}

#[test]
fn a_small_device_without_pools_has_only_plain_allocations() {
    Child::simulated(Config::default().memory(1000).without_memory_pools()).run(|| {
        assert_eq!(
            code!(cudaMallocAsync(&mut null_mut(), 4, null_mut())),
            Code::cudaErrorNotSupported
        );
        let first = make!(cudaMalloc(_, 600));
        assert_eq!(
            code!(cudaMalloc(&mut null_mut(), 600)),
            Code::cudaErrorMemoryAllocation
        );
        ok!(cudaFree(first));
        ok!(cudaMalloc(&mut null_mut(), 600));
    });
}

#[test]
fn two_devices_are_apart_but_can_copy() {
    Child::simulated(Config::default().devices(2)).run(|| {
        let first = Rig::new();
        first.add(7);
        ok!(cudaSetDevice(1));
        assert_eq!(on_another_thread(&|| -> i32 { make!(cudaGetDevice(_)) }), 0);
        let second = Rig::new();
        let misplaced = try_launch(kernel(c"trap_now"), 1, 1, &[], first.s);
        assert_eq!(
            [misplaced, code!(cudaEventRecord(second.event, first.s))],
            [Code::cudaErrorInvalidResourceHandle; 2]
        );
        first.order(first.s, second.s);
        ok!(cudaMemcpyPeerAsync(
            second.x.cast(),
            1,
            first.x.cast(),
            0,
            4,
            second.s
        ));
        assert_eq!(second.read(), [7]);

        launch(c"trap_now", &[], second.s);
        assert_eq!(code!(cudaDeviceSynchronize()), Code::cudaErrorLaunchFailure);
        ok!(cudaStreamSynchronize(first.s));
    });
}

#[test]
fn work_runs_only_when_something_waits_for_it() {
    Child::simulated(Config::default()).run(|| {
        let rig = Rig::new();
        add(rig.pinned, 1, rig.s);
        ok!(cudaEventRecord(rig.event, rig.s));
        add(rig.pinned, 1, rig.s);
        add(rig.x, 1, rig.t);
        ok!(cudaStreamSynchronize(rig.t));
        assert_eq!(
            (code!(cudaEventQuery(rig.event)), rig.peek()),
            (Code::cudaErrorNotReady, 0)
        );
        ok!(cudaEventSynchronize(rig.event));
        assert_eq!(rig.peek(), 1);
    });
}

#[test]
fn the_seed_decides_the_order_of_independent_work() {
    Child::simulated(Config::default()).run(|| {
        let (rig, ran) = (Rig::new(), Arc::new(Mutex::new(Vec::new())));
        let log = ran.clone();
        register("add_scalar", move |k| {
            log.lock().unwrap().push(k.arg::<u32>(1))
        });
        let order = |seed| {
            reseed(seed);
            [(1, rig.s), (2, rig.s), (3, rig.t)]
                .into_iter()
                .for_each(|(name, stream)| add(rig.x, name, stream));
            ok!(cudaDeviceSynchronize());
            std::mem::take(&mut *ran.lock().unwrap())
        };
        let orders: Vec<_> = (0..30).map(order).collect();
        assert_eq!(orders, (0..30).map(order).collect::<Vec<_>>());
        assert_eq!(
            BTreeSet::from_iter(orders),
            [vec![1, 2, 3], vec![1, 3, 2], vec![3, 1, 2]].into()
        );
    });
}

#[test]
fn fresh_memory_is_junk_and_freed_memory_is_poisoned() {
    Child::simulated(Config::default()).run(|| {
        let rig = Rig::new();
        assert!(!download::<4>(rig.malloc(4), rig.s).contains(&0));
        ok!(cudaFreeHost(rig.pinned.cast()));
        assert_eq!(rig.peek(), 0xdddd_dddd);
    });
}

#[test]
fn a_graph_runs_at_its_streams_priority_unless_told_otherwise() {
    Child::simulated(Config::default()).run(|| {
        register("add_scalar", |k| {
            k.set(k.arg(0), k.priority().unsigned_abs())
        });
        let rig = Rig::new();
        let urgent = rig.stream(cudaStreamNonBlocking, -3);
        let graph = capture(urgent, || add(rig.x, 0, urgent));
        let own = cudaGraphInstantiateFlags::cudaGraphInstantiateFlagUseNodePriority.0;
        assert_eq!(
            (rig.run(rig.exec_with(graph, own)), rig.run(rig.exec(graph))),
            ([3], [0])
        );
    });
}

#[test]
fn calls_work_in_a_thread_local_destructor() {
    struct Memory(*mut c_void);
    impl Drop for Memory {
        fn drop(&mut self) {
            ok!(cudaFreeAsync(self.0, cudaStreamPerThread));
            ok!(cudaStreamSynchronize(cudaStreamPerThread));
        }
    }
    thread_local!(static MEMORY: Memory = Memory(make!(cudaMallocAsync(_, 4, cudaStreamPerThread))));
    Child::simulated(Config::default()).run(|| {
        cuda_graph_sim::leak_checked(|| {
            on_another_thread(&|| MEMORY.with(|memory| assert!(!memory.0.is_null())))
        });
    });
}
