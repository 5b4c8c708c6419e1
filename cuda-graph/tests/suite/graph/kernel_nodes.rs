//! Kernel nodes' arguments and options.

use std::sync::Mutex;

use cuda_graph::prelude::*;
use cuda_graph::{ArgList, ErrorKind, ExecOptions, Priority, optional};
use cuda_graph_sim::Child;

use crate::rig::test;
use crate::support::graphs::{assert_fails, build, cells, load, read};

#[test]
fn a_node_keeps_its_launch_shape_and_takes_another() {
    test(|rig| {
        let (stream, kernel) = (rig.stream(), rig.module.kernel("launch_shape")?);
        let mut out = stream.alloc::<u32>(7)?;
        let config = LaunchConfig::new((2, 3, 4), (5, 6, 7)).shared_memory(64);
        // SAFETY: the kernel writes seven elements, with any launch shape.
        let (exec, node) = build(rig, |q| unsafe { q.launch(&kernel, config, (&mut out,)) })?;
        exec.launch(&stream)?;
        assert_eq!(stream.download(&out)?, [2, 3, 4, 5, 6, 7, 64]);
        // SAFETY: as above.
        unsafe { exec.set_config(node, LaunchConfig::new(9, (8, 2)).shared_memory(60_000)) }?;
        exec.launch(&stream)?;
        assert_eq!(stream.download(&out)?, [9, 1, 1, 8, 2, 1, 60_000]);
        Ok(())
    });
}

#[test]
fn arguments_can_be_listed_at_run_time() {
    test(|rig| {
        let (stream, kernel) = (rig.stream(), rig.module.kernel("mix")?);
        let [mut x, y] = cells(&stream, [2, 30]);
        let mut args = ArgList::new();
        args.push(&mut x)
            .push(&y)
            .push(2u32)
            .push_bytes(&500u32.to_ne_bytes())
            .push(1u32);
        // SAFETY: the kernel uses one element of each buffer.
        let (exec, _) = build(rig, |q| unsafe {
            q.launch(&kernel, kernel.config_for(1, 0)?, &args)
        })?;
        drop(args);
        exec.launch(&stream)?;
        assert_eq!(read(&stream, [&x]), [534]);
        Ok(())
    });
}

#[test]
fn an_impossible_launch_is_refused_and_adds_no_node() {
    test(|rig| {
        let (kernel, [mut x]) = (rig.module.kernel("add_scalar")?, cells(&rig.stream(), [0]));
        let graph = Graph::record(&rig.device, |q| {
            for (config, words) in [
                (LaunchConfig::new(0, 1), "grid"),
                (LaunchConfig::new(1, (64, 64)), "threads"),
                (
                    LaunchConfig::new(1, 1).shared_memory(1 << 30),
                    "shared memory",
                ),
                (
                    LaunchConfig::new(1 << 20, 256).cooperative(true),
                    "cooperative",
                ),
            ] {
                // SAFETY: the kernel writes one element, with any launch shape.
                assert_fails(
                    unsafe { q.launch(&kernel, config, (&mut x, 1u32, 1u32)) },
                    ErrorKind::InvalidArgument,
                    words,
                );
            }
            Ok(())
        })?;
        assert!(graph.is_empty());
        Ok(())
    });
}

/// Only the simulator can tell a kernel its priority.
#[test]
fn priorities_and_cooperative_launch_reach_the_kernel() {
    static SEEN: Mutex<Vec<(bool, bool)>> = Mutex::new(Vec::new());
    Child::simulated(Default::default()).run(|| {
        cuda_graph_sim::register("trap_now", |k| {
            SEEN.lock()
                .unwrap()
                .push((k.priority() < 0, k.is_cooperative()))
        });
        test(|rig| {
            let (stream, probe) = (rig.stream(), rig.module.kernel("trap_now")?);
            let config = LaunchConfig::new(1, 1)
                .priority(Priority::High)
                .cooperative(true);
            // SAFETY: the twin touches no memory.
            let graph = Graph::record(&rig.device, |q| unsafe { q.launch(&probe, config, ()) })?;
            for options in [
                ExecOptions::new(),
                ExecOptions::new().node_priorities(false),
            ] {
                graph.instantiate_with(options)?.launch(&stream)?;
            }
            stream.synchronize()
        });
        assert_eq!(*SEEN.lock().unwrap(), [(true, true), (false, true)]);
    });
}

