//! Carrying a host function's panic to the waits that cover it.

use std::collections::{HashMap, VecDeque};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use super::{Device, Point};
use crate::error::{Error, ErrorKind, Result};
use crate::runtime::lock;
use crate::track::count_steps;

const MOST_KEPT: usize = 256;

#[derive(Default)]
pub(super) struct PanicLog {
    any: AtomicBool,
    log: Mutex<PanicEntries>,
}

#[derive(Default)]
struct PanicEntries {
    all: VecDeque<PanicEntry>,
    /// The latest horizon, once every panic that a stream can hear of has one. A wait past it covers none.
    horizon: Option<HashMap<u64, u64>>,
}

struct PanicEntry {
    /// The timeline and number of the launch. None if other code launched the graph.
    at: Option<(u64, u64)>,
    error: Error,
    /// How far each timeline had come when the panic was first reported. Waits for work issued
    /// after that are spared, or the stream could never be used again.
    horizon: Option<HashMap<u64, u64>>,
    told_device: bool,
}

impl Device {
    pub(crate) fn log_panic(&self, at: Option<(u64, u64)>, message: &str) {
        let message = format!("a host function panicked: {message}");
        let error = Error::new(ErrorKind::HostPanic, message);
        let mut entries = lock(&self.0.panics.log);
        entries.horizon.take_if(|_| at.is_some());
        let log = &mut entries.all;
        if log.len() == MOST_KEPT {
            let reported = log.iter().position(|panic| panic.horizon.is_some());
            log.remove(reported.unwrap_or(MOST_KEPT - 1));
        }
        log.push_back(PanicEntry {
            at,
            error,
            horizon: None,
            told_device: false,
        });
        self.0.panics.any.store(true, Ordering::SeqCst);
    }

    /// Fails if a wait for `points`, which have passed, covers a panic, or if a checked launch has failed.
    #[inline]
    pub(crate) fn report_panics(&self, points: &[Point]) -> Result<()> {
        self.report_changed_inputs()?;
        if !self.0.panics.any.load(Ordering::SeqCst) {
            return Ok(());
        }
        if let Some(horizon) = &lock(&self.0.panics.log).horizon
            && !points.iter().any(|point| is_within(horizon, point))
        {
            return Ok(());
        }
        let now = self.latest_points();
        count_steps(now.len());
        let cover = |point| (point, covered_by(point, &now));
        let covered: Vec<_> = points.iter().map(cover).collect();
        self.0.panics.report(&now, |panic| {
            covered.iter().any(|(point, covered)| {
                panic.at.is_some_and(|(line, seq)| {
                    covered.get(&line).is_some_and(|&reached| reached >= seq)
                }) && panic
                    .horizon
                    .as_ref()
                    .is_none_or(|horizon| is_within(horizon, point))
            })
        })
    }
}

impl PanicLog {
    /// A device-wide wait covers everything, and hears of each panic once.
    pub(super) fn report_to_device(&self, now: &[Point]) -> Result<()> {
        self.report(now, |panic| {
            !std::mem::replace(&mut panic.told_device, true)
        })
    }

    fn report(&self, now: &[Point], mut covers: impl FnMut(&mut PanicEntry) -> bool) -> Result<()> {
        let (mut result, mut entries) = (Ok(()), lock(&self.log));
        let horizon = || {
            now.iter()
                .map(|point| (point.line.id(), point.seq))
                .collect()
        };
        for panic in &mut entries.all {
            if covers(panic) {
                panic.horizon.get_or_insert_with(horizon);
                result = result.and(Err(panic.error.clone()));
            }
        }
        let of_streams = entries.all.iter().filter(|panic| panic.at.is_some());
        if entries.horizon.is_none() && of_streams.clone().all(|panic| panic.horizon.is_some()) {
            let mut latest = HashMap::new();
            for (&line, &seq) in of_streams.flat_map(|panic| panic.horizon.iter().flatten()) {
                let known = latest.entry(line).or_default();
                *known = seq.max(*known);
            }
            entries.horizon = Some(latest);
        }
        result
    }
}

fn is_within(horizon: &HashMap<u64, u64>, point: &Point) -> bool {
    horizon
        .get(&point.line.id())
        .is_some_and(|&last| point.seq <= last)
}

/// How far along each timeline `point` waits, directly or through others. May overstate.
fn covered_by(point: &Point, all: &[Point]) -> HashMap<u64, u64> {
    let mut covered = HashMap::from([(point.line.id(), point.seq)]);
    let mut todo = vec![&point.line];
    while let Some(line) = todo.pop() {
        for (id, seq) in line.awaited() {
            if !covered.contains_key(&id) {
                let mut lines = all.iter().map(|other| &other.line);
                todo.extend(lines.find(|other| other.id() == id));
            }
            let reached = covered.entry(id).or_default();
            if id != point.line.id() {
                *reached = seq.max(*reached);
            }
        }
    }
    covered
}
