//! Runs the sides of a row in turn, and checks what each computes.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use crate::Bench;
use crate::model::Start;

/// The streams and the checked buffers of one side.
pub trait Lane {
    fn reset(&mut self, start: &Start) -> Result<()>;
    fn synchronize(&self) -> Result<()>;
    fn read(&self) -> Result<Vec<Vec<f32>>>;
}

/// How long `work` takes, in microseconds.
pub fn timed<T, E: Into<anyhow::Error>>(work: impl FnOnce() -> Result<T, E>) -> Result<f64> {
    let begin = Instant::now();
    let outcome = work();
    let time = micros(begin.elapsed());
    outcome.map(|_| time).map_err(Into::into)
}

/// How long it takes until `work` is done and the lane is idle.
pub fn timed_until_done<T, E: Into<anyhow::Error>>(
    lane: &impl Lane,
    work: impl FnOnce() -> Result<T, E>,
) -> Result<f64> {
    timed(|| {
        work().map_err(Into::into)?;
        lane.synchronize()
    })
}

pub fn micros(time: Duration) -> f64 {
    time.as_secs_f64() * 1e6
}

pub fn median(samples: impl IntoIterator<Item = f64>) -> f64 {
    let mut samples: Vec<_> = samples.into_iter().collect();
    samples.sort_by(f64::total_cmp);
    (samples[(samples.len() - 1) / 2] + samples[samples.len() / 2]) / 2.0
}

/// How many samples to take.
#[derive(Clone, Copy)]
pub struct Schedule {
    /// How often a side does the work between a reset and a check. Of several runs the first is not
    /// counted, since it finds the caches as another side left them.
    pub runs: usize,
    rounds: usize,
    /// A comparison that has taken this long starts no more rounds.
    pub patience: Duration,
}

impl Schedule {
    const MIN_ROUNDS: usize = 3;

    pub fn new(bench: &Bench, rounds: usize, runs: usize) -> Self {
        Self {
            runs: bench.size(runs, runs.min(3)),
            rounds: bench.size(rounds, 2),
            patience: Duration::from_secs(6),
        }
    }
}

/// Does one round, and gives its samples and the buffers that it left.
type Round<'a> = Box<dyn FnMut() -> Result<(Vec<f64>, Vec<Vec<f32>>)> + 'a>;

/// Ways of doing the same work.
pub struct Contest<'a> {
    schedule: Schedule,
    start: &'a Start,
    sides: Vec<(&'static str, Round<'a>)>,
}

impl<'a> Contest<'a> {
    pub fn new(schedule: Schedule, start: &'a Start) -> Self {
        Self {
            schedule,
            start,
            sides: Vec::new(),
        }
    }

    /// Adds a side. `run` is given the number of the run within its round, does the work once, and
    /// returns its time. The lane is idle before each run.
    pub fn side<L: Lane + 'a>(
        &mut self,
        name: &'static str,
        mut lane: L,
        mut run: impl FnMut(&mut L, usize) -> Result<f64> + 'a,
    ) {
        let (start, runs) = (self.start, self.schedule.runs);
        let round = move || {
            lane.reset(start)?;
            lane.synchronize()?;
            let mut samples = Vec::with_capacity(runs);
            for number in 0..runs {
                samples.push(run(&mut lane, number)?);
                lane.synchronize()?;
            }
            Ok((samples.split_off(usize::from(runs > 1)), lane.read()?))
        };
        self.sides.push((name, Box::new(round)));
    }

    /// Runs a round to warm up, and then those that count. Each must leave `expected`.
    pub fn run(mut self, expected: &[Vec<f32>]) -> Result<Times> {
        let mut times: Vec<_> = self.sides.iter().map(|side| (side.0, vec![])).collect();
        let begin = Instant::now();
        for round in 0..=self.schedule.rounds {
            if round > Schedule::MIN_ROUNDS && begin.elapsed() > self.schedule.patience {
                break;
            }
            // Each side has its turn at going first.
            for place in 0..times.len() {
                let index = (round + place) % times.len();
                let (name, run) = &mut self.sides[index];
                let samples = run()
                    .and_then(|(samples, found)| check(&found, expected).map(|()| samples))
                    .with_context(|| format!("{name}, round {round}"))?;
                if round > 0 {
                    times[index].1.extend(samples);
                }
            }
        }
        Ok(Times(times))
    }
}

pub fn check(found: &[Vec<f32>], expected: &[Vec<f32>]) -> Result<()> {
    ensure!(
        found.iter().map(Vec::len).eq(expected.iter().map(Vec::len)),
        "the result has the wrong shape"
    );
    for (buffer, (found, expected)) in found.iter().zip(expected).enumerate() {
        if let Some(i) = found.iter().zip(expected).position(|(a, b)| a != b) {
            bail!(
                "element {i} of buffer {buffer} is {:e}, not {:e}",
                found[i],
                expected[i]
            );
        }
    }
    Ok(())
}

/// Each side's samples, in microseconds and in the order taken.
pub struct Times(pub Vec<(&'static str, Vec<f64>)>);

#[cfg(test)]
mod tests {
    use super::*;

    impl Lane for f32 {
        fn reset(&mut self, start: &Start) -> Result<()> {
            *self = start.0[0][0];
            Ok(())
        }

        fn synchronize(&self) -> Result<()> {
            Ok(())
        }

        fn read(&self) -> Result<Vec<Vec<f32>>> {
            Ok(vec![vec![*self]])
        }
    }

    /// One side that adds `by` in each run, and gives the count of its runs as the time.
    fn adding(by: f32) -> Result<Times> {
        let (start, mut count) = (Start::new(1, 1), 0.0);
        let mut contest = Contest::new(
            Schedule {
                runs: 3,
                rounds: 2,
                patience: Duration::MAX,
            },
            &start,
        );
        contest.side("adder", 0.0, |x, _| {
            *x += by;
            count += 1.0;
            Ok(count)
        });
        contest.run(&[vec![4.0]])
    }

    #[test]
    fn the_first_round_and_the_first_run_of_each_round_do_not_count() {
        assert_eq!(adding(1.0).unwrap().0[0].1, [5.0, 6.0, 8.0, 9.0]);
    }

    #[test]
    fn a_wrong_result_fails_and_names_its_side() {
        let error = format!("{:#}", adding(2.0).err().unwrap());
        assert_eq!(
            error,
            "adder, round 0: element 0 of buffer 0 is 7e0, not 4e0"
        );
    }

    #[test]
    fn the_median_is_the_middle_sample_or_between_the_two() {
        assert_eq!(median([9.0, 1.0, 2.0]), 2.0);
        assert_eq!(median([9.0, 1.0, 2.0, 4.0]), 3.0);
    }
}
