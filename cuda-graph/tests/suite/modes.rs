//! One closure gives one result, whether it is run eagerly, captured, recorded or managed.

use cuda_graph::prelude::*;
use cuda_graph::{Condition, Priority, Strides, indirect};
use cuda_graph_sim::kernels::{self, Affine};

use crate::rig::{Mode, test};

#[test]
fn kernels_copies_fills_scratch_and_host_functions() {
    test(|rig| {
        let mut stream = rig.stream();
        for mode in Mode::ALL {
            let mut x = stream.upload(&[1, 2, 3, 4])?;
            let (mut on_host, mut sum) = (
                PinnedBuffer::new(&rig.device, 4)?,
                PinnedBuffer::new(&rig.device, 1)?,
            );
            mode.run(&mut stream, |q| {
                for round in 0..3 {
                    let mut temporary = q.scratch(4)?;
                    q.fill(&mut temporary, round)?;
                    q.upload(&[100], &mut temporary.view_mut(3..)?)?;
                    rig.mix(q, &mut x, &temporary, 2, 0)?;
                }
                rig.add(q, &mut x, 1)?;
                q.copy(&x, &mut on_host)?;
                q.host(
                    (&on_host, &mut sum),
                    |(values, sum): (&[u32], &mut [u32])| sum[0] = values.iter().sum(),
                )
            })?;
            assert_eq!(*on_host.read()?, [13, 21, 29, 733], "{mode:?}");
            assert_eq!(*sum.read()?, [796], "{mode:?}");
        }
        Ok(())
    });
}

#[test]
fn fills_of_every_element_size() {
    fn check<T: bytemuck::Pod + PartialEq + std::fmt::Debug>(
        stream: &mut Stream,
        value: T,
    ) -> cuda_graph::Result<()> {
        let mut expected = vec![value; 1001];
        (expected[0], expected[1000]) = (T::zeroed(), T::zeroed());
        for mode in Mode::ALL {
            let (mut buffer, mut pinned) = (
                stream.zeroed::<T>(1001)?,
                PinnedBuffer::<T>::new(&stream.device(), 1001)?,
            );
            mode.run(stream, |q| {
                q.fill(&mut buffer.view_mut(1..1000)?, value)?;
                q.fill(&mut pinned.view_mut(1..1000)?, value)
            })?;
            assert_eq!(stream.download(&buffer)?, expected, "{mode:?}");
            assert_eq!(*pinned.read()?, expected, "{mode:?}");
        }
        Ok(())
    }
    test(|rig| {
        let stream = &mut rig.stream();
        check(stream, 7u8)?;
        check(stream, 0x0102u16)?;
        check(stream, [1u8, 2, 3])?;
        check(stream, -1.5f32)?;
        check(stream, u32::MAX)?;
        check(stream, 0.1f64)?;
        check(stream, [1u32, 2, 3])?;
        check(stream, std::array::from_fn::<u16, 77, _>(|i| i as u16))
    });
}

#[test]
fn zero_lengths_and_no_work_at_all() {
    test(|rig| {
        let mut stream = rig.stream();
        for mode in Mode::ALL {
            let (empty, mut other) = (stream.alloc::<u32>(0)?, PinnedBuffer::new(&rig.device, 0)?);
            let mut kept = stream.upload(&[5u32])?;
            mode.run(&mut stream, |_| Ok(()))?;
            mode.run(&mut stream, |q| {
                let mut nothing = q.scratch::<u32>(0)?;
                q.copy(&empty, &mut other)?;
                q.copy(&empty, &mut nothing)?;
                q.upload(&[], &mut nothing)?;
                q.copy_2d(&empty, &mut kept, Strides::new(0, 9))?;
                q.fill(&mut kept.view_mut(1..)?, 9)
            })?;
            assert_eq!(stream.download(&kept)?, [5], "{mode:?}");
            assert!(other.read()?.is_empty() && stream.download(&empty)?.is_empty());
        }
        Ok(())
    });
}

#[test]
fn strided_copies() {
    test(|rig| {
        let mut stream = rig.stream();
        let matrix = stream.upload(&(0..12u32).collect::<Vec<_>>())?;
        for mode in Mode::ALL {
            let mut block = stream.zeroed(8)?;
            let strides = Strides::new(2, 3).source_pitch(4).target_pitch(3);
            mode.run(&mut stream, |q| {
                q.copy_2d(&matrix.view(1..)?, &mut block, strides)
            })?;
            assert_eq!(
                stream.download(&block)?,
                [1, 2, 0, 5, 6, 0, 9, 10],
                "{mode:?}"
            );
        }
        Ok(())
    });
}

