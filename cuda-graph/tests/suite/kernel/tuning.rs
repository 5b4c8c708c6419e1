//! What a tuner asks, and the launch options that it tries.

use cuda_graph::prelude::*;
use cuda_graph::{ErrorKind, GraphOptions, OccupancyLimit, Outcome, Refusal, sys};
use cuda_graph_sim::kernels::SM90;

use crate::rig::{Mode, test};
use crate::support::graphs::{assert_fails, cells, load, raw_nodes, read};
use crate::support::other::call;

#[test]
fn occupancy_names_what_runs_out() {
    test(|rig| {
        let (kernel, limits) = (rig.module.kernel("add_scalar")?, rig.device.limits());
        let of = |threads: u32, shared| {
            kernel.occupancy(LaunchConfig::new(1, threads).shared_memory(shared))
        };
        let (tiny, full, roomy) = (
            of(1, 0)?,
            of(512, 0)?,
            of(64, limits.shared_bytes_per_block as u32)?,
        );
        assert_eq!(
            (tiny.limited_by, tiny.blocks_per_multiprocessor),
            (OccupancyLimit::Blocks, limits.blocks_per_multiprocessor)
        );
        assert_eq!(
            (full.limited_by, full.fraction),
            (OccupancyLimit::Threads, 1.0)
        );
        assert_eq!(
            (roomy.limited_by, roomy.blocks_per_multiprocessor),
            (OccupancyLimit::SharedMemory, 1)
        );
        assert_fails(of(2048, 0), ErrorKind::InvalidArgument, "the block is 2048");
        assert_eq!(
            (
                kernel.resources().shared_bytes,
                kernel.resources().threads_per_block
            ),
            (0, 1024)
        );
        Ok(())
    });
}

#[test]
fn the_largest_cooperative_grid_launches_and_no_larger_one() {
    test(|rig| {
        let (stream, kernel) = (rig.stream(), rig.module.kernel("add_scalar")?);
        let (most, [mut x]) = (
            kernel
                .occupancy(LaunchConfig::new(1, 128))?
                .largest_cooperative_grid,
            cells(&stream, [0]),
        );
        // SAFETY: the kernel writes one element, with any launch shape.
        let mut launch = |grid| unsafe {
            stream.queue().launch(
                &kernel,
                LaunchConfig::new(grid, 128).cooperative(true),
                (&mut x, 1u32, 1u32),
            )
        };
        launch(most)?;
        assert_fails(
            launch(most + 1),
            ErrorKind::InvalidArgument,
            "can run at once",
        );
        assert_eq!(read(&stream, [&x]), [1]);
        Ok(())
    });
}

#[test]
fn each_device_has_its_own_uuid_and_pci_address() {
    crate::support::on_machine(cuda_graph_sim::Config::default().devices(2), |_| {
        let second = Device::new(1)?;
        assert_eq!(second.uuid(), "GPU-01010101-0101-0101-0101-010101010101");
        assert_eq!(
            [Device::new(0)?.pci_address(), second.pci_address()],
            ["0000:01:00.0", "0000:02:00.0"]
        );
        Ok(())
    });
}

#[test]
#[ignore = "needs a GPU and nvidia-smi"]
fn the_uuid_and_the_pci_address_are_those_that_others_print() {
    test(|rig| {
        let list = std::process::Command::new("nvidia-smi")
            .arg("-L")
            .output()
            .unwrap()
            .stdout;
        assert!(
            String::from_utf8_lossy(&list).contains(&rig.device.uuid()),
            "{}",
            rig.device.uuid()
        );
        let mut address = [0u8; 16];
        // SAFETY: the array has the room that is stated.
        unsafe { call!(cudaDeviceGetPCIBusId(address.as_mut_ptr().cast(), 16, 0)) }?;
        assert_eq!(
            String::from_utf8_lossy(&address[..12]).to_lowercase(),
            rig.device.pci_address()
        );
        Ok(())
    });
}

#[test]
fn sm90_a_cluster_of_16_works_and_a_wrong_one_is_refused_by_name() {
    test(|rig| {
        let mut stream = rig.stream();
        let [mut out] = cells(&stream, [0]);
        for mode in Mode::ALL {
            let [any, two] =
                ["cluster_size", "cluster_of_two"].map(|name| load(rig, SM90, name).unwrap());
            let mut launch = |kernel: &Kernel, config| {
                // SAFETY: the kernel writes one element.
                mode.run(&mut stream, |q| unsafe {
                    q.launch(kernel, config, (&mut out,))
                })?;
                Ok(read(&stream, [&out])[0])
            };
            assert_eq!(launch(&any, LaunchConfig::new(32, 1).cluster(16))?, 16);
            assert_eq!(launch(&two, LaunchConfig::new(4, 1))?, 2);
            for (kernel, config, words) in [
                (
                    &any,
                    LaunchConfig::new(32, 1).cluster(32),
                    "no device takes more than 16",
                ),
                (
                    &two,
                    LaunchConfig::new(3, 1),
                    "\"cluster_of_two\": the cluster, 2, does not divide the grid, 3",
                ),
                (
                    &two,
                    LaunchConfig::new(4, 1).cluster(4),
                    "was compiled for 2",
                ),
            ] {
                assert_fails(launch(kernel, config), ErrorKind::InvalidArgument, words);
            }
        }
        Ok(())
    });
}

