//! Faults that were found by reading the code.

use cuda_graph::prelude::*;
use cuda_graph::{Error, GraphBuilder, Strides, sys};

use cuda_graph_sim::Fault;

use cuda_graph_sim::Config;

use crate::rig::test;
use crate::support::on_machine;

#[test]
fn an_arena_lets_go_of_blocks_that_its_graphs_have_outgrown() {
    on_machine(Config::default().without_virtual_memory(), |rig| {
        const STEP: usize = 1024;
        const STEPS: usize = 40;
        let stream = rig.stream();
        let graphs = GraphManager::<u8>::new(&rig.device)?;
        for step in 1..=STEPS {
            graphs.run(&0, &stream, |q| {
                let mut scores = q.scratch::<u8>(step * STEP)?;
                q.fill(&mut scores, 1)
            })?;
            stream.synchronize()?;
        }
        // The last graph's block, and that of the graph which it replaced. Each has an eighth more, to grow into.
        let bytes = graphs.arena().bytes();
        assert!(
            bytes <= 2 * STEPS * STEP * 9 / 8,
            "the arena holds {bytes} bytes"
        );
        Ok(())
    });
}

#[test]
fn an_exec_that_cannot_be_rebuilt_still_launches_after_cuda_refuses_a_patch() {
    test(|rig| {
        let mut stream = rig.stream();
        let matrix = stream.upload(&[1u8, 2, 3, 4])?;
        let other = stream.upload(&[5u8, 6, 7, 8])?;
        let (mut column, mut mark) = (stream.zeroed::<u8>(2)?, stream.zeroed::<u8>(1)?);
        let graph = stream.capture(|q| {
            q.copy_2d(&matrix, &mut column, Strides::new(1, 2).source_pitch(2))?;
            // SAFETY: the call writes the one byte that was declared, on the given stream.
            unsafe {
                q.foreign((&mut mark,), |stream, (mark,)| match sys::cudaMemsetAsync(
                    mark.cast(),
                    9,
                    1,
                    stream,
                )
                .0
                {
                    0 => Ok(()),
                    code => Err(Error::from_cuda("cudaMemsetAsync", code)),
                })
            }
        })?;
        let exec = graph.instantiate()?;
        // CUDA documents that it refuses to set a strided copy, but a driver may do more.
        let expected = match exec.rebind_input(&matrix, &other) {
            Ok(()) => [5, 7],
            Err(_) => [1, 3],
        };
        exec.launch(&stream)?;
        assert_eq!(stream.download(&column)?, expected);
        Ok(())
    });
}

#[test]
fn a_refused_operation_does_not_pass_its_edges_on_to_the_next() {
    test(|rig| {
        let stream = rig.stream();
        let (mut a, mut b) = (stream.alloc::<u8>(1)?, stream.alloc::<u8>(2)?);
        let mut builder = GraphBuilder::new(&rig.device)?;
        let mut q = builder.queue();
        let first = q.fill(&mut a, 1)?;
        q.after(&[first]).copy(&a, &mut b).unwrap_err();
        q.fill(&mut b, 2)?;
        drop(q);
        assert_eq!(builder.finish()?.inspect()?.edges(), []);
        Ok(())
    });
}

#[test]
fn a_failed_launch_does_not_lose_the_waits_that_it_made() {
    test(|rig| {
        let [s, t, u, v] = [(); 4].map(|()| rig.stream());
        let mut x = s.zeroed::<u32>(1)?;
        let exec = Graph::record(&rig.device, |q| rig.add(q, &mut x, 1))?.instantiate()?;
        exec.launch(&s)?;
        exec.launch(&t)?;
        rig.slow_fill(&mut v.queue(), &mut x, 100, 50)?;
        let fault = Fault::named("cudaGraphLaunch").code(sys::cudaError_t(12345));
        assert!(fault.during(|| exec.launch(&t)).0.is_err());
        exec.launch(&u)?;
        rig.device.synchronize()?;
        assert_eq!(u.download(&x)?, [101]);
        Ok(())
    });
}
