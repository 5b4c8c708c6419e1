//! A module's variables, and the list of its kernels.

use cuda_graph::prelude::*;
use cuda_graph::{ErrorKind, GraphOptions, Outcome, Result, indirect};
use cuda_graph_sim::kernels::GLOBALS;

use crate::rig::{Mode, Rig, test};
use crate::support::graphs::{assert_fails, cells, edges_of, read};
use crate::support::{SLOW, invalid};

fn load(rig: &Rig) -> Result<Module> {
    // SAFETY: the image is PTX that NVRTC wrote.
    unsafe { Module::load(&rig.device, GLOBALS) }
}

#[test]
fn a_constant_is_written_and_then_read_in_every_mode() {
    test(|rig| {
        let (module, mut stream) = (load(rig)?, rig.stream());
        let (line, mut coefficients) = (
            module.kernel("line")?,
            module.global::<u32>("coefficients", 2)?,
        );
        let [mut a, mut b] = cells(&stream, [1, 1]);
        let mut step = |q: &mut Queue<'_>| {
            for (x, values) in [(&mut a, [2, 0]), (&mut b, [1, 10])] {
                q.upload(&values, &mut coefficients)?;
                // SAFETY: the kernel writes one element, and reads the coefficients.
                unsafe { q.launch(&line, LaunchConfig::new(1, 32), (x, 1u32)) }?;
            }
            Ok(())
        };
        assert_eq!(
            edges_of(&Graph::record(&rig.device, &mut step)?),
            [(0, 1), (1, 2), (2, 3)]
        );
        Mode::ALL
            .into_iter()
            .try_for_each(|mode| mode.run(&mut stream, &mut step))?;
        assert_eq!(read(&stream, [&a, &b]), [16, 41]);
        Ok(())
    });
}

fn line(q: &mut Queue<'_>, kernel: &Kernel, x: &mut DeviceBuffer<u32>) -> Result<NodeId> {
    // SAFETY: the kernel writes one element, and reads the coefficients.
    unsafe { q.launch(kernel, LaunchConfig::new(1, 32), (x, 1u32)) }
}

fn count(q: &mut Queue<'_>, kernel: &Kernel) -> Result<NodeId> {
    // SAFETY: the kernel writes only its variable.
    unsafe { q.launch(kernel, LaunchConfig::new(1, 1), ()) }
}

#[test]
fn a_kernel_is_ordered_with_other_streams_work_on_its_variable() {
    test(|rig| {
        let (module, mut stream, other) = (load(rig)?, rig.stream(), rig.stream());
        let (kernel, mut launches) = (
            module.kernel("count_launch")?,
            module.global("launches", 1)?,
        );
        let [mut delay] = cells(&stream, [0]);
        for mode in Mode::ALL {
            rig.slow_fill(&mut other.queue(), &mut launches, 6, SLOW)?;
            mode.run(&mut stream, |q| count(q, &kernel))?;
            rig.slow_fill(&mut stream.queue(), &mut delay, 0, SLOW)?;
            mode.run(&mut stream, |q| count(q, &kernel))?;
            assert_eq!(other.download(&launches)?, [8], "{mode:?}");
        }
        Ok(())
    });
}

#[test]
fn a_variable_is_ordered_with_graphs_that_were_made_before_it_was_asked_for() {
    test(|rig| {
        let (module, stream, other) = (load(rig)?, rig.stream(), rig.stream());
        let kernel = module.kernel("count_launch")?;
        let child = Graph::record(&rig.device, |q| count(q, &kernel))?;
        let exec = Graph::record(&rig.device, |q| {
            q.child(&child)?;
            q.repeat(2, |q, _| count(q, &kernel))
        })?
        .instantiate()?;
        exec.launch(&stream)?;
        let mut launches = module.global("launches", 1)?;
        assert_eq!(other.download(&launches)?, [103]);
        rig.slow_fill(&mut other.queue(), &mut launches, 6, SLOW)?;
        exec.launch(&stream)?;
        assert_eq!(other.download(&launches)?, [9]);
        Ok(())
    });
}

