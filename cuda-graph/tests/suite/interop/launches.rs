//! Other code's launches as data: reading them, issuing them again, and setting a node to one.

use cuda_graph::prelude::*;
use cuda_graph::{ArgList, ErrorKind, Launch, Refusal, Result, sys};

use crate::rig::{Mode, Rig, test};
use crate::support::graphs::{assert_refused, cells, read, record};
use crate::support::other::{N, Other, RawStream, call, hand_over, raw_copy};
use crate::support::{fails, invalid, ok};

fn launches_of(
    rig: &Rig,
    work: impl FnOnce(sys::cudaStream_t) -> Result<()>,
) -> Result<Option<Vec<Launch>>> {
    let stream = RawStream::new()?;
    let graph = stream.capture(|| work(stream.0))?;
    // SAFETY: the graph is live until it has been read, and the rig keeps its kernels loaded.
    unsafe {
        let launches = Graph::launches_of_raw(&rig.device, graph);
        ok(sys::cudaGraphDestroy(graph));
        launches
    }
}

fn args_of(launch: &Launch) -> ArgList<'_> {
    let (mut args, mut rest) = (ArgList::new(), &launch.arguments[..]);
    for &size in launch.kernel.parameter_sizes() {
        args.push_bytes(rest.split_off(..size).unwrap());
    }
    args
}

#[test]
fn a_chain_of_kernels_and_fills_is_issued_again_in_every_mode() {
    test(|rig| {
        let (other, mut stream) = (Other::new(rig)?, rig.stream());
        let (mut x, y) = (stream.upload(&[9u32; N])?, stream.upload(&[5u32; N])?);
        let (to, from) = (x.as_raw(), y.as_raw());
        // SAFETY: both buffers hold `N` elements.
        let launches = launches_of(rig, |raw| unsafe {
            call!(cudaMemsetAsync(to.cast(), 0, 4 * N, raw))?;
            other.raw_mix(raw, to, from, 7)?;
            other.raw_mix(raw, to, from, 2)
        })?;
        let launches = launches.expect("it is a chain");
        assert_eq!(launches[1].kernel.name(), "mix");
        assert_eq!(launches[1].kernel, launches[2].kernel);
        assert_ne!(launches[0].kernel, launches[1].kernel);
        for mode in Mode::ALL {
            stream.queue().fill(&mut x, 9)?;
            mode.run(&mut stream, |q| {
                for launch in &launches {
                    // SAFETY: the launch is the one that was captured, and its buffers are live.
                    unsafe { q.launch(&launch.kernel, launch.config, &args_of(launch)) }?;
                }
                Ok(())
            })?;
            assert_eq!(stream.download(&x)?, [15; N], "{mode:?}");
        }
        Ok(())
    });
}

#[test]
fn a_copy_or_a_branch_is_no_chain_of_launches() {
    test(|rig| {
        let (other, stream, side) = (Other::new(rig)?, rig.stream(), RawStream::new()?);
        let (x, y) = (stream.zeroed::<u32>(N)?, stream.zeroed::<u32>(N)?);
        let (x, y) = (x.as_raw(), y.as_raw());
        // SAFETY: both buffers hold `N` elements, and nothing runs.
        unsafe {
            assert!(launches_of(rig, |raw| raw_copy(raw, x, y))?.is_none());
            let forked = launches_of(rig, |raw| {
                hand_over(raw, side.0)?;
                other.raw_mix(side.0, x, x, 1)?;
                other.raw_mix(raw, y, y, 1)?;
                hand_over(side.0, raw)
            })?;
            assert!(forked.is_none());
            invalid(
                Graph::launches_of_raw(&rig.device, std::ptr::null_mut()),
                "null",
            );
        }
        Ok(())
    });
}

#[test]
fn a_node_is_set_to_another_kernel_and_to_a_function_of_the_drivers() {
    test(|rig| {
        let (other, stream) = (Other::new(rig)?, rig.stream());
        let [mut x, y] = cells(&stream, [1, 100]);
        let (graph, node) = record(rig, |q| rig.add(q, &mut x, 2))?;
        let (exec, one) = (graph.instantiate()?, LaunchConfig::new(1, 1));
        exec.launch(&stream)?;
        let (multiply, null) = (rig.module.kernel("mul_scalar")?, std::ptr::null_mut());
        // SAFETY: each launch that is accepted has the arguments of its kernel, for one element. The capture of
        // null pointers never runs.
        unsafe {
            exec.set_launch(node, &multiply, one, (&mut x, 10u32, 1u32))?;
            exec.launch(&stream)?;
            assert_eq!(read(&stream, [&x]), [30]);

            let captured = launches_of(rig, |raw| other.raw_mix(raw, null, null, 1))?;
            let mix = Kernel::from_function(&rig.device, captured.unwrap()[0].kernel.as_raw())?;
            assert_eq!(mix.parameter_sizes(), [8, 8, 4, 4, 4]);
            fails(mix.occupancy(one), ErrorKind::Unsupported, "CUfunction");
            exec.set_launch(node, &mix, one, (&mut x, &y, 2u32, 0u32, 1u32))?;

            invalid(exec.set_launch(node, &mix, one, (&mut x,)), "5 arguments");
            let cooperative = one.cooperative(true);
            let refused = exec.set_launch(node, &multiply, cooperative, (&mut x, 1u32, 1u32));
            assert_refused(refused, Refusal::Attributes, Some(node));
            invalid(Kernel::from_function(&rig.device, null.cast()), "null");
        }
        exec.launch(&stream)?;
        assert_eq!(read(&stream, [&x]), [160]);
        Ok(())
    });
}
