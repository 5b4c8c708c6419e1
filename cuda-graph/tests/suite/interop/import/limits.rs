//! Limits of the driver's that the plain code stays within, and so its import must.

use cuda_graph::sys::{self, cudaFuncAttribute};
use cuda_graph::{Arena, GraphOptions, ImportOptions, prelude::*};

use super::library::{LEN, arg, import, import_with};
use crate::rig::test;
use crate::support::other::call;

#[test]
fn live_imports_keep_none_of_the_addresses_of_their_captures() {
    test(|rig| {
        let (stream, arena) = (rig.stream(), Arena::new(rig.device.pool()?));
        let (x, mut out) = (stream.upload(&[7u32; LEN])?, stream.zeroed::<u32>(LEN)?);
        let len = rig.device.memory()?.total / 20 / 4;
        let mut graphs = Vec::new();
        for _ in 0..50 {
            let options = ImportOptions::new().graph(GraphOptions::new().arena(&arena));
            let (graph, _) = import_with(rig, options, (&mut out, &x), |library, (out, x)| {
                let temporary = library.alloc(len)?;
                library.copy(temporary, x, LEN)?;
                library.mix(out, temporary, 1, LEN)?;
                library.free(temporary)
            })?;
            graphs.push(graph);
        }
        for graph in &graphs {
            graph.instantiate()?.launch(&stream)?;
        }
        assert_eq!(stream.download(&out)?, [350; LEN]);
        Ok(())
    });
}

#[test]
fn growing_temporaries_may_add_up_to_more_than_the_device_has() {
    const COUNT: usize = 300;
    test(|rig| {
        let stream = rig.stream();
        let (x, mut out) = (stream.upload(&[7u32; LEN])?, stream.zeroed::<u32>(LEN)?);
        // Together they take five times the device's memory.
        let step = (rig.device.memory()?.total * 5 / 2 / COUNT.pow(2)).next_multiple_of(LEN);
        let (graph, report) = import(rig, (&mut out, &x), |library, (out, x)| {
            let mut last = library.alloc(step)?;
            library.copy(last, x, LEN)?;
            for count in 2..=COUNT {
                let next = library.alloc(count * step)?;
                library.blend(next, last, 0, LEN, 1)?;
                library.free(last)?;
                last = next;
            }
            library.copy(out, last, LEN)?;
            library.free(last)
        })?;
        assert_eq!(report.temporaries, COUNT);
        graph.instantiate()?.launch(&stream)?;
        assert_eq!(stream.download(&out)?, [6 + COUNT as u32; LEN]);
        Ok(())
    });
}

#[test]
fn code_may_set_a_kernels_limit_on_shared_memory_before_each_launch() {
    const LARGE: usize = 60 << 10;
    test(|rig| {
        let (stream, kernel) = (rig.stream(), rig.module.kernel("launch_shape")?);
        let limit = |bytes: usize| {
            let which = cudaFuncAttribute::cudaFuncAttributeMaxDynamicSharedMemorySize;
            // SAFETY: the kernel is loaded.
            unsafe { call!(cudaFuncSetAttribute(kernel.as_raw(), which, bytes as i32)) }
        };
        let (mut shapes, mut others) = (stream.zeroed::<u32>(14)?, stream.zeroed::<u32>(14)?);
        let (graph, _) = import(rig, (&mut shapes,), |library, (shapes,)| {
            for (out, bytes) in [(shapes, LARGE), (shapes.wrapping_add(7), 16)] {
                let (one, mut args) = (sys::dim3 { x: 1, y: 1, z: 1 }, [arg(&out)]);
                let (raw, args) = (kernel.as_raw(), args.as_mut_ptr());
                limit(bytes)?;
                // SAFETY: the kernel writes seven elements.
                unsafe { call!(cudaLaunchKernel(raw, one, one, args, bytes, library.stream)) }?;
            }
            Ok(())
        })?;
        // The code goes on running eagerly, and so lowers the limit again between any two calls.
        limit(16)?;
        let parent = Graph::record(&rig.device, |q| q.child(&graph))?;
        limit(16)?;
        parent.instantiate()?.launch(&stream)?;
        limit(16)?;
        let exec = graph.instantiate()?;
        limit(16)?;
        exec.rebind(&shapes, &mut others)?;
        limit(16)?;
        exec.launch(&stream)?;
        for buffer in [shapes, others] {
            let seen = stream.download(&buffer)?;
            assert_eq!([seen[6], seen[13]], [LARGE as u32, 16]);
        }
        Ok(())
    });
}
