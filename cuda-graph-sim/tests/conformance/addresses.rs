//! Which addresses and ids allocations get.

use std::ffi::c_void;
use std::ptr::null_mut;

use cuda_graph_sys::cudaStreamCaptureMode;

use crate::rig::*;

const BYTES: usize = 8 << 20;

#[test]
fn a_freed_address_is_given_out_again_with_a_new_id() {
    with_rig(|rig| {
        type Pair<'a> = (&'a dyn Fn() -> *mut c_void, &'a dyn Fn(*mut c_void));
        let kinds: [Pair<'_>; 3] = [
            (&|| make!(cudaMalloc(_, BYTES)), &|at| ok!(cudaFree(at))),
            (&|| make!(cudaHostAlloc(_, 4096, 0)), &|at| {
                ok!(cudaFreeHost(at))
            }),
            (&|| make!(cudaMallocAsync(_, BYTES, rig.s)), &|at| {
                ok!(cudaFreeAsync(at, rig.s))
            }),
        ];
        for (allocate, free) in kinds {
            let [first, second] = [0, 1].map(|word| {
                let address = allocate();
                let [id, ..] = identify(address);
                write_slowly(address.cast(), 7 + word, rig.s);
                copy(rig.at(word as usize), address.cast(), 1, rig.s);
                free(address);
                assert_eq!(identify(address), [0; 3]);
                (address, id)
            });
            assert!(first.0 == second.0 && first.1 != second.1);
            assert_eq!(rig.read(), [7, 8]);
        }
    });
}

#[test]
fn an_allocation_node_has_a_new_id_from_each_launch_until_its_free() {
    with_rig(|rig| {
        let mut address = null_mut();
        let exec = rig.exec(rig.capture(|| ok!(cudaMallocAsync(&mut address, 4096, rig.s))));
        let ids = [(); 2].map(|()| {
            assert_eq!(identify(address), [0; 3]);
            ok!(cudaGraphLaunch(exec, rig.s));
            let [id, start, bytes] = identify(address);
            assert!(id != 0 && (start, bytes) == (address.addr(), 4096));
            ok!(cudaFreeAsync(address, rig.s));
            id
        });
        assert_ne!(ids[0], ids[1]);
    });
}

#[test]
fn a_variable_is_an_allocation_until_its_module_is_unloaded() {
    with_rig(|_| {
        let library = load(
            ".version 7.0\n.target sm_75\n.address_size 64\n.visible .global .align 4 .b8 table[64];\n",
        );
        let address: *mut c_void =
            make!(cudaLibraryGetGlobal(_, &mut 0, library, c"table".as_ptr()));
        let [id, start, bytes] = identify(address);
        assert!(id != 0 && (start, bytes) == (address.addr(), 64));
        ok!(cudaLibraryUnload(library));
        assert_eq!(identify(address), [0; 3]);
    });
}

#[test]
fn live_graphs_may_reserve_about_twice_the_devices_memory_and_each_reuses_its_own() {
    with_rig(|rig| {
        let (mut free, mut total, mut graphs) = (0, 0, Vec::new());
        ok!(cudaMemGetInfo(&mut free, &mut total));
        let mut status = Code::cudaSuccess;
        while status == Code::cudaSuccess && graphs.len() < 50 {
            let (mode, mut graph) = (
                cudaStreamCaptureMode::cudaStreamCaptureModeThreadLocal,
                null_mut(),
            );
            ok!(cudaStreamBeginCapture(rig.s, mode));
            for _ in 0..3 {
                let mut address = null_mut();
                status = code!(cudaMallocAsync(&mut address, total / 20, rig.s));
                if status != Code::cudaSuccess {
                    break;
                }
                ok!(cudaFreeAsync(address, rig.s));
            }
            let _ = code!(cudaStreamEndCapture(rig.s, &mut graph));
            graphs.extend(Some(graph).filter(|graph| !graph.is_null()));
        }
        let count = graphs.len();
        for graph in graphs {
            ok!(cudaGraphDestroy(graph));
        }
        assert_eq!(status, Code::cudaErrorMemoryAllocation);
        assert!((36..=42).contains(&count), "{count}");
    });
}
