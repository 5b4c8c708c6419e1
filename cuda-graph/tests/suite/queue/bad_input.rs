//! Bad input gets an error that names the cause, and harms nothing.

use cuda_graph::prelude::*;
use cuda_graph::{ArgList, Error, ErrorKind, KernelArgs, NodeKind, Strides, limits, sys};
use cuda_graph_sim::{Config, Fault};

use crate::rig::{Mode, test};
use crate::support::*;

/// Asserts that a launch is refused for `cause`.
#[track_caller]
fn refused(
    q: &mut Queue<'_>,
    kernel: &Kernel,
    config: LaunchConfig,
    args: impl KernelArgs,
    cause: &str,
) {
    // SAFETY: the launch is refused; and were it not, each caller passes a length of 0 or no buffer.
    invalid(unsafe { q.launch(kernel, config, args) }, cause);
}

#[test]
fn arguments_are_checked_against_the_kernel() {
    test(|rig| {
        let (mut stream, add) = (rig.stream(), &rig.module.kernel("add_scalar")?);
        assert_eq!(
            (add.name(), add.parameter_sizes()),
            ("add_scalar", &[8, 4, 4][..])
        );
        let one = LaunchConfig::new(1, 1);
        for mode in Mode::ALL {
            let mut x = stream.zeroed::<u32>(1)?;
            mode.run(&mut stream, |q| {
                refused(
                    q,
                    add,
                    one,
                    (),
                    "\"add_scalar\": it takes 3 arguments, but was given 0",
                );
                refused(q, add, one, (&mut x, 0u32, 0u32, 0u32), "given 4");
                refused(q, add, one, (&mut x, 0u64), "given 2");
                refused(
                    q,
                    add,
                    one,
                    (&mut x, 0u32, 0usize),
                    "argument 2 is 8 bytes, but the parameter is 4",
                );
                refused(q, add, one, (0u32, 0u32, 0u32), "argument 0 is 4 bytes");
                let mut args = ArgList::new();
                args.push(&mut x)
                    .push(0u32)
                    .push_bytes(&[0; limits::MAX_ARGUMENT_BYTES]);
                // SAFETY: as in `refused`.
                fails(
                    unsafe { q.launch(add, one, &args) },
                    ErrorKind::LimitExceeded,
                    "the limit is",
                );
                drop(args);
                rig.add(q, &mut x, 1)
            })?;
            assert_eq!(stream.download(&x)?, [1], "{mode:?}");
        }
        Ok(())
    });
}

#[test]
fn launch_shapes_are_checked_against_the_device() {
    let one = LaunchConfig::new(1, 1);
    let shapes = [
        (LaunchConfig::new(0, 1), "the grid is 0"),
        (LaunchConfig::new((1, 65_536), 1), "the grid is 1x65536"),
        (LaunchConfig::for_elements(usize::MAX), "the grid is"),
        (LaunchConfig::new(1, (1, 1, 0)), "the block is 1x1x0"),
        (LaunchConfig::new(1, (64, 64)), "4096 threads"),
        (one.shared_memory(u32::MAX), "dynamic shared memory"),
        (
            LaunchConfig::new(1 << 20, 256).cooperative(true),
            "can run at once",
        ),
    ];
    test(|rig| {
        let (mut stream, add) = (rig.stream(), rig.module.kernel("add_scalar")?);
        for mode in Mode::ALL {
            let mut x = stream.zeroed::<u32>(1)?;
            mode.run(&mut stream, |q| {
                for (config, cause) in shapes {
                    refused(q, &add, config, (&mut x, 0u32, 0u32), cause);
                }
                rig.add(q, &mut x, 2)
            })?;
            assert_eq!(stream.download(&x)?, [2], "{mode:?}");
        }
        assert_usable(rig, &mut stream)
    });
}

#[test]
fn a_launch_shape_reaches_the_kernel() {
    test(|rig| {
        let (mut stream, kernel) = (rig.stream(), rig.module.kernel("launch_shape")?);
        let config = LaunchConfig::new((2, 3, 4), (5, 6, 7)).shared_memory(128);
        for mode in Mode::ALL {
            let mut seen = stream.zeroed::<u32>(7)?;
            // SAFETY: the kernel writes seven elements.
            mode.run(&mut stream, |q| unsafe {
                q.launch(
                    &kernel,
                    config,
                    ArgList::new().push(&mut seen) as &ArgList<'_>,
                )
            })?;
            assert_eq!(stream.download(&seen)?, [2, 3, 4, 5, 6, 7, 128], "{mode:?}");
        }
        Ok(())
    });
}

