//! Reserved addresses, and nodes that use them while they have no memory.

use std::ptr::null_mut;

use cuda_graph_sim::{Child, Config, ViolationKind, take_violations};
use cuda_graph_sys::driver::{self as types, CUmemLocation};

use crate::nodes::*;
use crate::rig::*;

const PAGE: usize = 2 << 20;

/// Calls a function of the driver API, which must succeed.
macro_rules! driver_ok {
    ($name:literal as $type:ident($($argument:expr),*)) => {{
        let function = driver::<types::$type>($name).unwrap();
        assert_eq!(code!(function($($argument),*)).0, 0, "{:?}", $name);
    }};
}

/// Reserves two pages, which the test must leave mapped.
fn reserve(rig: &Rig) -> [Words; 2] {
    let mut start = 0;
    driver_ok!(c"cuMemAddressReserve" as PFN_cuMemAddressReserve_v10020(&mut start, 2 * PAGE, 0, 0, 0));
    let pages = [0, PAGE].map(|offset| (start as usize + offset) as Words);
    rig.defer(move || {
        unmap(pages[0]);
        unmap(pages[1]);
        driver_ok!(c"cuMemAddressFree" as PFN_cuMemAddressFree_v10020(start, 2 * PAGE));
    });
    pages
}

fn map(page: Words) {
    // SAFETY: a location is a kind and an id, however the toolkit wraps the id. This is device 0.
    let location = unsafe { std::mem::transmute::<[i32; 2], CUmemLocation>([1, 0]) };
    let properties = types::CUmemAllocationProp_v1 {
        type_: types::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
        location,
        ..Default::default()
    };
    let access = types::CUmemAccessDesc_v1 {
        location,
        flags: types::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
    };
    let mut memory = 0;
    driver_ok!(c"cuMemCreate" as PFN_cuMemCreate_v10020(&mut memory, PAGE, &properties, 0));
    driver_ok!(c"cuMemMap" as PFN_cuMemMap_v10020(page as _, PAGE, 0, memory, 0));
    driver_ok!(c"cuMemSetAccess" as PFN_cuMemSetAccess_v10020(page as _, PAGE, &access, 1));
    driver_ok!(c"cuMemRelease" as PFN_cuMemRelease_v10020(memory));
}

fn unmap(page: Words) {
    driver_ok!(c"cuMemUnmap" as PFN_cuMemUnmap_v10020(page as _, PAGE));
}

fn graph_of(rig: &Rig, node: Params) -> Graph {
    let graph = rig.graph();
    node.add_to(graph, &[]);
    graph
}

fn try_update(exec: cudaGraphExec_t, graph: Graph) -> Code {
    code!(cudaGraphExecUpdate(exec, graph, &mut Default::default()))
}

/// Execs that copy pinned memory to `page`, made in each way that there is.
fn copies_to(rig: &Rig, page: Words) -> [cudaGraphExec_t; 4] {
    let added = graph_of(rig, Params::copy(page, rig.pinned, 1));
    let captured = rig.capture(|| copy(page, rig.pinned, 1, rig.s));
    let other = graph_of(rig, Params::copy(rig.x, rig.pinned, 1));
    let (set, updated) = (rig.exec(other), rig.exec(other));
    assert_eq!(
        Params::copy(page, rig.pinned, 1).set(set, nodes(other)[0]),
        OK
    );
    assert_eq!(try_update(updated, added), OK);
    [rig.exec(added), rig.exec(captured), set, updated]
}

