//! Outside memory that is not one plain allocation: reserved ranges, and pageable memory.

use std::ffi::c_void;
use std::mem::transmute;
use std::ptr::null_mut;

use cuda_graph::{ErrorKind, ExecOptions, FindingKind};
use cuda_graph_sim::{Child, Config};
use cuda_graph_sys::driver as types;

use super::library::{import, overlapped};
use crate::rig::test;
use crate::support::graphs::{assert_fails, edges_of};
use crate::support::other::{N, RawMemory, RawStream, call, hand_over};

/// The elements in a page of 2 MiB.
const PAGE: usize = 1 << 19;

/// Calls a function of the driver API, which must succeed.
macro_rules! driver {
    ($name:literal as $type:ident($($argument:expr),*)) => {{
        let mut function = null_mut();
        // SAFETY: the type is the function's own, and each call passes valid places and live handles.
        unsafe {
            call!(cudaGetDriverEntryPointByVersion($name.as_ptr(), &mut function, 12080, 0, null_mut())).unwrap();
            let function = transmute::<*mut c_void, types::$type>(function).unwrap();
            assert_eq!(function($($argument),*).0, 0, "{:?}", $name);
        }
    }};
}

/// The other code's reserved range with three mappings, as PyTorch's pool has.
struct ThreeMappings(*mut u32);

impl ThreeMappings {
    fn new() -> Self {
        // SAFETY: a location is a kind and an id, however the toolkit wraps the id. This is device 0.
        let location = unsafe { transmute::<[i32; 2], types::CUmemLocation>([1, 0]) };
        let properties = types::CUmemAllocationProp_v1 {
            type_: types::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
            location,
            ..Default::default()
        };
        let access = types::CUmemAccessDesc_v1 {
            location,
            flags: types::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
        };
        let (mut start, mut memory, bytes) = (0, 0, 4 * PAGE);
        driver!(c"cuMemAddressReserve" as PFN_cuMemAddressReserve_v10020(&mut start, 3 * bytes, 0, 0, 0));
        for page in (start..).step_by(bytes).take(3) {
            driver!(c"cuMemCreate" as PFN_cuMemCreate_v10020(&mut memory, bytes, &properties, 0));
            driver!(c"cuMemMap" as PFN_cuMemMap_v10020(page, bytes, 0, memory, 0));
            driver!(c"cuMemSetAccess" as PFN_cuMemSetAccess_v10020(page, bytes, &access, 1));
            driver!(c"cuMemRelease" as PFN_cuMemRelease_v10020(memory));
        }
        Self(start as *mut u32)
    }
}

impl Drop for ThreeMappings {
    fn drop(&mut self) {
        for page in (self.0 as types::CUdeviceptr_v2..)
            .step_by(4 * PAGE)
            .take(3)
        {
            driver!(c"cuMemUnmap" as PFN_cuMemUnmap_v10020(page, 4 * PAGE));
        }
        driver!(c"cuMemAddressFree" as PFN_cuMemAddressFree_v10020(self.0 as _, 3 * 4 * PAGE));
    }
}

#[test]
fn two_pointers_into_one_allocation_or_reservation_are_the_same_memory() {
    test(|rig| {
        let (stream, side) = (rig.stream(), RawStream::new()?);
        let (range, plain) = (ThreeMappings::new(), RawMemory::new()?);
        let (x, mut out) = (stream.zeroed::<u32>(N)?, stream.zeroed::<u32>(N)?);
        for (start, distance) in [(range.0, PAGE), (plain.ptr(), 1)] {
            let at = |place: usize| start.wrapping_add(place * distance);
            let (graph, _) = overlapped(rig, (&x, &mut out), |library, (x, out)| {
                library.mix(at(0), x, 0, 1)?;
                // SAFETY: both streams are live.
                unsafe { hand_over(library.stream, side.0) }?;
                library.on(side.0).mix(at(1), x, 0, 1)?;
                library.mix(out, at(2), 0, 1)?;
                // SAFETY: as above.
                unsafe { hand_over(side.0, library.stream) }
            })?;
            assert_eq!(edges_of(&graph), [(0, 1), (0, 2)]);
        }
        Ok(())
    });
}

#[test]
fn each_mapping_that_is_pointed_at_or_filled_is_watched() {
    test(|rig| {
        let stream = rig.stream();
        for (fills, mappings) in [(false, 2), (true, 3)] {
            let range = ThreeMappings::new();
            let page = |index: usize| range.0.wrapping_add(index * PAGE);
            let (graph, _) = import(rig, (), |library, ()| {
                if fills {
                    library.set(page(0), 0, 3 * PAGE)
                } else {
                    library.mix(page(1), page(2), 0, N)
                }
            })?;
            let audit = graph.audit()?;
            assert_eq!(
                audit.find(FindingKind::OutsideAllocation).unwrap().count,
                mappings
            );
            let exec = graph.instantiate_with(ExecOptions::new().check_allocations(true))?;
            exec.launch(&stream)?;
            stream.synchronize()?;
            drop(range);
            assert_fails(exec.launch(&stream), ErrorKind::Check, "freed allocation");
        }
        Ok(())
    });
}

#[test]
#[cfg_attr(
    not(target_os = "linux"),
    ignore = "only Linux lets kernels use pageable memory"
)]
fn kernels_that_share_pageable_memory_keep_their_order_where_they_can_use_it() {
    Child::simulated(Config::default().with_pageable_memory_access()).run(|| {
        test(|rig| {
            let (stream, mut shared) = (rig.stream(), vec![0u32; 2 * N]);
            let [mut a, mut b, mut c] = [(); 3].map(|()| stream.zeroed::<u32>(N).unwrap());
            let (x, shared) = (stream.zeroed::<u32>(N)?, shared.as_mut_ptr());
            let (graph, _) = overlapped(
                rig,
                (&x, &mut a, &mut b, &mut c),
                |library, (x, a, b, c)| {
                    let scalar = 0u32;
                    library.mix(shared, x, 0, N)?;
                    library.mix(a, shared.wrapping_add(1), 0, N)?;
                    library.blend(b, x, 0, N, 0x80_0000_0080)?;
                    library.blend(c, x, 0, N, &raw const scalar as u64)
                },
            )?;
            assert_eq!(edges_of(&graph), [(0, 1)]);
            Ok(())
        })
    });
}
