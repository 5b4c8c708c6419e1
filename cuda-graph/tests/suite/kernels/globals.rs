//! A module's variables, and the list of its kernels.

use cuda_graph::prelude::*;
use cuda_graph::{ErrorKind, Result, indirect};
use cuda_graph_sim::kernels::GLOBALS;

use crate::graphs::{assert_fails, cells, edges_of, read};
use crate::rig::{Mode, Rig, test};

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
                unsafe {
                    q.launch(
                        &line,
                        LaunchConfig::new(1, 32),
                        (x, 1u32, indirect(&coefficients)),
                    )
                }?;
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
