//! Allocation, pools and allocation nodes.

use std::ffi::c_void;
use std::ptr::null_mut;

use crate::nodes::*;
use crate::rig::*;

const MIB: usize = 1 << 20;

fn new_pool(rig: &Rig, limit: usize) -> cudaMemPool_t {
    let properties = cudaMemPoolProps {
        allocType: cudaMemAllocationType::cudaMemAllocationTypePinned,
        location: compat::device_location(0),
        maxSize: limit,
        ..Default::default()
    };
    let pool = make!(cudaMemPoolCreate(_, &properties));
    rig.defer(move || ok!(cudaMemPoolDestroy(pool)));
    pool
}

/// The bytes that a pool has in use, and reserved.
fn usage(pool: cudaMemPool_t) -> [usize; 2] {
    [
        cudaMemPoolAttr::cudaMemPoolAttrUsedMemCurrent,
        cudaMemPoolAttr::cudaMemPoolAttrReservedMemCurrent,
    ]
    .map(|which| {
        let mut bytes = 0_usize;
        ok!(cudaMemPoolGetAttribute(
            pool,
            which,
            (&raw mut bytes).cast()
        ));
        bytes
    })
}

#[test]
fn freeing_waits_for_the_device() {
    with_rig(|rig| {
        let (device, host) = (
            make!(cudaMalloc(_, 16 * MIB)),
            make!(cudaHostAlloc(_, 16 * MIB, 0)),
        );
        write_slowly(rig.pinned, 1, rig.s);
        ok!(cudaFree(device));
        assert_eq!(rig.peek(), 1);
        write_slowly(rig.pinned, 2, rig.s);
        ok!(cudaFreeHost(host));
        assert_eq!(rig.peek(), 2);
    });
}

#[test]
fn an_upload_takes_pageable_bytes_at_once() {
    with_rig(|rig| {
        let source = std::cell::Cell::new(1);
        write_slowly(rig.x, 9, rig.s);
        copy(rig.x, source.as_ptr(), 1, rig.s);
        source.set(2);
        assert_eq!(rig.read(), [1]);
    });
}

#[test]
fn a_strided_copy_skips_between_rows() {
    with_rig(|rig| {
        let rows = [1_u32, 2, 3, 4, 5, 6];
        ok!(cudaMemcpy2DAsync(
            rig.x.cast(),
            8,
            rows.as_ptr().cast(),
            12,
            4,
            2,
            ANY_WAY,
            rig.s
        ));
        assert_eq!(rig.read(), [1, 0, 4, 0]);
    });
}

#[test]
fn a_pointer_tells_its_kind_of_memory() {
    with_rig(|rig| {
        let kind = |pointer: *const u32| {
            let attributes: cudaPointerAttributes =
                make!(cudaPointerGetAttributes(_, pointer.cast()));
            attributes.type_
        };
        assert_eq!(kind(rig.at(3)), cudaMemoryType::cudaMemoryTypeDevice);
        assert_eq!(kind(rig.pinned), cudaMemoryType::cudaMemoryTypeHost);
        assert_eq!(kind(&0), cudaMemoryType::cudaMemoryTypeUnregistered);
    });
}

#[test]
fn a_pool_keeps_freed_memory_up_to_its_threshold_until_trimmed() {
    with_rig(|rig| {
        let pool = new_pool(rig, 0);
        let cycle = || {
            let memory = make!(cudaMallocFromPoolAsync(_, MIB, pool, rig.s));
            assert_eq!(usage(pool)[0], MIB);
            ok!(cudaFreeAsync(memory, rig.s));
            ok!(cudaStreamSynchronize(rig.s));
            usage(pool)
        };
        assert_eq!(cycle(), [0, 0]);
        let (threshold, mut all) = (cudaMemPoolAttr::cudaMemPoolAttrReleaseThreshold, u64::MAX);
        ok!(cudaMemPoolSetAttribute(
            pool,
            threshold,
            (&raw mut all).cast()
        ));
        assert!(matches!(cycle(), [0, reserved] if reserved >= MIB));
        ok!(cudaMemPoolTrimTo(pool, 0));
        assert_eq!(usage(pool), [0, 0]);
    });
}