#[test]
fn lengths_that_overflow_and_elements_without_a_size_are_refused() {
    test(|rig| {
        let mut stream = rig.stream();
        for len in [usize::MAX, usize::MAX / 8 + 1, usize::MAX / 8] {
            invalid(stream.alloc::<u64>(len), "overflows");
            invalid(PinnedBuffer::<u64>::new(&rig.device, len), "overflows");
            for mode in Mode::ALL {
                invalid(
                    mode.run(&mut stream, |q| q.scratch::<u64>(len)),
                    "overflows",
                );
            }
        }
        invalid(stream.upload(&[(); 3]), "elements need a size");
        invalid(
            PinnedBuffer::<[u8; 0]>::new(&rig.device, 1),
            "elements need a size",
        );
        assert_usable(rig, &mut stream)
    });
}

#[test]
fn scratch_that_cannot_fit_is_an_error_and_not_a_wrapped_size() {
    test(|rig| {
        let mut stream = rig.stream();
        for mode in Mode::ALL {
            let result = mode.run(&mut stream, |q| {
                let mut all = (0..9)
                    .map(|_| q.scratch::<u8>(usize::MAX / 8))
                    .collect::<Result<Vec<_>, _>>()?;
                all.iter_mut()
                    .try_for_each(|one| q.fill(&mut one.view_mut(..1)?, 1).map(drop))
            });
            let kind = result.unwrap_err().kind();
            assert!(
                matches!(kind, ErrorKind::OutOfMemory | ErrorKind::InvalidArgument),
                "{mode:?}: {kind:?}"
            );
        }
        assert_usable(rig, &mut stream)
    });
}

#[test]
fn ranges_are_checked_against_the_buffer_or_view_that_they_narrow() {
    test(|rig| {
        let stream = rig.stream();
        let mut x = stream.upload(&[0u16, 1, 2, 3, 4])?;
        let (start, end) = (3, 2);
        invalid(x.view(start..end), "3..2 is out of bounds for 5 elements");
        invalid(x.view(6..), "out of bounds");
        invalid(x.view(..=usize::MAX), "out of bounds");
        invalid(x.view_mut(..=5), "0..6");
        invalid(x.split_at_mut(6), "out of bounds");
        invalid(x.view(1..4)?.view(..4), "for 3 elements");
        assert_eq!(stream.download(&x.view(1..4)?.view(1..)?)?, [2, 3]);
        assert!(x.view(5..)?.is_empty());
        Ok(())
    });
}

#[test]
fn unequal_copies_and_strides_out_of_bounds_are_refused() {
    test(|rig| {
        let mut stream = rig.stream();
        let (four, mut six) = (stream.zeroed::<u32>(4)?, stream.upload(&[1; 6])?);
        let rows = Strides::new(2, 2);
        for mode in Mode::ALL {
            mode.run(&mut stream, |q| {
                invalid(
                    q.copy(&four, &mut six),
                    "source has 4 elements, but its target has 6",
                );
                invalid(q.upload(&[0; 7], &mut six), "source has 7");
                invalid(
                    q.copy_2d(&four, &mut six, rows.source_pitch(3)),
                    "source's 4 elements",
                );
                invalid(
                    q.copy_2d(&four, &mut six, rows.target_pitch(1)),
                    "less than the width",
                );
                invalid(
                    q.copy_2d(&four, &mut six, rows.target_pitch(usize::MAX)),
                    "target's 6 elements",
                );
                Ok(())
            })?;
        }
        invalid(stream.download_into(&six, &mut [0; 5]), "target has 5");
        assert_eq!(stream.download(&six)?, [1; 6]);
        Ok(())
    });
}

