//! Programs whose results are known.

use std::sync::mpsc;

use cuda_graph::Condition;
use cuda_graph::prelude::*;
use cuda_graph_sim::Launch;

use crate::rig::{Mode, test};
use crate::support::graphs::{cells, count_down, load, read};

const PTX: &str = include_str!("../../kernels/answers.ptx");

/// `value & 255` for the first `count` values of glibc's `rand`, unseeded.
fn glibc_random_bytes(count: usize) -> Vec<u8> {
    const DISCARDED: usize = 344;
    let mut state = vec![1u32; DISCARDED + count];
    for i in 1..state.len() {
        state[i] = match i {
            ..31 => (u64::from(state[i - 1]) * 16_807 % 2_147_483_647) as u32,
            31..34 => state[i - 31],
            _ => state[i - 31].wrapping_add(state[i - 3]),
        };
    }
    state[DISCARDED..]
        .iter()
        .map(|word| (word >> 1) as u8)
        .collect()
}

fn add_shares<T: bytemuck::Pod + Into<f64>>(k: &Launch<'_>) {
    let (blocks, share) = (k.grid()[0], k.arg::<u32>(2));
    let values = k.read::<T>(k.arg(1), blocks * share);
    for (sum, values) in k
        .write::<f64>(k.arg(0), blocks)
        .iter_mut()
        .zip(values.chunks(share as usize))
    {
        for &value in values {
            *sum += value.into();
        }
    }
}

#[test]
fn a_reduction_written_as_a_line_has_three_roots_and_an_exact_sum() {
    const COUNT: u32 = 1 << 24;
    const BLOCKS: u32 = 512;
    const SCALE: f64 = (1u64 << 31) as f64;
    cuda_graph_sim::register("sum_floats", add_shares::<f32>);
    cuda_graph_sim::register("sum_doubles", add_shares::<f64>);
    test(|rig| {
        let (stream, (send, sums)) = (rig.stream(), mpsc::channel());
        let (floats, doubles) = (
            load(rig, PTX, "sum_floats")?,
            load(rig, PTX, "sum_doubles")?,
        );
        let values: Vec<_> = glibc_random_bytes(COUNT as usize)
            .into_iter()
            .map(|byte| f32::from(byte) / SCALE as f32)
            .collect();
        let (input, mut output) = (
            PinnedBuffer::from_slice(&rig.device, &values)?,
            PinnedBuffer::<f64>::new(&rig.device, 1)?,
        );
        let (mut values, mut partial, mut total) = (
            stream.alloc(input.len())?,
            stream.alloc(BLOCKS as usize)?,
            stream.alloc(1)?,
        );
        let graph = Graph::record(&rig.device, |q| {
            q.copy(&input, &mut values)?;
            q.fill(&mut partial, 0f64)?;
            q.fill(&mut total, 0f64)?;
            // SAFETY: each block reads its share of the values, and writes one sum.
            unsafe {
                q.launch(
                    &floats,
                    LaunchConfig::new(BLOCKS, 256),
                    (&mut partial, &values, COUNT / BLOCKS),
                )?;
                q.launch(
                    &doubles,
                    LaunchConfig::new(1, 256),
                    (&mut total, &partial, BLOCKS),
                )?;
            }
            q.copy(&total, &mut output)?;
            q.host((&output,), move |(sum,): (&[f64],)| {
                send.send(sum[0]).unwrap()
            })
        })?;
        for graph in [graph.clone(), graph] {
            let (shape, exec) = (graph.inspect()?, graph.instantiate()?);
            assert_eq!(
                (
                    shape.nodes().len(),
                    shape.edges().len(),
                    shape.roots().len()
                ),
                (7, 6, 3)
            );
            exec.launch(&stream)?;
            exec.launch(&stream)?;
        }
        stream.synchronize()?;
        assert_eq!(
            sums.try_iter().collect::<Vec<_>>(),
            [2_139_353_471.0 / SCALE; 4]
        );
        Ok(())
    });
}

#[test]
fn a_switch_negates_doubles_squares_or_does_nothing() {
    cuda_graph_sim::register("square_one", |k| {
        k.set(k.arg(0), k.get::<i32>(k.arg(0)).pow(2))
    });
    test(|rig| {
        let mut stream = rig.stream();
        let (square, times, one) = (
            load(rig, PTX, "square_one")?,
            rig.module.kernel("mul_scalar")?,
            LaunchConfig::new(1, 1),
        );
        for mode in Mode::ALL {
            for (case, expected) in [(0, -42), (1, 84), (2, 1764), (3, 42), (4, 42), (-1, 42)] {
                let (case, mut x) = (stream.upload::<i32>(&[case])?, stream.upload(&[42i32])?);
                mode.run(&mut stream, |q| {
                    // SAFETY: both kernels use one element.
                    q.switch(&case, 4, |q, case| unsafe {
                        match case {
                            0 | 1 => q
                                .launch(&times, one, (&mut x, [-1i32, 2][case], 1u32))
                                .map(drop),
                            2 => q.launch(&square, one, (&mut x,)).map(drop),
                            _ => Ok(()),
                        }
                    })
                })?;
                assert_eq!(stream.download(&x)?, [expected], "{mode:?}");
            }
        }
        Ok(())
    });
}

#[test]
fn a_while_loop_tests_first_and_stops_at_its_cap() {
    test(|rig| {
        let mut stream = rig.stream();
        for mode in Mode::ALL {
            for (counter, cap, expected) in [
                (10, None, 10),
                (0, None, 0),
                (10, Some(3), 3),
                (10, Some(0), 0),
                (2, Some(3), 2),
            ] {
                let [mut left, mut passes] = cells(&stream, [counter, 0]);
                mode.run(&mut stream, |q| {
                    q.while_loop(Condition::from(&left), cap, |q| {
                        count_down(rig, q, &mut left, &mut passes)
                    })
                })?;
                assert_eq!(
                    read(&stream, [&left, &passes]),
                    [counter - expected, expected],
                    "{mode:?}"
                );
            }
        }
        Ok(())
    });
}
