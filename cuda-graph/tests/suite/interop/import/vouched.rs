//! Work whose arguments differ between captures, though the caller knows it to be the same.

use cuda_graph::{ErrorKind, FindingKind, ImportOptions};
use cuda_graph_sim::{Child, Config};

use super::library::{LEN, Library, arg, import, import_with};
use crate::rig::{release_all, test};
use crate::support::graphs::assert_fails;
use crate::support::other::{N, RawMemory};

fn vouched() -> ImportOptions {
    ImportOptions::new().same_work(true)
}

#[test]
fn padding_may_hold_anything() {
    test(|rig| {
        let (stream, gather) = (rig.stream(), rig.module.kernel("gather")?);
        let (x, mut out) = (stream.upload(&[3u32; LEN])?, stream.zeroed::<u32>(LEN)?);
        let mut random = fastrand::Rng::with_seed(cuda_graph_sim::seed());
        for options in (0..20)
            .map(|round| Some(vouched().overlap(round % 2 == 0)))
            .chain([None])
        {
            let (is_vouched, options) = (options.is_some(), options.unwrap_or_default());
            let imported = import_with(rig, options, (&mut out, &x), |library, (out, x)| {
                let temporary = library.alloc(LEN)?;
                library.copy(temporary, x, LEN)?;
                // The four bytes after `n`, and those after `bias`, hold a number and the rest of an address.
                let n = LEN as u64 | u64::from(random.u32(..)) << 32;
                let bias = 1 | (temporary as u64 & !0xffff_ffff);
                let words = [n, out as u64, x as u64, temporary as u64, 0, bias];
                library.launch(&gather, 1, &[arg(&words)], &[])?;
                library.free(temporary)
            });
            if !is_vouched {
                assert_fails(imported, ErrorKind::Varies, "ImportOptions::same_work");
                continue;
            }
            let exec = imported?.0.instantiate()?;
            let value = random.u32(..1000);
            exec.rebind_input(&x, &stream.upload(&[value; LEN])?)?;
            exec.launch(&stream)?;
            assert_eq!(stream.download(&out)?, [2 * value + 1; LEN]);
        }
        Ok(())
    });
}

#[test]
fn a_pointer_outside_its_memory_is_not_taken_for_padding() {
    test(|rig| {
        let stream = rig.stream();
        let mut table = stream.zeroed::<u64>(4)?;
        let (x, other) = (stream.zeroed::<u32>(LEN)?, stream.zeroed::<u32>(LEN)?);
        let (graph, _) = import_with(rig, vouched(), (&mut table, &x), |library, (table, x)| {
            let temporary = library.alloc(LEN)?;
            let addresses = [
                x.wrapping_sub(3),
                temporary,
                temporary.wrapping_sub(1),
                temporary.wrapping_add(LEN + 1),
            ];
            for (at, address) in addresses.into_iter().enumerate() {
                library.store(table.wrapping_add(at).cast(), address)?;
            }
            library.free(temporary)
        })?;
        let exec = graph.instantiate()?;
        exec.rebind_input(&x, &other)?;
        exec.launch(&stream)?;
        let stored = stream.download(&table)?;
        assert_eq!(stored[0], other.as_raw() as u64 - 12);
        assert_eq!(stored[2..], [stored[1] - 4, stored[1] + 4 * LEN as u64 + 4]);
        Ok(())
    });
}

#[test]
fn a_pointer_in_a_packed_struct_is_not_taken_for_padding() {
    test(|rig| {
        let (stream, affine) = (rig.stream(), rig.module.kernel("affine")?);
        let (mut out, x) = (stream.zeroed::<u64>(1)?, stream.zeroed::<u32>(LEN)?);
        for is_temporary in [true, false] {
            let imported = import_with(rig, vouched(), (&mut out, &x), |library, (out, x)| {
                let temporary = library.alloc(LEN)?;
                let address = if is_temporary {
                    temporary as u64
                } else {
                    x as u64
                };
                let packed = [0, address as u32, (address >> 32) as u32, 1];
                library.launch(&affine, 1, &[arg(&out), arg(&packed)], &[])?;
                library.free(temporary)
            });
            assert_fails(imported, ErrorKind::Unsupported, "packed struct");
        }
        Ok(())
    });
}

#[test]
fn other_nodes_and_other_shapes_are_still_refused() {
    test(|rig| {
        let (mut out, mut calls) = (rig.stream().zeroed::<u32>(LEN)?, 1..);
        let imported = import_with(rig, vouched(), (&mut out,), |library, (out,)| {
            library.set(out, 0, calls.next().unwrap())
        });
        assert_fails(
            imported,
            ErrorKind::Varies,
            "its shape or its value changed",
        );
        Ok(())
    });
}

#[test]
fn another_block_of_a_caching_allocator_is_refused_by_name() {
    test(|rig| {
        let (x, cache) = (rig.stream().zeroed::<u32>(N)?, RawMemory::of_bytes(4096)?);
        for copies in [false, true] {
            let mut blocks = (0..).map(|block| cache.ptr().wrapping_add(block * N));
            let mut work = |library: Library<'_>, (x,)| {
                let block = blocks.next().unwrap();
                if copies {
                    library.copy(block, x, N)
                } else {
                    library.mix(block, x, 0, N)
                }
            };
            assert_fails(
                import(rig, (&x,), &mut work),
                ErrorKind::Varies,
                "caching allocator",
            );
            assert_fails(
                import_with(rig, vouched(), (&x,), work),
                ErrorKind::Varies,
                "caching allocator",
            );
        }
        Ok(())
    });
}

#[test]
fn the_first_capture_is_kept_only_if_a_library_may_have_tied_memory_to_it() {
    Child::simulated(Config::default()).run(|| {
        test(|rig| {
            let (mut out, blocks) = (rig.stream().zeroed::<u64>(1)?, RawMemory::of_bytes(4096)?);
            let live_graphs = || cuda_graph_sim::live().unwrap().graphs;
            for (distance, expected) in [(0, 1), (N, 2)] {
                let (before, mut calls) = (live_graphs(), 0..);
                let imported = import_with(rig, vouched(), (&mut out,), |library, (out,)| {
                    let temporary = library.alloc(LEN)?;
                    library.store(
                        out.cast(),
                        blocks.ptr().wrapping_add(distance * calls.next().unwrap()),
                    )?;
                    library.free(temporary)
                })?;
                assert_eq!(live_graphs() - before, expected);
                let audit = imported.0.audit()?;
                assert_eq!(audit.find(FindingKind::OutsideAllocation).unwrap().count, 1);
                drop(imported);
                release_all(&rig.device)?;
            }
            Ok(())
        })
    });
}
