//! What cannot be kept or proven is refused, with the node and the reason.

use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};

use cuda_graph::limits::MAX_IMPORTED_BRANCHES;
use cuda_graph::prelude::*;
use cuda_graph::{Error, ErrorKind, Result};

use super::library::{LEN, Library, arg, import};
use crate::foreign::other::{RawStream, call, hand_over, made};
use crate::graphs::{assert_fails, load};
use crate::rig::{Rig, test};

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
        assert_refused(
            rig,
            [in_first, "of argument 2 differ"],
            |library, out, x, call| library.mix(out, x, call, LEN),
        )?;
        assert_refused(
            rig,
            [in_first, "it was a fill instead"],
            |library, out, x, call| match call {
                0 => library.mix(out, x, 1, LEN),
                _ => library.set(out, 0, LEN),
            },
        )?;
        assert_refused(
            rig,
            ["node 0", "its shape or its value changed"],
            |library, out, _, call| library.set(out, call as u8, LEN),
        )?;
        assert_refused(
            rig,
            ["node 1", "only one of the two captures"],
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
            assert_refused(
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
        let copy = "node 0 of the capture (a copy)";
        let on_host = [0u32; LEN];
        assert_refused(rig, [copy, "pageable"], |library, out, _, _| {
            library.copy(out, on_host.as_ptr(), LEN)
        })?;
        assert_refused(rig, [copy, "passed as `&`"], |library, out, x, _| {
            library.copy(x.cast_mut(), out, LEN)
        })?;

        // SAFETY: the output is a valid place.
        let table = made(|table| unsafe { call!(cudaHostAlloc(table, 8, 0)) })?;
        assert_refused(
            rig,
            ["node 1", "uploads the address"],
            |library, out, x, _| {
                let on_device = library.alloc(2)?;
                // SAFETY: the table has room for one address.
                unsafe { table.cast::<*const u32>().write(x) };
                library.copy(on_device, table.cast(), 2)?;
                let args = [arg(&out), arg(&on_device), arg(&1u32), arg(&(LEN as u32))];
                library.launch(&rig.module.kernel("sum_indirect")?, 1, &args, &[])?;
                library.free(on_device)
            },
        )?;
        // SAFETY: no graph that points at it is left.
        unsafe { call!(cudaFreeHost(table)) }
    });
}

#[test]
fn a_written_buffer_that_no_node_points_at() {
    test(|rig| {
        assert_refused(
            rig,
            ["buffer 0", "nothing shows which nodes write it"],
            |library, _, x, _| {
                let temporary = library.alloc(LEN)?;
                library.copy(temporary, x, LEN).and(library.free(temporary))
            },
        )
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
        let name = "ncclDevKernel_AllReduce";
        cuda_graph_sim::register(name, |_| {});
        let kernel = load(
            rig,
            &cuda_graph_sim::kernels::BASIC.replace("trap_now", name),
            name,
        )?;
        assert_refused(
            rig,
            [name, "NCCL's kernels share state"],
            |library, _, _, _| library.launch(&kernel, 1, &[], &[]),
        )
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