#[test]
fn only_kernels_that_share_a_variable_and_write_it_are_ordered() {
    test(|rig| {
        let (module, stream) = (load(rig)?, rig.stream());
        let (reader, writer) = (module.kernel("line")?, module.kernel("count_launch")?);
        let [mut a, mut b] = cells(&stream, [1, 1]);
        let graph = Graph::record(&rig.device, |q| {
            count(q, &writer)?;
            line(q, &reader, &mut a)?;
            line(q, &reader, &mut b)?;
            count(q, &module.kernel("count_launch")?)
        })?;
        assert_eq!(edges_of(&graph), [(0, 3)]);
        Ok(())
    });
}

#[test]
fn patches_keep_a_kernels_variables() {
    test(|rig| {
        let (module, stream, other) = (load(rig)?, rig.stream(), rig.stream());
        let (kernel, mut coefficients) =
            (module.kernel("line")?, module.global("coefficients", 2)?);
        let [mut a, mut b] = cells(&stream, [1, 1]);
        let (graph, node) = Graph::record_with(&rig.device, GraphOptions::new(), |q| {
            line(q, &kernel, &mut a)
        })?;
        let exec = graph.instantiate()?;
        // SAFETY: as in `line`.
        unsafe {
            exec.set_args(node, (&mut b, 1u32))?;
            invalid(
                exec.set_arg(node, 2, indirect(&a)),
                "the kernel was given 2",
            );
        }
        let [mut delayed] = cells(&other, [0]);
        rig.slow_fill(&mut other.queue(), &mut delayed, 0, SLOW)?;
        other.queue().upload(&[3u32, 4], &mut coefficients)?;
        exec.launch(&stream)?;
        assert_eq!(read(&stream, [&b]), [7]);
        Ok(())
    });
}

#[test]
fn a_steady_run_of_a_kernel_with_variables_allocates_nothing() {
    test(|rig| {
        let (kernel, stream) = (load(rig)?.kernel("line")?, rig.stream());
        let (graphs, [mut x]) = (GraphManager::<u8>::new(&rig.device)?, cells(&stream, [1]));
        let mut run = || graphs.run(&0, &stream, |q| line(q, &kernel, &mut x));
        for _ in 0..3 {
            run()?;
        }
        let (outcome, heap) = crate::heap::measure(run);
        assert_eq!((outcome?, heap.allocations), (Outcome::Unchanged, 0));
        Ok(())
    });
}

#[test]
fn a_variable_has_one_buffer_at_a_time_which_keeps_its_module() {
    test(|rig| {
        let (module, stream) = (load(rig)?, rig.stream());
        let mut first = module.global::<u32>("launches", 1)?;
        assert_fails(
            module.global::<u8>("launches", 4),
            ErrorKind::Busy,
            "has a buffer already",
        );
        assert_eq!(read(&stream, [&first]), [100]);
        rig.slow_fill(&mut rig.stream().queue(), &mut first, 6, 5)?;
        // SAFETY: the kernel writes only the variable.
        unsafe {
            rig.stream().queue().launch(
                &module.kernel("count_launch")?,
                LaunchConfig::new(1, 1),
                (indirect(&mut first),),
            )
        }?;
        drop(first);
        let second = module.global::<u8>("launches", 4)?;
        drop(module);
        rig.device.collect()?;
        assert_eq!(stream.download(&second)?, 7u32.to_ne_bytes());
        Ok(())
    });
}

#[test]
fn a_wrong_name_or_size_is_refused() {
    test(|rig| {
        let module = load(rig)?;
        assert_fails(
            module.global::<u32>("coefficients", 3),
            ErrorKind::InvalidArgument,
            "is 8 bytes, but 3 of u32 are 12",
        );
        assert_fails(
            module.global::<u32>("coefficient", 2),
            ErrorKind::NotFound,
            "no variable \"coefficient\"",
        );
        assert_fails(
            module.global::<u32>("a\0b", 2),
            ErrorKind::InvalidArgument,
            "NUL",
        );
        assert_eq!(module.kernel_names()?, ["count_launch", "line"]);
        assert_fails(
            module.kernel("line<float>"),
            ErrorKind::NotFound,
            "It has count_launch, line",
        );
        Ok(())
    });
}

#[test]
fn source_that_is_loaded_as_a_module_is_told_to_be_compiled() {
    test(|rig| {
        // SAFETY: it is refused before the driver sees it.
        let loaded = unsafe { Module::load(&rig.device, "extern \"C\" __global__ void idle() {}") };
        assert_fails(loaded, ErrorKind::Module, "Module::compile");
        Ok(())
    });
}
