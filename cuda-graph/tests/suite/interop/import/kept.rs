//! Nothing that the capture says is lost.

use cuda_graph::prelude::*;
use cuda_graph::sys::{self, cudaLaunchAttributeID as Id};
use cuda_graph::{GraphOptions, ImportOptions, Result};
use cuda_graph_sim::kernels::SM90;

use super::library::{LEN, Library, arg, attribute, import, import_with, overlapped};
use crate::rig::{Rig, test};
use crate::support::graphs::{edges_of, load, raw_edges, raw_nodes};
use crate::support::other::{N, RawMemory, RawStream, call, hand_over};

#[test]
fn sm90_launch_attributes_reach_the_node() {
    test(|rig| {
        let (stream, cluster_size) = (rig.stream(), load(rig, SM90, "cluster_size")?);
        let mut out = stream.zeroed::<u32>(2)?;
        let remote = sys::cudaLaunchMemSyncDomain::cudaLaunchMemSyncDomainRemote;
        let clustered = [
            attribute(Id::cudaLaunchAttributeClusterDimension, |value| {
                (value.clusterDim.x, value.clusterDim.y, value.clusterDim.z) = (4, 1, 1)
            }),
            attribute(Id::cudaLaunchAttributePriority, |value| value.priority = -1),
            attribute(Id::cudaLaunchAttributeMemSyncDomain, |value| {
                value.memSyncDomain = remote
            }),
        ];
        let cooperative = [attribute(Id::cudaLaunchAttributeCooperative, |value| {
            value.cooperative = 1
        })];
        let (graph, _) = import(rig, (&mut out,), |library, (out,)| {
            library.launch(&cluster_size, 8, &[arg(&out)], &clustered)?;
            library.launch(&cluster_size, 8, &[arg(&out.wrapping_add(1))], &cooperative)
        })?;
        let nodes = raw_nodes(&graph)?;
        let read = |node: usize, id| {
            let mut value = sys::cudaLaunchAttributeValue::default();
            // SAFETY: the node is live. Each of these attributes is one integer.
            unsafe {
                call!(cudaGraphKernelNodeGetAttribute(nodes[node], id, &mut value))
                    .map(|()| value.priority)
            }
        };
        let ids = [
            Id::cudaLaunchAttributePriority,
            Id::cudaLaunchAttributeMemSyncDomain,
            Id::cudaLaunchAttributeCooperative,
        ];
        assert_eq!(ids.map(|id| read(0, id).unwrap()), [-1, remote.0 as i32, 0]);
        assert_eq!(ids.map(|id| read(1, id).unwrap()), [0, 0, 1]);

        // Setting a node must not lose them either.
        let (exec, mut next) = (graph.instantiate()?, stream.zeroed(2)?);
        exec.launch(&stream)?;
        exec.rebind(&out, &mut next)?;
        exec.launch(&stream)?;
        assert_eq!(
            [stream.download(&out)?, stream.download(&next)?],
            [[4, 1]; 2]
        );
        Ok(())
    });
}

#[test]
#[ignore = "needs a GPU: the simulator has no L2 windows"]
fn an_l2_window_is_kept_on_outside_memory_and_refused_on_a_temporary() {
    test(|rig| {
        let (stream, kernel, weights) = (
            rig.stream(),
            rig.module.kernel("add_scalar")?,
            RawMemory::new()?,
        );
        let add = |library: Library<'_>, x: *mut u32, window: *mut u32| {
            let window = attribute(Id::cudaLaunchAttributeAccessPolicyWindow, |value| {
                value.accessPolicyWindow = sys::cudaAccessPolicyWindow {
                    base_ptr: window.cast(),
                    num_bytes: 4 * N,
                    hitRatio: 0.5,
                    hitProp: sys::cudaAccessProperty::cudaAccessPropertyStreaming,
                    missProp: sys::cudaAccessProperty::cudaAccessPropertyNormal,
                }
            });
            library.launch(
                &kernel,
                1,
                &[arg(&x), arg(&1u32), arg(&(N as u32))],
                &[window],
            )
        };
        let mut x = stream.zeroed::<u32>(N)?;
        let (graph, _) = import(rig, (&mut x,), |library, (x,)| {
            add(library, x, weights.ptr())
        })?;
        let (id, mut value) = (
            Id::cudaLaunchAttributeAccessPolicyWindow,
            Default::default(),
        );
        // SAFETY: the node is live, and the value is read as the attribute that was asked for.
        let window = unsafe {
            call!(cudaGraphKernelNodeGetAttribute(
                raw_nodes(&graph)?[0],
                id,
                &mut value
            ))?;
            value.accessPolicyWindow
        };
        assert_eq!(
            (window.base_ptr, window.hitRatio),
            (weights.ptr().cast(), 0.5)
        );
        let error = import(rig, (&mut x,), |library, (x,)| add(library, x, x)).unwrap_err();
        assert!(error.to_string().contains("L2 window"), "{error}");
        Ok(())
    });
}