#[test]
fn overlapping_copies_are_refused() {
    test(|rig| {
        let mut stream = rig.stream();
        let x = stream.upload(&[1u32, 2, 3])?;
        // Safe code cannot borrow the same elements twice.
        // SAFETY: no host function is handed the view.
        let mut alias = unsafe { x.as_view().assume_mut() };
        for mode in Mode::ALL {
            let copy = |q: &mut Queue<'_>| q.copy(&x.view(..2)?, &mut alias.view_mut(1..)?);
            invalid(mode.run(&mut stream, copy), "overlap");
        }
        assert_eq!(stream.download(&x)?, [1, 2, 3]);
        Ok(())
    });
}

#[test]
fn another_graphs_node_id_is_refused() {
    test(|rig| {
        let mut stream = rig.stream();
        let mut x = stream.zeroed::<u32>(1)?;
        let stranger = stream.capture(|q| q.fill(&mut x, 1))?.inspect()?.roots()[0];
        let graph = stream.capture(|q| {
            q.fill(&mut x, 2)?;
            invalid(q.after(&[stranger]).fill(&mut x, 3), "another graph");
            rig.add(q, &mut x, 10)
        })?;
        let exec = graph.instantiate()?;
        invalid(exec.set_fill(stranger, &mut x, 4), "another graph");
        exec.launch(&stream)?;
        assert_eq!(stream.download(&x)?, [12]);
        Ok(())
    });
}

#[test]
fn an_unknown_error_code_survives_as_a_number() {
    test(|rig| {
        let mut stream = rig.stream();
        let exec = stream.capture(|q| q.empty())?.instantiate()?;
        let fault = Fault::named("cudaGraphLaunch").code(sys::cudaError_t(12345));
        let (result, struck) = fault.during(|| exec.launch(&stream));
        let error = fails(result, ErrorKind::Cuda, "12345");
        assert_eq!(
            (error.code(), error.call()),
            (Some(12345), Some("cudaGraphLaunch"))
        );
        assert_eq!((struck, exec.launch_count()), (error.call(), 0));
        assert_usable(rig, &mut stream)
    });
}

#[test]
fn an_unknown_node_type_survives_as_a_number() {
    unsafe fn from_the_future(
        _: sys::cudaGraphNode_t,
        kind: *mut sys::cudaGraphNodeType,
    ) -> sys::cudaError_t {
        // SAFETY: callers pass a valid place.
        unsafe { kind.write(sys::cudaGraphNodeType(777)) };
        sys::cudaError_t::cudaSuccess
    }
    on_machine(Config::default(), |rig| {
        let known = Graph::record(&rig.device, |q| q.empty())?;
        sys::intercept::slots::cudaGraphNodeGetType.set(from_the_future);
        // SAFETY: the graph is live, and uses no memory.
        let graph = unsafe { Graph::copy_of_raw(&rig.device, known.as_raw(), ()) }?;
        let kind = graph.inspect()?.nodes()[0].kind;
        assert_eq!(kind, NodeKind::Unknown(777));
        assert!(kind.to_string().contains("777"));
        Ok(())
    });
}

#[test]
fn the_callers_own_error_passes_through_a_capture() {
    test(|rig| {
        let result = rig
            .stream()
            .capture::<()>(|_| Err(Error::other(std::fmt::Error)));
        let error = fails(result, ErrorKind::Other, &std::fmt::Error.to_string());
        assert_eq!(error.downcast_ref(), Some(&std::fmt::Error));
        Ok(())
    });
}

#[test]
fn a_wrapped_error_keeps_its_causes_and_one_of_ours_its_kind() {
    #[derive(Debug, thiserror::Error)]
    #[error("no report")]
    struct Mine(#[source] std::fmt::Error);
    let wrapped = Error::other(Mine(std::fmt::Error));
    let cause = std::error::Error::source(&wrapped);
    assert!(cause.is_some_and(|cause| cause.is::<std::fmt::Error>()));
    let ours = cuda_graph::Buckets::new([]).unwrap_err();
    assert_eq!(Error::other(ours).kind(), ErrorKind::InvalidArgument);
}

#[test]
fn elements_may_be_as_aligned_as_an_allocation_and_no_more() {
    test(|rig| {
        #[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
        #[repr(C, align(256))]
        struct Most([u8; 256]);
        #[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
        #[repr(C, align(512))]
        struct Over([u8; 512]);
        let stream = rig.stream();
        assert!(stream.alloc::<Most>(1)?.as_raw().is_aligned());
        invalid(stream.alloc::<Over>(1), "alignment of at most 256");
        Ok(())
    });
}
