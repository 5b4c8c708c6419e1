//! Timing launches without ever waiting for one.

use std::collections::VecDeque;
use std::time::Instant;

use super::Samples;
use crate::device::{Event, Timeline};
use crate::error::Result;
use crate::queue::Probe;
use crate::runtime::cuda;

/// While this many timed launches are unfinished, further ones go untimed.
const MOST_PENDING: usize = 64;

#[derive(Default)]
pub(super) struct Timer {
    pending: VecDeque<Probe>,
    spare: Vec<Probe>,
    pub(super) gpu: Samples,
    pub(super) enqueue: Samples,
}

impl Timer {
    pub(super) fn time(
        &mut self,
        line: &Timeline,
        launch: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        self.harvest();
        // SAFETY: the event is ours, and the caller names the stream.
        let record = |event: &Event| unsafe { cuda!(cudaEventRecord(event.as_raw(), line.raw())) };
        let probe = match self.spare.pop() {
            None if self.pending.len() < MOST_PENDING => Some([
                Event::with_timing(&line.device())?,
                Event::with_timing(&line.device())?,
            ]),
            spare => spare,
        };
        probe.iter().try_for_each(|[start, _]| record(start))?;
        let began = Instant::now();
        launch()?;
        self.enqueue.push(began.elapsed());
        // The launch has happened, so a failure now costs only the sample.
        self.pending
            .extend(probe.filter(|[_, end]| line.device().note(record(end)).is_ok()));
        Ok(())
    }

    /// Takes the times of the launches that have finished.
    pub(super) fn harvest(&mut self) {
        while let Some([start, end]) = self.pending.front()
            && matches!(end.is_complete(), Ok(true))
        {
            end.elapsed_since(start)
                .into_iter()
                .for_each(|time| self.gpu.push(time));
            self.spare.extend(self.pending.pop_front());
        }
    }
}