#[test]
fn sm90_programmatic_edges_stay_and_none_is_added() {
    test(|rig| {
        let (stream, kernel) = (rig.stream(), load(rig, SM90, "programmatic_add")?);
        let early = [attribute(
            Id::cudaLaunchAttributeProgrammaticStreamSerialization,
            |value| value.programmaticStreamSerializationAllowed = 1,
        )];
        let add = |library: Library<'_>, x: *mut u32, attributes: &[_]| {
            library.launch(
                &kernel,
                1,
                &[arg(&x), arg(&1u32), arg(&(N as u32))],
                attributes,
            )
        };
        let (mut a, mut b) = (stream.zeroed::<u32>(N)?, stream.zeroed::<u32>(N)?);
        let (graph, _) = overlapped(rig, (&mut a, &mut b), |library, (a, b)| {
            add(library, a, &[])?;
            add(library, b, &[])?;
            add(library, a, &early)?;
            add(library, a, &early)?;
            add(library, a, &[])
        })?;
        // The kernel before the third was another's, so its wait in its own code does not cover the first.
        assert_eq!(
            raw_edges(&graph)?,
            [(0, 2, false), (1, 2, true), (2, 3, true), (3, 4, false)]
        );
        graph.instantiate()?.launch(&stream)?;
        assert_eq!(
            (stream.download(&a)?, stream.download(&b)?),
            (vec![4; N], vec![1; N])
        );
        Ok(())
    });
}

#[test]
fn sm90_a_kernel_that_starts_early_does_not_get_the_memory_of_the_one_before() {
    test(|rig| {
        let kernel = load(rig, SM90, "programmatic_add")?;
        let options = ImportOptions::new()
            .overlap(true)
            .graph(GraphOptions::new().scratch_budget(0));
        for (allowed, granules) in [(0, 1), (1, 2)] {
            let early = [attribute(
                Id::cudaLaunchAttributeProgrammaticStreamSerialization,
                |value| value.programmaticStreamSerializationAllowed = allowed,
            )];
            let (_, report) = import_with(rig, options.clone(), (), |library, ()| {
                let both = [library.alloc(LEN)?, library.alloc(LEN)?];
                for (x, attributes) in both.iter().zip([&[][..], &early]) {
                    library.launch(
                        &kernel,
                        1,
                        &[arg(x), arg(&1u32), arg(&(LEN as u32))],
                        attributes,
                    )?;
                }
                both.into_iter().try_for_each(|x| library.free(x))
            })?;
            assert_eq!(report.scratch_bytes, granules * 512);
        }
        Ok(())
    });
}

#[test]
fn branches_that_read_one_temporary_stay_apart() {
    test(|rig| {
        let (stream, side) = (rig.stream(), RawStream::new()?);
        let mut out = stream.zeroed::<u32>(2 * LEN)?;
        let (graph, _) = overlapped(rig, (&mut out,), |library, (out,)| {
            let shared = library.alloc(LEN)?;
            library.set(shared, 1, LEN)?;
            // SAFETY: both streams are live.
            unsafe { hand_over(library.stream, side.0) }?;
            library.blend(out, shared, 0, LEN, 1)?;
            library
                .on(side.0)
                .blend(out.wrapping_add(LEN), shared, 0, LEN, 2)?;
            // SAFETY: as above.
            unsafe { hand_over(side.0, library.stream) }?;
            library.blend(shared, shared, 0, LEN, 0)?;
            library.free(shared)
        })?;
        let edges = edges_of(&graph);
        assert!(!edges.contains(&(1, 2)), "{edges:?}");
        assert!(
            [(0, 1), (0, 2), (1, 3), (2, 3)]
                .iter()
                .all(|edge| edges.contains(edge)),
            "{edges:?}"
        );
        // The graph still counts as writing its buffer, so a reader on another stream waits.
        graph.instantiate()?.launch(&rig.stream())?;
        assert_eq!(
            stream.download(&out)?,
            [[0x0101_0102; LEN], [0x0101_0103; LEN]].concat()
        );
        Ok(())
    });
}