#[test]
fn each_mapping_has_an_id_and_the_range_is_the_reservation() {
    with_rig(|rig| {
        let pages = reserve(rig);
        let id = |page: Words| {
            let [id, start, bytes] = identify(page.wrapping_add(1));
            assert_eq!((start, bytes), (pages[0].addr(), 2 * PAGE));
            let attributes: cudaPointerAttributes = make!(cudaPointerGetAttributes(_, page.cast()));
            assert_eq!(
                attributes.type_ == cudaMemoryType::cudaMemoryTypeUnregistered,
                id == 0
            );
            id
        };
        assert_eq!(pages.map(id), [0, 0]);
        map(pages[0]);
        map(pages[1]);
        let [first, second] = pages.map(id);
        assert!(first != 0 && second != 0 && first != second);
        unmap(pages[1]);
        assert_eq!(pages.map(id), [first, 0]);
        map(pages[1]);
        assert!(![0, first, second].contains(&id(pages[1])));
    });
}

#[test]
fn faults_a_copy_node_is_accepted_unless_only_its_end_is_unmapped() {
    with_rig(|rig| {
        let pages = reserve(rig);
        map(pages[0]);
        copies_to(rig, pages[1]);
        let mut across = Params::copy(pages[1].wrapping_sub(1), rig.x, 2);
        assert_eq!(across.try_add(rig.graph(), &[]), Err(INVALID));
        map(pages[1]);
    });
}

/// On a GPU the launch crashes the process.
#[test]
fn launching_a_copy_that_was_made_on_unmapped_memory_is_caught() {
    Child::simulated(Config::default()).run(|| {
        let rig = Rig::new();
        let [page, _] = reserve(&rig);
        let execs = copies_to(&rig, page);
        map(page);
        for exec in execs {
            rig.run::<1>(exec);
            let kinds: Vec<_> = take_violations().iter().map(|one| one.kind).collect();
            assert_eq!(kinds, [ViolationKind::DriverFault]);
        }
    });
}

#[test]
fn faults_a_fill_of_unmapped_memory_never_gets_into_an_exec() {
    with_rig(|rig| {
        let pages = reserve(rig);
        map(pages[0]);
        map(pages[1]);
        let fill = |page| Params::fill(page, 1, 1, 4);
        let (other, earlier) = (graph_of(rig, fill(pages[0])), graph_of(rig, fill(pages[1])));
        let exec = rig.exec(other);
        unmap(pages[1]);
        assert_eq!(fill(pages[1]).try_add(rig.graph(), &[]), Err(INVALID));
        assert_eq!(fill(pages[1]).set(exec, nodes(other)[0]), INVALID);
        assert_eq!(
            try_update(exec, earlier),
            Code::cudaErrorGraphExecUpdateFailure
        );
        let captured = rig.capture(|| ok!(cudaMemsetAsync(pages[1].cast(), 1, 4, rig.s)));
        for graph in [earlier, captured] {
            assert_eq!(
                code!(cudaGraphInstantiateWithFlags(&mut null_mut(), graph, 0)),
                INVALID
            );
        }
        map(pages[1]);
    });
}

#[test]
fn faults_earlier_copies_and_any_kernel_work_once_their_memory_is_back() {
    with_rig(|rig| {
        let pages = reserve(rig);
        map(pages[0]);
        map(pages[1]);
        let graph = graph_of(rig, Params::copy(rig.x, pages[1], 1));
        let other = rig.exec(graph_of(rig, Params::copy(rig.x, pages[0], 1)));
        unmap(pages[1]);
        assert_eq!(try_update(other, graph), OK);
        let clone = rig.keep(make!(cudaGraphClone(_, graph)));
        let copies = [graph, clone, graph_of(rig, Params::child(graph))].map(|one| rig.exec(one));
        let kernel = rig.exec(graph_of(rig, Params::add(pages[1], 1)));
        ok!(cudaGraphUpload(copies[0], rig.s));
        ok!(cudaStreamSynchronize(rig.s));
        map(pages[1]);
        upload(pages[1], &[0], rig.s);
        for (exec, count) in copies.into_iter().chain([other]).zip(1..) {
            ok!(cudaGraphLaunch(kernel, rig.s));
            assert_eq!(rig.run(exec), [count]);
        }
    });
}
