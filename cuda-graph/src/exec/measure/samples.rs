//! Summarising a stream of durations in bounded memory.

use std::collections::VecDeque;
use std::fmt;
use std::time::Duration;

const WINDOW: usize = 1024;
const FEWEST_FOR_TREND: usize = 20;
/// A trend needs the median to move by this fraction, and a rank test to be this sure of it: about
/// one false alarm in 10,000 for pure noise.
const LEAST_CHANGE: f64 = 0.05;
const LEAST_SIGMAS: f64 = 3.9;

/// Whether recent durations are getting shorter or longer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Trend {
    /// The newer half of the recent samples is clearly faster than the older half.
    Improving,
    /// The two halves differ by less than 5%, or by no more than noise would, or there are too few
    /// samples to tell.
    #[default]
    Stable,
    /// The newer half is clearly slower.
    Degrading,
}

/// A summary of measured durations. The percentiles and the trend cover only the latest 1,024.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Timings {
    /// How many durations were measured.
    pub count: u64,
    /// The sum of the durations.
    pub total: Duration,
    /// The mean duration.
    pub mean: Duration,
    /// The latest duration.
    pub last: Duration,
    /// The median.
    pub p50: Duration,
    /// The 90th percentile.
    pub p90: Duration,
    /// The 99th percentile.
    pub p99: Duration,
    /// Whether the durations are getting shorter or longer.
    pub trend: Trend,
}

#[derive(Clone, Default)]
pub(crate) struct DurationSamples {
    count: u64,
    total: Duration,
    recent: VecDeque<Duration>,
}

impl DurationSamples {
    pub(crate) fn push(&mut self, sample: Duration) {
        if self.recent.len() == WINDOW {
            self.recent.pop_front();
        }
        self.recent.reserve_exact(WINDOW - self.recent.len());
        self.recent.push_back(sample);
        self.count += 1;
        self.total = self.total.saturating_add(sample);
    }

    pub(crate) fn timings(&self) -> Option<Timings> {
        let last = *self.recent.back()?;
        let mut sorted: Vec<_> = self.recent.iter().copied().collect();
        let trend = trend(&mut sorted);
        sorted.sort_unstable();
        let percentile = |percent: usize| sorted[(sorted.len() * percent).div_ceil(100) - 1];
        let mean = Duration::from_nanos((self.total.as_nanos() / u128::from(self.count)) as u64);
        Some(Timings {
            count: self.count,
            total: self.total,
            mean,
            last,
            p50: percentile(50),
            p90: percentile(90),
            p99: percentile(99),
            trend,
        })
    }
}

/// A Mann-Whitney test of the newer half against the older, which outliers cannot sway.
fn trend(samples: &mut [Duration]) -> Trend {
    if samples.len() < FEWEST_FOR_TREND {
        return Trend::Stable;
    }
    let (older, newer) = samples.split_at_mut(samples.len() / 2);
    older.sort_unstable();
    newer.sort_unstable();
    // Twice the pairs in which the newer is slower; a tie counts as half.
    let slower: usize = newer
        .iter()
        .map(|new| older.partition_point(|old| old < new) + older.partition_point(|old| old <= new))
        .sum();
    let (m, n) = (older.len() as f64, newer.len() as f64);
    let sigmas = (slower as f64 - m * n) / 2.0 / (m * n * (m + n + 1.0) / 12.0).sqrt();
    let [before, after] = [older, newer].map(|half| half[half.len() / 2].as_secs_f64());
    if sigmas > LEAST_SIGMAS && after > before * (1.0 + LEAST_CHANGE) {
        Trend::Degrading
    } else if sigmas < -LEAST_SIGMAS && after < before * (1.0 - LEAST_CHANGE) {
        Trend::Improving
    } else {
        Trend::Stable
    }
}

impl fmt::Display for Trend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Improving => "improving",
            Self::Stable => "stable",
            Self::Degrading => "degrading",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(micros: impl IntoIterator<Item = u64>) -> Timings {
        let mut samples = DurationSamples::default();
        for micros in micros {
            samples.push(Duration::from_micros(micros));
        }
        assert!(samples.recent.capacity() <= WINDOW);
        samples.timings().unwrap()
    }

    #[test]
    fn totals_cover_everything_and_percentiles_the_latest() {
        let micros = Duration::from_micros;
        let all = of(1..=100);
        assert_eq!(
            (all.count, all.total, all.last),
            (100, micros(5050), micros(100))
        );
        assert_eq!(
            (all.mean, all.p50, all.p90, all.p99),
            (micros(101) / 2, micros(50), micros(90), micros(99))
        );
        let long = of(std::iter::repeat_n(900, 5000).chain(std::iter::repeat_n(3, WINDOW)));
        assert_eq!((long.count, long.p99), (6024, micros(3)));
        assert_eq!(DurationSamples::default().timings(), None);
    }

    #[test]
    fn only_a_real_shift_is_a_trend() {
        let noise = |seed: u64| {
            let step = |state: &u64| {
                Some(
                    state
                        .wrapping_mul(6_364_136_223_846_793_005)
                        .wrapping_add(1_442_695_040_888_963_407),
                )
            };
            std::iter::successors(Some(seed), step)
                .skip(1)
                .map(|state| 100 + (state >> 33) % 100)
        };
        for seed in 0..100 {
            assert_eq!(
                of(noise(seed).take(30 + 9 * seed as usize)).trend,
                Trend::Stable
            );
        }
        assert_eq!(of([7; 500]).trend, Trend::Stable);
        assert_eq!(of([0; 500]).trend, Trend::Stable);
        assert_eq!(
            of([7; 499].into_iter().chain([1_000_000])).trend,
            Trend::Stable
        );
        assert_eq!(
            of([100; 50].into_iter().chain([103; 50])).trend,
            Trend::Stable
        );
        assert_eq!(of([1, 2, 50, 90]).trend, Trend::Stable);
        assert_eq!(
            of(noise(1)
                .take(200)
                .chain(noise(2).take(200).map(|time| time + 40)))
            .trend,
            Trend::Degrading
        );
        assert_eq!(of((100..300).rev()).trend, Trend::Improving);
    }
}