#[test]
fn fills_and_copies_of_rows_keep_their_shape() {
    let body = |rig: &Rig| -> Result<()> {
        let stream = rig.stream();
        let mut out = stream.zeroed::<u8>(24)?;
        let (graph, _) = import(rig, (&mut out,), |library, (out,)| {
            let matrix = library.alloc(6)?;
            let (bytes, kind) = (
                matrix.cast::<u8>(),
                sys::cudaMemcpyKind::cudaMemcpyDeviceToDevice,
            );
            library.set(matrix, 1, 6)?;
            // SAFETY: each call stays inside the 4 rows of 6 bytes.
            unsafe {
                call!(cudaMemset2DAsync(
                    bytes.wrapping_add(1).cast(),
                    6,
                    7,
                    2,
                    3,
                    library.stream
                ))?;
                // From some columns of the matrix to others.
                call!(cudaMemcpy2DAsync(
                    bytes.wrapping_add(4).cast(),
                    6,
                    bytes.cast(),
                    6,
                    2,
                    4,
                    kind,
                    library.stream
                ))?;
                call!(cudaMemcpy2DAsync(
                    out.cast(),
                    5,
                    bytes.wrapping_add(1).cast(),
                    6,
                    5,
                    4,
                    kind,
                    library.stream
                ))?;
            }
            library.free(matrix)
        })?;
        graph.instantiate()?.launch(&stream)?;
        let expected = [&[7, 7, 1, 1, 7].repeat(3)[..], &[1; 5], &[0; 4]].concat();
        assert_eq!(stream.download(&out)?, expected);
        Ok(())
    };
    // The library keeps its kernel for such fills for good, which the first time would look like a leak.
    cuda_graph_sim::exclusive(|| body(&Rig::new(&Device::new(0).unwrap()).unwrap()).unwrap());
    test(body);
}

#[test]
fn temporaries_are_as_aligned_as_they_were() {
    test(|rig| {
        let (stream, kernel) = (rig.stream(), rig.module.kernel("affine")?);
        let mut out = stream.zeroed::<u64>(5)?;
        let (graph, _) = import(rig, (&mut out,), |library, (out,)| {
            let all = [1, 3, 65, 129, 1].map(|len| library.alloc(len).unwrap());
            for (at, temporary) in all.iter().enumerate() {
                // The kernel stores its offset, which is the temporary's address.
                let by = cuda_graph_sim::kernels::Affine {
                    offset: *temporary as u64,
                    scale: 0,
                    n: 1,
                };
                library.launch(&kernel, 1, &[arg(&out.wrapping_add(at)), arg(&by)], &[])?;
            }
            all.into_iter()
                .try_for_each(|temporary| library.set(temporary, 0, 1).and(library.free(temporary)))
        })?;
        graph.instantiate()?.launch(&stream)?;
        let addresses = stream.download(&out)?;
        // Pools align to less on the simulator than on a GPU, but temporaries lie the same distances apart.
        let base = if cuda_graph_sim::is_simulated() {
            addresses[0]
        } else {
            0
        };
        assert!(
            addresses
                .iter()
                .all(|&address| address != 0 && address.wrapping_sub(base) % 512 == 0),
            "{addresses:x?}"
        );
        Ok(())
    });
}

#[test]
fn large_round_temporaries_get_other_low_bits_and_so_are_followed() {
    test(|rig| {
        let x = rig.stream().alloc::<u32>(1 << 23)?;
        for len in [1 << 14, 1 << 19, 1 << 22, 1 << 23, 3 << 22, 1 << 25] {
            let (_, report) = import(rig, (&x,), |library, (x,)| {
                let small = library.alloc(LEN)?;
                library.mix(small, x, 1, LEN)?;
                let [a, b, c] = [len, len, 2 * len].map(|len| library.alloc(len).unwrap());
                library.mix(a, b, 1, len)?;
                library.free(b).and(library.free(small))?;
                let d = library.alloc(len / 2)?;
                library.mix(d, a, 1, len / 2).and(library.free(d))?;
                library.mix(c, a, 1, len)?;
                library.free(a).and(library.free(c))
            })?;
            assert_eq!(report.pointers_moved, 8);
        }
        Ok(())
    });
}

