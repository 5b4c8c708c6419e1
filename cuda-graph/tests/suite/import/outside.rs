//! Outside memory that is not one plain allocation: reserved ranges, and pageable memory.

use cuda_graph::{ErrorKind, ExecOptions, FindingKind, GrowingBuffer, Result};
use cuda_graph_sim::{Child, Config};

use super::library::{import, overlapped};
use crate::foreign::other::{N, RawMemory, RawStream, hand_over};
use crate::graphs::{assert_fails, edges_of};
use crate::rig::{Rig, test};

/// The elements in a page of 2 MiB.
const PAGE: usize = 1 << 19;

/// A reserved range of three mappings, as PyTorch's pool has, which an import is not told of.
fn three_mappings(rig: &Rig) -> Result<GrowingBuffer<u32>> {
    let mut range = GrowingBuffer::new(rig.device.pool()?, 3 * PAGE)?;
    for pages in 1..=3 {
        range.grow_to(pages * PAGE)?;
    }
    Ok(range)
}

#[test]
fn two_pointers_into_one_allocation_or_reservation_are_the_same_memory() {
    test(|rig| {
        let (stream, side) = (rig.stream(), RawStream::new()?);
        let (range, plain) = (three_mappings(rig)?, RawMemory::new()?);
        let (x, mut out) = (stream.zeroed::<u32>(N)?, stream.zeroed::<u32>(N)?);
        for (start, distance) in [(range.as_raw(), PAGE), (plain.ptr(), 1)] {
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
            let range = three_mappings(rig)?;
            let page = |index: usize| range.as_raw().wrapping_add(index * PAGE);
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
            rig.device.collect()?;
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
