//! Arguments of the right size and the wrong kind, which a kernel's PTX gives away.

use cuda_graph::prelude::*;
use cuda_graph::{ArgList, GraphOptions, Outcome, indirect, optional};

use crate::rig::{Mode, test};
use crate::support::invalid;

const INTEGER: &str = "kernel \"axpy\": argument 2 is an integer, but the parameter is a float";
const FLOAT: &str = "argument 3 is a float, but the parameter is an integer";
const INPUT: &str = "argument 0 is passed as `&`, but the kernel's code writes to it";

#[test]
fn a_launch_refuses_an_argument_of_the_wrong_kind() {
    test(|rig| {
        let (mut stream, axpy) = (rig.stream(), rig.module.kernel("axpy")?);
        let (mut y, x) = (stream.zeroed::<f32>(1)?, stream.upload(&[1.0f32])?);
        let one = LaunchConfig::new(1, 1);
        for mode in Mode::ALL {
            // SAFETY: the kernel uses one element of each buffer.
            mode.run(&mut stream, |q| unsafe {
                invalid(q.launch(&axpy, one, (&mut y, &x, 2, 1u32)), INTEGER);
                invalid(
                    q.launch(&axpy, one, (indirect(&x), &mut y, &x, 2, 1u32)),
                    INTEGER,
                );
                invalid(q.launch(&axpy, one, (&mut y, &x, 2f32, 1f32)), FLOAT);
                invalid(q.launch(&axpy, one, (&y, &x, 2f32, 1)), INPUT);
                invalid(
                    q.launch(&axpy, one, (optional(Some(&y)), &x, 2f32, 1)),
                    INPUT,
                );
                invalid(
                    q.launch(&axpy, one, (&mut y, &x, 1u32)),
                    "takes 4 arguments",
                );
                let mut list = ArgList::new();
                list.push(2f32).push(2f32).push(2f32);
                let mut list = list.recycle();
                list.push(&mut y)
                    .push(&x)
                    .push(2)
                    .push_bytes(&1u32.to_ne_bytes());
                invalid(q.launch(&axpy, one, &list), INTEGER);
                drop(list);
                q.launch(&axpy, one, (&mut y, &x, 2f32, 1))
            })?;
        }
        assert_eq!(stream.download(&y)?, [8.0]);
        Ok(())
    });
}

#[test]
fn a_manager_refuses_an_integer_that_has_the_bits_of_last_times_float() {
    test(|rig| {
        let (stream, axpy) = (rig.stream(), rig.module.kernel("axpy")?);
        let (mut y, x) = (stream.zeroed::<f32>(1)?, stream.upload(&[1.0f32])?);
        let (graphs, one) = (
            GraphManager::<u8>::new(&rig.device)?,
            LaunchConfig::new(1, 1),
        );
        for expected in [Outcome::Built, Outcome::Unchanged] {
            // SAFETY: the kernel uses one element of each buffer.
            let outcome = graphs.run(&0, &stream, |q| unsafe {
                invalid(
                    q.launch(&axpy, one, (&mut y, &x, 2f32.to_bits(), 1)),
                    INTEGER,
                );
                q.launch(&axpy, one, (&mut y, &x, 2f32, 1))
            })?;
            assert_eq!(outcome, expected);
        }
        assert_eq!(stream.download(&y)?, [4.0]);
        Ok(())
    });
}

#[test]
fn setters_refuse_an_argument_of_the_wrong_kind() {
    test(|rig| {
        let (stream, axpy) = (rig.stream(), rig.module.kernel("axpy")?);
        let (mut y, x) = (stream.zeroed::<f32>(1)?, stream.upload(&[1.0f32])?);
        // SAFETY: the kernel uses one element of each buffer.
        unsafe {
            let (graph, node) = Graph::record_with(&rig.device, GraphOptions::new(), |q| {
                q.launch(
                    &axpy,
                    LaunchConfig::new(1, 1),
                    (indirect(&x), &mut y, &x, 2f32, 1),
                )
            })?;
            let exec = graph.instantiate()?;
            invalid(exec.set_arg(node, 1, &y), INPUT);
            invalid(exec.set_arg(node, 3, 2), INTEGER);
            invalid(exec.set_arg(node, 4, 1f32), FLOAT);
            invalid(exec.set_args(node, (&mut y, &x, 2, 1)), INTEGER);
            invalid(exec.set_args(node, (&y, &x, 2f32, 1)), INPUT);
            exec.set_arg(node, 3, 5f32)?;
            exec.launch(&stream)?;
        }
        assert_eq!(stream.download(&y)?, [5.0]);
        Ok(())
    });
}

#[test]
fn sm90_a_kernel_that_never_waits_may_not_start_early() {
    test(|rig| {
        let (mut stream, add) = (rig.stream(), rig.module.kernel("add_scalar")?);
        let (mut x, early) = (
            stream.zeroed::<u32>(1)?,
            LaunchConfig::new(1, 1).programmatic(true),
        );
        for mode in Mode::ALL {
            // SAFETY: the launch is refused.
            let launch = |q: &mut Queue<'_>| unsafe { q.launch(&add, early, (&mut x, 1, 1)) };
            invalid(
                mode.run(&mut stream, launch),
                "never calls cudaGridDependencySynchronize",
            );
        }
        Ok(())
    });
}