#[test]
fn work_on_what_may_be_a_modules_variable_keeps_its_place() {
    test(|rig| {
        let (stream, symbol) = (rig.stream(), RawMemory::new()?);
        let (mut a, mut b) = (stream.zeroed::<u32>(N)?, stream.zeroed::<u32>(N)?);
        let no_arguments = rig.module.kernel("trap_now")?;
        for is_kernel in [false, true] {
            let (graph, _) = overlapped(rig, (&mut a, &mut b), |library, (a, b)| {
                library.mix(a, a, 1, N)?;
                match is_kernel {
                    true => library.launch(&no_arguments, 1, &[], &[])?,
                    false => library.set(symbol.ptr(), 0, N)?,
                }
                library.mix(b, symbol.ptr(), 1, N)
            })?;
            assert_eq!(edges_of(&graph), [(0, 1), (1, 2)]);
        }
        Ok(())
    });
}

#[test]
fn stale_pointers_that_no_kernel_uses_are_left_alone() {
    test(|rig| {
        let (stream, mut calls) = (rig.stream(), 0..);
        let mut out = stream.zeroed::<u32>(N)?;
        let (_, report) = import(rig, (&mut out,), |library, (out,)| {
            let (freed, locals) = (library.alloc(LEN)?, [0u32; 2]);
            library.free(freed)?;
            library.blend(out, out, 1, N, freed as u64)?;
            library.blend(
                out,
                out,
                1,
                N,
                &raw const locals[calls.next().unwrap() % 2] as u64,
            )
        })?;
        assert_eq!(report.pointers_moved, 4);
        Ok(())
    });
}

#[test]
fn a_pointer_to_the_end_of_a_pinned_buffer_is_a_use_of_it() {
    test(|rig| {
        let stream = rig.stream();
        let (x, mut out) = (stream.upload(&[3u32; 100])?, stream.zeroed::<u32>(100)?);
        let [mut pinned, mut other] =
            [(); 2].map(|()| PinnedBuffer::<u32>::new(&rig.device, 100).unwrap());
        let (graph, _) = overlapped(
            rig,
            (&mut pinned, &x, &mut out),
            |library, (pinned, x, out)| {
                library.blend(pinned, x, 0, 100, 0)?;
                library.copy(out, pinned, 100)
            },
        )?;
        assert_eq!(edges_of(&graph), [(0, 1)]);
        let exec = graph.instantiate()?;
        assert!(exec.rebind(&pinned, &mut other).is_err());
        exec.launch(&stream)?;
        assert_eq!(stream.download(&out)?, [3; 100]);
        Ok(())
    });
}

#[test]
fn sm90_a_kernel_that_starts_early_still_waits_for_what_another_path_has_finished() {
    test(|rig| {
        let (stream, side, kernel) = (
            rig.stream(),
            RawStream::new()?,
            load(rig, SM90, "programmatic_add")?,
        );
        let early = [attribute(
            Id::cudaLaunchAttributeProgrammaticStreamSerialization,
            |value| value.programmaticStreamSerializationAllowed = 1,
        )];
        let (mut a, mut b) = (stream.zeroed::<u32>(N)?, stream.zeroed::<u32>(N)?);
        let (graph, _) = overlapped(rig, (&mut a, &mut b), |library, (a, b)| {
            let add = |attributes: &[_]| {
                library.launch(
                    &kernel,
                    1,
                    &[arg(&a), arg(&1u32), arg(&(N as u32))],
                    attributes,
                )
            };
            add(&[])?;
            // SAFETY: both streams are live.
            unsafe { hand_over(library.stream, side.0) }?;
            add(&early)?;
            library.on(side.0).set(b, 0, N)?;
            // SAFETY: as above.
            unsafe { hand_over(side.0, library.stream) }?;
            add(&early)
        })?;
        let into_last: Vec<_> = raw_edges(&graph)?
            .into_iter()
            .filter(|edge| edge.1 == 3)
            .collect();
        assert_eq!(into_last, [(0, 3, false), (1, 3, true)]);
        Ok(())
    });
}