#[test]
fn an_l2_window_changes_no_result_and_cannot_be_moved() {
    test(|rig| {
        let (mut stream, kernel) = (rig.stream(), rig.module.kernel("mix")?);
        let ([mut x, hot, other], plain) = (cells(&stream, [0, 1, 10]), LaunchConfig::new(1, 32));
        // SAFETY: the kernel uses one element of each buffer.
        let mut add = |q: &mut Queue<'_>, config, hot: &DeviceBuffer<u32>| unsafe {
            q.launch(&kernel, config, (&mut x, hot, 1u32, 0u32, 1u32))
        };
        let config = plain.l2_window(1, 0.5);
        Mode::ALL
            .into_iter()
            .try_for_each(|mode| mode.run(&mut stream, |q| add(q, config, &hot)))?;
        for (config, words) in [
            (plain.l2_window(2, 1.0), "argument 2, which is not a buffer"),
            (plain.l2_window(1, f32::NAN), "from 0 to 1"),
        ] {
            assert_fails(
                add(&mut stream.queue(), config, &hot),
                ErrorKind::InvalidArgument,
                words,
            );
        }
        let (graph, node) =
            Graph::record_with(&rig.device, GraphOptions::new(), |q| add(q, config, &hot))?;
        let exec = graph.instantiate()?;
        assert_fails(
            exec.rebind_input(&hot, &other),
            ErrorKind::Refused,
            "L2 window",
        );
        // SAFETY: as above.
        assert_fails(
            unsafe { exec.set_arg(node, 1, &other) },
            ErrorKind::Refused,
            "launch attributes",
        );
        let moved = Graph::record(&rig.device, |q| add(q, config, &other))?;
        assert!(matches!(
            exec.update_or_rebuild(&moved)?,
            Outcome::Rebuilt { .. }
        ));
        exec.launch(&stream)?;
        assert_eq!(read(&stream, [&x]), [14]);
        Ok(())
    });
}

#[test]
#[ignore = "needs a GPU: the simulator has no L2 windows"]
fn an_l2_window_reaches_the_node() {
    test(|rig| {
        let (kernel, mut x) = (
            rig.module.kernel("add_scalar")?,
            rig.stream().zeroed::<u32>(1000)?,
        );
        let (start, config) = (x.as_raw(), LaunchConfig::new(1, 32).l2_window(0, 0.25));
        // SAFETY: the kernel writes one element of the view.
        let graph = Graph::record(&rig.device, |q| unsafe {
            q.launch(&kernel, config, (x.view_mut(128..)?, 1u32, 1u32))
        })?;
        let (id, mut value) = (
            sys::cudaLaunchAttributeID::cudaLaunchAttributeAccessPolicyWindow,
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
            (window.base_ptr, window.num_bytes, window.hitRatio),
            (start.wrapping_add(128).cast(), 3488, 0.25)
        );
        Ok(())
    });
}

#[test]
fn scratch_that_moves_takes_its_l2_window_along() {
    test(|rig| {
        let (stream, kernel) = (rig.stream(), rig.module.kernel("add_scalar")?);
        let step = |q: &mut Queue<'_>, first_len| {
            let (mut first, mut hot) = (q.scratch::<u32>(first_len)?, q.scratch::<u32>(1)?);
            q.fill(&mut first, 0)?;
            q.fill(&mut hot, 0)?;
            let config = LaunchConfig::new(1, 1).l2_window(0, 1.0);
            // SAFETY: the kernel writes one element.
            unsafe { q.launch(&kernel, config, (&mut hot, 1u32, 1u32)) }
        };
        let is_rebuilt = |outcome| {
            matches!(
                outcome,
                Outcome::Rebuilt {
                    reason: Refusal::Attributes,
                    ..
                }
            )
        };
        let record = || Graph::record(&rig.device, |q| step(q, 1));
        let exec = record()?.instantiate()?;
        assert!(is_rebuilt(exec.update_or_rebuild(&record()?)?));

        let parent = || Graph::record(&rig.device, |q| q.child(&record()?));
        let exec = parent()?.instantiate()?;
        assert!(is_rebuilt(exec.update_or_rebuild(&parent()?)?));

        let graphs = GraphManager::<u8>::new(&rig.device)?;
        graphs.run(&0, &stream, |q| step(q, 1))?;
        assert!(is_rebuilt(graphs.run(&0, &stream, |q| step(q, 1 << 16))?));
        assert_eq!(
            graphs.run(&0, &stream, |q| step(q, 1 << 16))?,
            Outcome::Unchanged
        );
        Ok(())
    });
}

#[test]
#[ignore = "needs a GPU: the simulator has no L2 windows"]
fn a_captured_child_whose_stream_window_moved_is_rebuilt() {
    test(|rig| {
        let mut stream = rig.stream();
        let [mut x, a, b] = cells(&stream, [0; 3]);
        let mut parent = |hot: &DeviceBuffer<u32>| {
            let id = sys::cudaLaunchAttributeID::cudaLaunchAttributeAccessPolicyWindow;
            let mut value = sys::cudaLaunchAttributeValue::default();
            value.accessPolicyWindow = sys::cudaAccessPolicyWindow {
                base_ptr: hot.as_raw().cast(),
                num_bytes: 4,
                hitRatio: 1.0,
                ..Default::default()
            };
            // SAFETY: the stream is live, and the value is of the attribute's type.
            unsafe { call!(cudaStreamSetAttribute(stream.as_raw(), id, &value)) }?;
            let child = stream.capture(|q| rig.add(q, &mut x, 1))?;
            Graph::record(&rig.device, |q| q.child(&child))
        };
        let exec = parent(&a)?.instantiate()?;
        assert!(matches!(
            exec.update_or_rebuild(&parent(&a)?)?,
            Outcome::Patched { .. }
        ));
        assert!(matches!(
            exec.update_or_rebuild(&parent(&b)?)?,
            Outcome::Rebuilt { .. }
        ));
        Ok(())
    });
}