#[test]
fn faults_a_pools_limit_is_rounded_up() {
    with_rig(|rig| {
        let pool = new_pool(rig, 10 * MIB);
        let take = |_| {
            let mut memory = null_mut();
            (code!(cudaMallocFromPoolAsync(&mut memory, MIB, pool, rig.s)) == OK).then_some(memory)
        };
        let taken: Vec<_> = (0..100).map_while(take).collect();
        assert_eq!(taken.len(), 32);
        taken
            .into_iter()
            .for_each(|memory| ok!(cudaFreeAsync(memory, rig.s)));
    });
}

#[test]
fn faults_running_out_of_memory_does_not_stick() {
    with_rig(|rig| {
        let code = code!(cudaMallocAsync(&mut null_mut(), 1 << 40, rig.s));
        assert_eq!(
            [code, code!(cudaGetLastError())],
            [Code::cudaErrorMemoryAllocation; 2]
        );
        let (some, none): (_, *mut c_void) = (
            make!(cudaMallocAsync(_, 64, rig.s)),
            make!(cudaMallocAsync(_, 0, rig.s)),
        );
        assert!(none.is_null());
        ok!(cudaFreeAsync(some, rig.s));
    });
}

/// A graph that allocates a word, and adds its way to `x` through it.
fn allocating(rig: &Rig, frees: bool) -> (Graph, *mut c_void) {
    let mut word = null_mut();
    let graph = rig.capture(|| {
        ok!(cudaMallocAsync(&mut word, 4, rig.s));
        copy(word.cast(), rig.x, 1, rig.s);
        add(word.cast(), 1, rig.s);
        copy(rig.x, word.cast(), 1, rig.s);
        if frees {
            ok!(cudaFreeAsync(word, rig.s));
        }
    });
    (graph, word)
}

#[test]
fn a_graph_that_frees_what_it_allocates_relaunches_and_can_be_trimmed() {
    with_rig(|rig| {
        let reserved = || {
            let (which, mut bytes) = (
                cudaGraphMemAttributeType::cudaGraphMemAttrReservedMemCurrent,
                0_u64,
            );
            ok!(cudaDeviceGetGraphMemAttribute(
                0,
                which,
                (&raw mut bytes).cast()
            ));
            bytes
        };
        let (graph, _) = allocating(rig, true);
        let types = types(graph);
        assert_eq!(
            [types[0], types[4]],
            [
                Type::cudaGraphNodeTypeMemAlloc,
                Type::cudaGraphNodeTypeMemFree
            ]
        );
        let exec = make!(cudaGraphInstantiateWithFlags(_, graph, 0));
        assert_eq!((rig.run(exec), rig.run(exec)), ([1], [2]));
        ok!(cudaGraphExecDestroy(exec));
        assert_ne!(reserved(), 0);
        ok!(cudaDeviceGraphMemTrim(0));
        assert_eq!(reserved(), 0);
    });
}

#[test]
fn auto_free_lets_a_graph_that_does_not_free_relaunch() {
    with_rig(|rig| {
        let (graph, word) = allocating(rig, false);
        let exec = rig.exec_with(
            graph,
            cudaGraphInstantiateFlags::cudaGraphInstantiateFlagAutoFreeOnLaunch.0,
        );
        assert_eq!((rig.run(exec), rig.run(exec)), ([1], [2]));
        ok!(cudaFreeAsync(word, rig.s));
    });
}

#[test]
fn faults_a_graph_that_allocates_cannot_be_duplicated_or_relaunched_unfreed() {
    with_rig(|rig| {
        let (graph, word) = allocating(rig, false);
        let exec = rig.exec(graph);
        assert_eq!(
            try_to_duplicate(rig, graph),
            [Code::cudaErrorNotSupported; 3]
        );
        ok!(cudaGraphLaunch(exec, rig.s));
        assert_eq!(code!(cudaGraphLaunch(exec, rig.s)), INVALID);
        ok!(cudaFreeAsync(word, rig.s));
    });
}
