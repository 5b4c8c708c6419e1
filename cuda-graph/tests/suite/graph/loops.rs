//! Loops of a fixed length, and counting a loop's turns.

use cuda_graph::prelude::*;
use cuda_graph::{Condition, ErrorKind, Outcome};

use crate::rig::{Mode, test};
use crate::support::graphs::{assert_fails, cells, count_down, read};

#[test]
fn a_device_loop_repeats_a_fixed_number_of_times_and_nests() {
    test(|rig| {
        let mut stream = rig.stream();
        for mode in Mode::ALL {
            for (outer, expected) in [(0, 0), (1, 3), (5, 45)] {
                let [mut sum] = cells(&stream, [0]);
                mode.run(&mut stream, |q| {
                    q.repeat(outer, |q, turn| {
                        q.repeat(3, |q, _| rig.mix(q, &mut sum, turn, 1, 1))
                    })
                })?;
                assert_eq!(read(&stream, [&sum]), [expected], "{mode:?}");
            }
        }
        Ok(())
    });
}

#[test]
fn a_manager_patches_the_length_of_a_device_loop() {
    test(|rig| {
        let (stream, graphs) = (rig.stream(), GraphManager::<u8>::new(&rig.device)?);
        let [mut sum] = cells(&stream, [0]);
        for turns in [1, 200, 30] {
            let outcome = graphs.run(&0, &stream, |q| {
                q.repeat(turns, |q, _| rig.add(q, &mut sum, 1))
            })?;
            assert_eq!(matches!(outcome, Outcome::Patched { .. }), turns > 1);
        }
        assert_eq!(read(&stream, [&sum]), [231]);
        Ok(())
    });
}

#[test]
fn a_device_loop_says_how_many_turns_ran() {
    test(|rig| {
        let mut stream = rig.stream();
        for mode in Mode::ALL {
            for (start, cap, expected) in [(0, None, 0), (7, None, 7), (7, Some(4), 4)] {
                let [mut left, mut passes, mut turns, mut last] = cells(&stream, [start, 0, 99, 0]);
                mode.run(&mut stream, |q| {
                    q.counted_while_loop(Condition::from(&left), cap, &mut turns, |q, turn| {
                        rig.mix(q, &mut last, turn, 0, 1)?;
                        count_down(rig, q, &mut left, &mut passes)
                    })
                })?;
                assert_eq!(
                    read(&rig.stream(), [&turns, &passes, &last]),
                    [expected; 3],
                    "{mode:?}"
                );
            }
        }
        let ([flag], mut wide) = (cells(&stream, [0]), stream.alloc::<u32>(2)?);
        let refused = stream
            .queue()
            .counted_while_loop(&flag, None, &mut wide, |q, _| q.empty());
        assert_fails(
            refused,
            ErrorKind::InvalidArgument,
            "the count of turns has 2 elements",
        );
        let [mut both] = cells(&stream, [1]);
        let refused =
            stream
                .queue()
                .counted_while_loop(Condition::from(&both), None, &mut both, |q, _| q.empty());
        assert_fails(refused, ErrorKind::InvalidArgument, "are the same element");
        Ok(())
    });
}
