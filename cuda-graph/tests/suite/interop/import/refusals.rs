//! What cannot be kept or proven is refused, with the node and the reason.

use std::cell::Cell;
use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};

use cuda_graph::limits::MAX_IMPORTED_BRANCHES;
use cuda_graph::prelude::*;
use cuda_graph::{Error, ErrorKind, Result};

use super::library::{LEN, Library, import, overlapped};
use crate::rig::{Rig, test};
use crate::support::graphs::{assert_fails, load};
use crate::support::other::{RawStream, call, hand_over, made};

/// Asserts that `work`, which is given how often it has been called, is found to vary.
#[track_caller]
fn assert_varies(
    rig: &Rig,
    [node, reason]: [&str; 2],
    work: impl Fn(Library<'_>, *mut u32, *const u32, u32) -> Result<()>,
) -> Result<()> {
    let (stream, mut calls) = (rig.stream(), 0..);
    let (mut out, x) = (stream.zeroed::<u32>(LEN)?, stream.zeroed::<u32>(LEN)?);
    let imported = import(rig, (&mut out, &x), |library, (out, x)| {
        work(library, out, x, calls.next().unwrap())
    });
    let error = assert_fails(imported, ErrorKind::Varies, reason).to_string();
    assert!(
        error.contains(node) && error.contains("GraphManager::run"),
        "{error}"
    );
    assert!(!error.contains("plain capture"), "{error}");
    Ok(())
}

/// Asserts that `work`, which is given how often it has been called, is refused, and that a plain capture holds it.
#[track_caller]
fn assert_refused(
    rig: &Rig,
    [node, reason]: [&str; 2],
    work: impl Fn(Library<'_>, *mut u32, *const u32, u32) -> Result<()>,
) -> Result<()> {
    let (mut stream, mut calls) = (rig.stream(), 0..);
    let (mut out, x) = (stream.zeroed::<u32>(LEN)?, stream.zeroed::<u32>(LEN)?);
    let imported = import(rig, (&mut out, &x), |library, (out, x)| {
        work(library, out, x, calls.next().unwrap())
    });
    let error = assert_fails(imported, ErrorKind::Unsupported, reason);
    assert!(error.to_string().contains(node), "{error}");
    // SAFETY: the graph is never launched.
    let plain = stream.capture(|q| unsafe {
        q.foreign((&mut out, &x), |stream, (out, x)| {
            work(Library { rig, stream }, out, x, 0)
        })
    })?;
    assert!(!plain.is_empty());
    Ok(())
}

#[test]
fn work_that_differs_between_the_captures() {
    test(|rig| {
        let in_first = "node 0 of the capture (kernel \"mix\")";
        assert_varies(
            rig,
            [in_first, "of argument 2 differ"],
            |library, out, x, call| library.mix(out, x, call, LEN),
        )?;
        assert_varies(
            rig,
            [in_first, "it was a fill instead"],
            |library, out, x, call| match call {
                0 => library.mix(out, x, 1, LEN),
                _ => library.set(out, 0, LEN),
            },
        )?;
        assert_varies(
            rig,
            ["node 0", "its shape or its value changed"],
            |library, out, _, call| library.set(out, call as u8, LEN),
        )?;
        assert_varies(rig, ["node 0", "other memory"], |library, out, x, call| {
            library.copy(out.wrapping_add(call as usize), x, 1)
        })?;
        assert_varies(
            rig,
            ["node 1", "only one of two captures"],
            |library, out, _, call| (0..=call).try_for_each(|_| library.set(out, 0, LEN)),
        )
    });
}

#[test]
fn a_number_that_is_computed_from_an_address() {
    test(|rig| {
        let computations: [fn(u64, u64) -> u64; 4] = [
            |temporary, _| temporary >> 4,
            |temporary, out| out.wrapping_sub(temporary),
            |temporary, _| temporary - 4,
            |temporary, _| temporary + 4 * LEN as u64 + 4,
        ];
        computations.into_iter().try_for_each(|compute| {
            assert_varies(
                rig,
                [
                    "node 1 of the capture (kernel \"blend\")",
                    "from 16 of argument 0",
                ],
                |library, out, _, _| {
                    let temporary = library.alloc(LEN)?;
                    library.blend(
                        out,
                        temporary,
                        0,
                        LEN,
                        compute(temporary as u64, out as u64),
                    )?;
                    library.free(temporary)
                },
            )
        })
    });
}

#[test]
fn an_allocation_that_outlives_the_closure() {
    test(|rig| {
        assert_refused(
            rig,
            [
                "node 0 of the capture (an allocation of 512 bytes)",
                "does not free it",
            ],
            |library, out, _, _| library.copy(out, library.alloc(LEN)?, LEN),
        )
    });
}

#[test]
fn copies_that_cannot_be_followed() {
    test(|rig| {
        let on_host = [0u32; LEN];
        let mut out = rig.stream().zeroed::<u32>(LEN)?;
        let imported = import(rig, (&mut out,), |library, (out,)| {
            library.copy(out, on_host.as_ptr(), LEN)
        });
        assert_fails(imported, ErrorKind::Unsupported, "pageable");
        let imported = import(rig, (&out,), |library, (x,)| {
            library.set(x.cast_mut(), 0, LEN)
        });
        assert_fails(imported, ErrorKind::Unsupported, "passed as `&`");

        // SAFETY: the output is a valid place.
        let table = made(|table| unsafe { call!(cudaHostAlloc(table, 8, 0)) })?;
        assert_refused(rig, ["node 1", "from host memory"], |library, out, x, _| {
            let on_device = library.alloc(2)?;
            // SAFETY: the table has room for one address.
            unsafe { table.cast::<*const u32>().write(x) };
            library.copy(on_device, table.cast(), 2)?;
            library.follow(out, on_device, LEN)?;
            library.free(on_device)
        })?;
        assert_refused(rig, ["node 0", "from host memory"], |library, out, x, _| {
            // SAFETY: the table has room for one address.
            unsafe { table.cast::<*const u32>().write(x) };
            library.follow(out, table.cast(), LEN)
        })?;
        // SAFETY: no graph that points at it is left.
        unsafe { call!(cudaFreeHost(table)) }
    });
}

#[test]
fn with_overlap_a_written_buffer_that_no_node_points_at() {
    test(|rig| {
        let stream = rig.stream();
        let (mut unseen, mut out) = (stream.zeroed::<u32>(LEN)?, stream.zeroed::<u32>(LEN)?);
        let imported = overlapped(rig, (&mut unseen, &mut out), |library, (_, out)| {
            library.set(out, 0, LEN)
        });
        assert_fails(
            imported,
            ErrorKind::Unsupported,
            "no node points at buffer 0",
        );
        Ok(())
    });
}

#[test]
fn a_generator_that_is_refused_gives_new_numbers_under_a_manager() {
    test(|rig| {
        let (mut stream, graphs) = (rig.stream(), GraphManager::<u8>::new(&rig.device)?);
        let (mut out, offset) = (stream.zeroed::<u32>(LEN)?, Cell::new(0));
        let generate = |library: Library<'_>, (out,)| {
            offset.set(offset.get() + 1);
            let zeros = library.alloc(LEN)?;
            library.set(zeros, 0, LEN)?;
            library.blend(out, zeros, 0, LEN, offset.get())?;
            library.free(zeros)
        };
        assert_fails(
            import(rig, (&mut out,), generate),
            ErrorKind::Varies,
            "GraphManager::capture",
        );
        for _ in 0..3 {
            // SAFETY: the work uses only the buffer and its own temporary.
            let exec = graphs.capture(&0, &mut stream, |q| unsafe {
                q.foreign((&mut out,), |stream, out| {
                    generate(Library { rig, stream }, out)
                })
            })?;
            exec.launch(&stream)?;
            assert_eq!(stream.download(&out)?, [offset.get() as u32; LEN]);
        }
        Ok(())
    });
}

/// The word is a `u16` and six bytes of padding, which hold the rest of an address. Whether it moves by as much as
/// that address depends on the layout, so every distance between the captures is tried.
#[test]
fn a_small_field_beside_most_of_an_address_is_never_changed() {
    const FIELD: usize = 0x200;
    const WIDE: usize = 1 << 15;
    test(|rig| {
        let stream = rig.stream();
        let (mut out, mut wide) = (stream.zeroed::<u64>(1)?, stream.zeroed::<u32>(2 * WIDE)?);
        let mut most_calls = 0;
        for (granules, in_buffer) in (0..256).flat_map(|count| [(count, false), (count, true)]) {
            let mut import_with_mask = |mask: usize| {
                let (buffers, mut calls) = ((&mut out, wide.view_mut(..WIDE + granules * LEN)?), 0);
                let imported = import(rig, buffers, |library, (out, wide)| {
                    calls += 1;
                    let temporary = library.alloc(WIDE)?;
                    let old = if in_buffer { wide } else { temporary }.wrapping_add(WIDE / 2);
                    library.store(out.cast(), old.map_addr(|at| (at & !mask) | (FIELD & mask)))?;
                    library.free(temporary)
                });
                most_calls = most_calls.max(calls);
                imported.map(|(_, report)| report.pointers_moved)
            };
            assert_eq!(import_with_mask(0)?, 2);
            match import_with_mask(0xffff) {
                Ok(moved) => assert_eq!(moved, 1),
                Err(error) => assert_eq!(error.kind(), ErrorKind::Varies, "{error}"),
            }
        }
        assert!(
            most_calls > 2,
            "no layout left an address's low bits as they were"
        );
        Ok(())
    });
}

#[test]
fn a_host_function() {
    extern "C" fn nothing(_: *mut c_void) {}
    test(|rig| {
        assert_refused(
            rig,
            ["node 1 of the capture (a host function)", "as children"],
            |library, out, _, _| {
                library.set(out, 0, LEN)?;
                // SAFETY: the function does nothing.
                unsafe {
                    call!(cudaLaunchHostFunc(
                        library.stream,
                        Some(nothing),
                        std::ptr::null_mut()
                    ))
                }
            },
        )
    });
}

#[test]
fn a_kernel_of_nccl() {
    test(|rig| {
        for (name, shown) in [
            ("ncclDevKernel_AllReduce", "\"ncclDevKernel_AllReduce\""),
            (
                "_Z40ncclDevKernel_AllReduce_Sum_bf16_RING_LL24ncclDevKernelArgsStorageILm4096EE",
                "\"ncclDevKernel_AllReduce_Sum_bf16_RING_LL\"",
            ),
            (
                "_Z30ncclSymkDevKernel_AllGather_LL21ncclSymkDevWorkArgs4K",
                "\"ncclSymkDevKernel_AllGather_LL\"",
            ),
        ] {
            cuda_graph_sim::register(name, |_| {});
            let ptx = cuda_graph_sim::kernels::BASIC.replace("trap_now", name);
            let kernel = load(rig, &ptx, name)?;
            assert_refused(
                rig,
                [shown, "NCCL's kernels share state"],
                |library, _, _, _| library.launch(&kernel, 1, &[], &[]),
            )?;
        }
        Ok(())
    });
}

#[test]
fn too_many_branches() {
    test(|rig| {
        let mut out = rig.stream().zeroed::<u32>(1024)?;
        let sides: Vec<_> = (0..=MAX_IMPORTED_BRANCHES)
            .map(|_| RawStream::new())
            .collect::<Result<_>>()?;
        let mut import_on = |sides: &[RawStream]| {
            import(rig, (&mut out,), |library, (out,)| {
                for (at, side) in sides.iter().enumerate() {
                    // SAFETY: both streams are live.
                    unsafe { hand_over(library.stream, side.0) }?;
                    library.on(side.0).set(out.wrapping_add(at), 1, 1)?;
                }
                // SAFETY: as above.
                sides
                    .iter()
                    .try_for_each(|side| unsafe { hand_over(side.0, library.stream) })
            })
        };
        assert_eq!(import_on(&sides[1..])?.1.depth_before, 1);
        assert_fails(import_on(&sides), ErrorKind::LimitExceeded, "256 branches");
        Ok(())
    });
}

#[test]
fn a_closure_that_fails_panics_or_does_nothing_leaves_nothing_behind() {
    test(|rig| {
        let stream = rig.stream();
        let (mut out, x) = (stream.zeroed::<u32>(LEN)?, stream.upload(&[1u32; LEN])?);
        for (bad_call, panics) in [(0, false), (1, false), (0, true), (1, true)] {
            let mut calls = 0..;
            let result = catch_unwind(AssertUnwindSafe(|| {
                import(rig, (&mut out, &x), |library, (out, x)| {
                    library.two_branches(out, x)?;
                    match calls.next() == Some(bad_call) {
                        true if panics => panic!("on purpose"),
                        true => Err(Error::other("on purpose")),
                        false => Ok(()),
                    }
                })
            }));
            assert_eq!(result.is_err(), panics);
            assert!(
                result.is_err()
                    || result
                        .unwrap()
                        .unwrap_err()
                        .to_string()
                        .contains("on purpose")
            );
        }
        assert_fails(
            import(rig, (), |_, ()| Ok(())),
            ErrorKind::Capture,
            "captured nothing",
        );
        let (graph, _) = import(rig, (&mut out, &x), |library, (out, x)| {
            library.two_branches(out, x)
        })?;
        graph.instantiate()?.launch(&stream)?;
        assert_eq!(stream.download(&out)?, [7; LEN]);
        Ok(())
    });
}

#[test]
fn scratch_is_no_buffer_for_an_import() {
    test(|rig| {
        Graph::record(&rig.device, |q| {
            let imported = import(rig, (&mut q.scratch::<u32>(LEN)?,), |_, _| unreachable!());
            assert_fails(imported, ErrorKind::InvalidArgument, "scratch");
            Ok(())
        })
        .map(drop)
    });
}

#[test]
fn safe_code_cannot_change_its_copies_and_fills() {
    test(|rig| {
        let stream = rig.stream();
        let (mut out, x, mut other) = (
            stream.zeroed::<u32>(LEN)?,
            stream.zeroed::<u32>(LEN)?,
            stream.zeroed::<u32>(LEN)?,
        );
        let (graph, _) = import(rig, (&mut out, &x), |library, (out, x)| {
            library.set(out, 0, LEN).and(library.copy(out, x, LEN))
        })?;
        let (exec, nodes) = (graph.instantiate()?, graph.inspect()?);
        let [fill, copy] = [0, 1].map(|at| nodes.nodes()[at].id);
        for result in [
            exec.set_enabled(fill, false),
            exec.set_fill(fill, &mut other, 1),
            exec.set_copy(copy, &x, &mut other),
        ] {
            assert_fails(result, ErrorKind::Refused, "imported work");
        }
        Ok(())
    });
}
