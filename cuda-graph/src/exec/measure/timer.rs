//! Timing launches without ever waiting for one.

use std::collections::VecDeque;
use std::time::Instant;

use super::Timings;
use super::samples::DurationSamples;
use crate::device::{Device, Event, Timeline};
use crate::error::Result;
use crate::plan::EventPair;
use crate::runtime::cuda;

/// While this many timed launches are unfinished, further ones go untimed.
const MOST_PENDING: usize = 64;

#[derive(Default)]
pub(crate) struct LaunchTimer {
    pending: VecDeque<EventPair>,
    spare: Vec<EventPair>,
    gpu: DurationSamples,
    enqueue: DurationSamples,
}

impl LaunchTimer {
    pub(crate) fn time(
        &mut self,
        line: &Timeline,
        launch: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        self.collect_finished();
        let record = |event: &Event| record_on(line, event);
        let events = match self.spare.pop() {
            None if self.pending.len() < MOST_PENDING => Some(event_pair(line.device())?),
            spare => spare,
        };
        if let Some([start, _]) = &events {
            record(start)?;
        }
        let began = Instant::now();
        launch()?;
        self.enqueue.push(began.elapsed());
        // The launch has happened, so a failure now costs only the sample.
        self.pending
            .extend(events.filter(|[_, end]| line.device().note(record(end)).is_ok()));
        Ok(())
    }

    /// The time on the GPU, and the host's time in the launch call.
    pub(super) fn timings(&mut self) -> (Option<Timings>, Option<Timings>) {
        self.collect_finished();
        (self.gpu.timings(), self.enqueue.timings())
    }

    /// Takes the times of the launches that have finished.
    fn collect_finished(&mut self) {
        while let Some([start, end]) = self.pending.front()
            && matches!(end.is_complete(), Ok(true))
        {
            if let Ok(time) = end.elapsed_since(start) {
                self.gpu.push(time);
            }
            self.spare.extend(self.pending.pop_front());
        }
    }
}

pub(crate) fn event_pair(device: Device) -> Result<EventPair> {
    Ok([Event::with_timing(&device)?, Event::with_timing(&device)?])
}

/// Records an event that only its owner ever asks about, as a part of a launch on `line`.
pub(crate) fn record_on(line: &Timeline, event: &Event) -> Result<()> {
    // SAFETY: the event is ours, and the caller names the stream.
    unsafe { cuda!(cudaEventRecord(event.as_raw(), line.raw())) }
}
