//! Other code's launches as data: reading them, issuing them again, and setting a node to one.

use cuda_graph::prelude::*;
use cuda_graph::{ErrorKind, Launch, Refusal, Result, sys};

use crate::rig::{Mode, Rig, test};
use crate::support::graphs::{assert_refused, cells, read, record};
use crate::support::other::{N, Other, RawMemory, RawStream, call, hand_over, raw_copy};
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
                    let args = launch.kernel.packed_args(&launch.arguments);
                    // SAFETY: the launch is the one that was captured, and its buffers are live.
                    unsafe { q.launch(&launch.kernel, launch.config, args) }?;
                }
                Ok(())
            })?;
            assert_eq!(stream.download(&x)?, [15; N], "{mode:?}");
        }
        Ok(())
    });
}

#[test]
fn branches_are_put_in_order_and_a_copy_is_no_launch() {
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
            assert_eq!(forked.map(|launches| launches.len()), Some(2));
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
            exec.set_launches(&[(node, &multiply, one, (&mut x, 10u32, 1u32))])?;
            exec.launch(&stream)?;
            assert_eq!(read(&stream, [&x]), [30]);

            let captured = launches_of(rig, |raw| other.raw_mix(raw, null, null, 1))?;
            let mix = Kernel::from_function(&rig.device, captured.unwrap()[0].kernel.as_raw())?;
            assert_eq!(mix.parameter_sizes(), [8, 8, 4, 4, 4]);
            fails(mix.occupancy(one), ErrorKind::Unsupported, "CUfunction");
            exec.set_launches(&[(node, &mix, one, (&mut x, &y, 2u32, 0u32, 1u32))])?;

            invalid(
                exec.set_launches(&[(node, &mix, one, (&mut x,))]),
                "5 arguments",
            );
            let cooperative = one.cooperative(true);
            let refused =
                exec.set_launches(&[(node, &multiply, cooperative, (&mut x, 1u32, 1u32))]);
            assert_refused(refused, Refusal::Attributes, Some(node));
            invalid(Kernel::from_function(&rig.device, null.cast()), "null");
        }
        exec.launch(&stream)?;
        assert_eq!(read(&stream, [&x]), [160]);
        Ok(())
    });
}

#[test]
fn many_launches_of_plain_values_are_set_at_once_and_the_last_for_a_node_wins() {
    test(|rig| {
        let (stream, add) = (rig.stream(), rig.module.kernel("add_scalar")?);
        let (outside, one) = (RawMemory::filled(0)?, LaunchConfig::new(1, 1));
        let mut own = stream.zeroed::<u32>(1)?;
        let packed = |target: *mut u32, term: u32| {
            [
                &(target as u64).to_ne_bytes()[..],
                &term.to_ne_bytes(),
                &1u32.to_ne_bytes(),
            ]
            .concat()
        };
        let terms = [1, 20, 300, 4000].map(|term| packed(outside.ptr(), term));
        // SAFETY: each launch that is accepted adds to one element that is live.
        unsafe {
            let (graph, [first, second]) = record(rig, |q| {
                let first = q.launch(&add, one, add.packed_args(&terms[0]))?;
                Ok([
                    first,
                    q.after(&[first])
                        .launch(&add, one, add.packed_args(&terms[0]))?,
                ])
            })?;
            let exec = graph.instantiate()?;
            let set = |launches: &[(NodeId, &[u8], LaunchConfig)]| {
                let launches = launches
                    .iter()
                    .map(|&(node, bytes, config)| (node, &add, config, add.packed_args(bytes)));
                exec.set_launches(&Vec::from_iter(launches))
            };
            set(&[
                (first, &terms[1], one),
                (second, &terms[2], one),
                (second, &terms[3], one),
            ])?;
            exec.launch(&stream)?;
            invalid(
                set(&[(first, &terms[0][1..], one)]),
                "argument 2 is 3 bytes",
            );
            invalid(set(&[(first, &[0; 17], one)]), "given 4");
            invalid(
                set(&[(first, &terms[0], LaunchConfig::new(0, 1))]),
                "the grid",
            );
            // The address of one of the library's buffers still orders the exec with that buffer's other work.
            set(&[
                (first, &terms[2], one),
                (second, &packed(own.as_raw(), 5), one),
            ])?;
            exec.launch(&stream)?;
            let other = rig.stream();
            rig.add(&mut other.queue(), &mut own, 1)?;
            assert_eq!(other.download(&own)?, [6]);
            let total = DeviceBuffer::from_raw(&rig.device, outside.ptr(), N, outside.clone())?;
            assert_eq!(stream.download(&total)?[0], 4320);
        }
        Ok(())
    });
}