#[test]
fn sm90_an_update_changes_the_cluster_size() {
    test(|rig| {
        let (stream, kernel) = (
            rig.stream(),
            load(rig, cuda_graph_sim::kernels::SM90, "cluster_size")?,
        );
        let ([mut out], plain) = (cells(&stream, [0]), LaunchConfig::new(8, 1));
        let mut graphs = Vec::new();
        for (config, size) in [(plain.cluster(4), 4), (plain, 1), (plain.cluster(2), 2)] {
            // SAFETY: the kernel writes one element.
            graphs.push((
                Graph::record(&rig.device, |q| unsafe {
                    q.launch(&kernel, config, (&mut out,))
                })?,
                size,
            ));
        }
        let exec = graphs[0].0.instantiate()?;
        for (graph, size) in graphs {
            exec.update(&graph)?;
            exec.launch(&stream)?;
            assert_eq!(read(&stream, [&out]), [size]);
        }
        Ok(())
    });
}

#[test]
fn sm90_a_programmatic_kernel_waits_for_nodes_of_other_kinds() {
    test(|rig| {
        let (stream, early) = (
            rig.stream(),
            load(rig, cuda_graph_sim::kernels::SM90, "programmatic_add")?,
        );
        let [mut x] = cells(&stream, [0]);
        let config = LaunchConfig::new(1, 32).programmatic(true);
        // SAFETY: the kernel waits for its predecessor, and then writes one element.
        let (exec, last) = build(rig, |q| unsafe {
            q.fill(&mut x, 100)?;
            q.launch(&early, config, (&mut x, 10u32, 1u32))?;
            q.launch(&early, config, (&mut x, 1u32, 1u32))
        })?;
        // SAFETY: the amount does not matter.
        unsafe { exec.set_arg(last, 1, 2u32) }?;
        exec.launch(&stream)?;
        assert_eq!(read(&stream, [&x]), [112]);
        Ok(())
    });
}

#[test]
fn an_optional_argument_is_its_buffer_or_a_null_pointer() {
    test(|rig| {
        let (stream, other) = (rig.stream(), rig.stream());
        let (kernel, [mut x]) = (rig.module.kernel("add_scalar")?, cells(&stream, [1]));
        rig.slow_fill(&mut other.queue(), &mut x, 2, 5)?;
        for (buffer, n) in [(None, 0u32), (Some(&mut x), 1)] {
            // SAFETY: the kernel writes `n` elements.
            unsafe {
                stream.queue().launch(
                    &kernel,
                    LaunchConfig::new(1, 1),
                    (optional(buffer), 5u32, n),
                )
            }?;
        }
        assert_eq!(read(&other, [&x]), [7]);
        Ok(())
    });
}

#[test]
fn sm90_only_the_edges_from_kernels_are_programmatic() {
    test(|rig| {
        let (stream, early) = (
            rig.stream(),
            load(rig, cuda_graph_sim::kernels::SM90, "programmatic_add")?,
        );
        let [mut a, mut b, mut c, x] = cells(&stream, [0; 4]);
        let config = LaunchConfig::new(1, 32).programmatic(true);
        for kernel in 0..2 {
            let graph = Graph::record(&rig.device, |q| {
                let sources = match kernel {
                    0 => [rig.add(q, &mut a, 1)?, q.copy(&x, &mut b)?],
                    _ => [q.copy(&x, &mut b)?, rig.add(q, &mut a, 1)?],
                };
                // SAFETY: the kernel waits for its predecessors, and then writes one element.
                unsafe {
                    q.after(&sources)
                        .launch(&early, config, (&mut c, 1u32, 1u32))
                }
            })?;
            assert_eq!(
                crate::support::graphs::raw_edges(&graph)?,
                [(0, 2, kernel == 0), (1, 2, kernel == 1)]
            );
        }
        Ok(())
    });
}