#[test]
fn structs_indirect_buffers_and_launch_options() {
    test(|rig| {
        let mut stream = Stream::with_priority(&rig.device, Priority::High)?;
        let [affine, sum, reverse] = ["affine", "sum_indirect", "reverse_shared"]
            .map(|name| rig.module.kernel(name).unwrap());
        let long: Vec<u32> = (0..20_000).collect();
        for mode in Mode::ALL {
            let (mut wide, mut row, mut sums) = (
                stream.upload(&[1u64, 2])?,
                stream.alloc::<u32>(2)?,
                stream.alloc::<u32>(2)?,
            );
            let (table, mut reversed) = (
                stream.upload(&[row.as_raw() as u64; 3])?,
                stream.upload(&long)?,
            );
            // SAFETY: each kernel stays within the lengths that it is given.
            mode.run(&mut stream, |q| unsafe {
                let one = LaunchConfig::new(1, 64);
                q.launch(
                    &affine,
                    one.cooperative(true),
                    (
                        &mut wide,
                        Affine {
                            offset: 5,
                            scale: 3,
                            n: 2,
                        },
                    ),
                )?;
                rig.slow_fill(q, &mut row, 7, 5)?;
                q.launch(
                    &sum,
                    sum.config_for(2, 0)?,
                    (&mut sums, &table, 3u32, 2u32, indirect(&row)),
                )?;
                q.launch(
                    &reverse,
                    one.shared_memory(80_000).priority(Priority::Normal),
                    (&mut reversed, 20_000u32),
                )
            })?;
            assert_eq!(stream.download(&wide)?, [8, 11], "{mode:?}");
            assert_eq!(stream.download(&sums)?, [21, 21], "{mode:?}");
            assert!(
                stream.download(&reversed)?.iter().eq(long.iter().rev()),
                "{mode:?}"
            );
        }
        Ok(())
    });
}

#[test]
fn sm90_clusters_and_programmatic_launch() {
    test(|rig| {
        let mut stream = rig.stream();
        // SAFETY: the image is PTX that NVRTC wrote.
        let module = unsafe { Module::load(&rig.device, kernels::SM90) }?;
        let (cluster_size, early_add) = (
            module.kernel("cluster_size")?,
            module.kernel("programmatic_add")?,
        );
        for mode in Mode::ALL {
            let mut x = stream.zeroed::<u32>(1)?;
            // SAFETY: both write one element, and the second waits for its predecessor first.
            mode.run(&mut stream, |q| unsafe {
                q.launch(&cluster_size, LaunchConfig::new(8, 1).cluster(4), (&mut x,))?;
                (0..10).try_for_each(|_| {
                    q.launch(
                        &early_add,
                        LaunchConfig::new(1, 32).programmatic(true),
                        (&mut x, 10u32, 1u32),
                    )
                    .map(drop)
                })
            })?;
            assert_eq!(stream.download(&x)?, [104], "{mode:?}");
        }
        Ok(())
    });
}

#[test]
fn nested_conditionals_and_children() {
    test(|rig| {
        let mut stream = rig.stream();
        let count_down = rig.module.kernel("count_down")?;
        for mode in Mode::ALL {
            let (mut left, mut passes, mut total) = (
                stream.upload(&[5u32])?,
                stream.zeroed::<u32>(1)?,
                stream.zeroed::<u32>(1)?,
            );
            let child = Graph::record(&rig.device, |q| rig.add(q, &mut total, 1000))?;
            mode.run(&mut stream, |q| {
                q.while_loop(Condition::from(&left), Some(4), |q| {
                    q.switch(&passes, 3, |q, case| {
                        rig.add(q, &mut total, 10u32.pow(case as u32))
                    })?;
                    // SAFETY: the kernel writes one element of each.
                    unsafe {
                        q.launch(
                            &count_down,
                            LaunchConfig::new(1, 1),
                            (&mut left, &mut passes),
                        )
                    }
                })?;
                q.if_else(&left, |q, any_left| {
                    if any_left {
                        q.child(&child)
                    } else {
                        q.fill(&mut total, 0)
                    }
                })?;
                q.child(&child)
            })?;
            assert_eq!(
                (stream.download(&passes)?, stream.download(&total)?),
                (vec![4], vec![2111]),
                "{mode:?}"
            );
        }
        Ok(())
    });
}

#[test]
fn kernels_set_a_condition_themselves() {
    test(|rig| {
        let mut stream = rig.stream();
        // SAFETY: the image is PTX that NVRTC wrote.
        let set = unsafe { Module::load(&rig.device, kernels::CONDITIONAL) }?
            .kernel("set_conditional")?;
        let (count_down, one) = (rig.module.kernel("count_down")?, LaunchConfig::new(1, 1));
        for mode in Mode::ALL {
            let (mut left, mut passes) = (stream.upload(&[6u32])?, stream.zeroed::<u32>(1)?);
            // SAFETY: each kernel uses one element of each buffer.
            mode.run(&mut stream, |q| unsafe {
                q.with_condition(|q, handle| {
                    q.launch(&set, one, (handle, &left))?;
                    q.while_loop(handle, None, |q| {
                        q.launch(&count_down, one, (&mut left, &mut passes))?;
                        q.launch(&set, one, (handle, &left))
                    })
                })
            })?;
            assert_eq!(stream.download(&passes)?, [6], "{mode:?}");
        }
        Ok(())
    });
}
