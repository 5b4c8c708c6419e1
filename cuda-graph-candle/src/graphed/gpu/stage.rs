//! How a set of shapes gets a graph, or is refused one. This is plain data, with no CUDA call.
//!
//! ```text
//! first call --> observed --(two equal traces)--> guarded --(equal again)--> building --> a graph
//!                    |                               |
//!                    +-----(any difference)----------+--> refused
//! ```

use crate::NotGraphable;

/// A function that has used new outside memory on so many calls in a row is not replaying anything.
const MOST_RESTARTS: u32 = 4;

/// So many guarded calls may be interrupted by other threads.
const MOST_INTERRUPTIONS: u32 = 8;

/// How a call is run.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Way {
    /// With a log, on the caller's own inputs. That is right whatever the function does to them.
    First,
    /// With a log, on copies of the inputs, so that no input is mistaken for another tensor.
    Observed,
    /// As `Observed`, with a guard, which makes the log whole.
    Guarded,
    /// With no log.
    Plain,
    Refused(NotGraphable),
}

/// What a call with a log has shown.
pub(super) struct Seen {
    pub(super) digest: u64,
    pub(super) obstacle: Option<NotGraphable>,
    /// Whether memory that the call before it used has been freed since.
    pub(super) has_lost_memory: bool,
    pub(super) was_guarded: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Stage {
    Tracing(Progress),
    /// A thread is making the graph.
    Building,
    Refused(NotGraphable),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Progress {
    calls: u32,
    /// The last trace that could be replayed, and whether it is the first call's.
    last: Option<(u64, bool)>,
    /// How many calls in a row have equalled the one before.
    repeats: u32,
    /// How often these shapes have lost their graph. Each time doubles the repeats that the next one needs.
    losses: u32,
    restarts: u32,
    interruptions: u32,
}

impl Stage {
    /// The stage of shapes that have lost so many graphs.
    pub(super) fn start(losses: u32) -> Self {
        Self::Tracing(Progress {
            losses,
            ..Progress::default()
        })
    }

    pub(super) fn losses(&self) -> u32 {
        match self {
            Self::Tracing(progress) => progress.losses,
            _ => 0,
        }
    }

    /// `has_room` is asked only when the shapes are ready for a graph.
    pub(super) fn way(&self, has_room: impl FnOnce() -> bool) -> Way {
        match self {
            Self::Tracing(Progress { calls: 0, .. }) => Way::First,
            Self::Tracing(progress) if progress.repeats < 1 << progress.losses.min(16) => {
                Way::Observed
            }
            Self::Tracing(_) if has_room() => Way::Guarded,
            Self::Tracing(_) | Self::Building => Way::Plain,
            Self::Refused(reason) => Way::Refused(reason.clone()),
        }
    }

    /// Moves on after a call that was run in this `way`. At `Building`, that call's trace is to be frozen.
    pub(super) fn advance(&mut self, way: &Way, seen: Seen) {
        if let Self::Tracing(progress) = self {
            match progress.advance(way, seen) {
                Ok(true) => *self = Self::Building,
                Ok(false) => {}
                // There may be room later.
                Err(NotGraphable::OutOfMemory) => *self = Self::start(progress.losses + 1),
                Err(reason) => *self = Self::Refused(reason),
            }
        }
    }
}

impl Progress {
    /// Gives whether this call's trace is to be frozen.
    fn advance(&mut self, way: &Way, seen: Seen) -> Result<bool, NotGraphable> {
        let is_first = self.calls == 0;
        self.calls = self.calls.saturating_add(1);
        match seen.obstacle {
            // A first call may build a mask or a workspace, and keep it. But a copy of an input would hide a write.
            Some(reason) if !is_first || reason == NotGraphable::WritesInput => return Err(reason),
            Some(_) => return Ok(false),
            None => {}
        }
        match self.last.replace((seen.digest, is_first)) {
            Some(_) if seen.has_lost_memory => {
                self.repeats = 0;
                self.restarts += 1;
            }
            Some((digest, _)) if digest == seen.digest => {
                self.repeats += 1;
                self.restarts = 0;
            }
            Some((_, was_first)) if !was_first => return Err(NotGraphable::Varies),
            _ => {}
        }
        let is_ready = *way == Way::Guarded && self.repeats > 0;
        self.interruptions += u32::from(is_ready && !seen.was_guarded);
        if self.restarts == MOST_RESTARTS {
            return Err(NotGraphable::Varies);
        }
        if self.interruptions == MOST_INTERRUPTIONS {
            return Err(NotGraphable::other(
                "other threads keep waiting for the whole GPU while it is traced",
            ));
        }
        Ok(is_ready && seen.was_guarded)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each letter is a call: `a` to `c` are traces, `k` keeps memory, `n` follows a free, and `i` is `a` with its guard
    /// interrupted. Gives the first letter of each call's way, and the last stage.
    fn run(losses: u32, calls: &str) -> (String, Stage) {
        let (mut stage, mut ways) = (Stage::start(losses), String::new());
        for call in calls.chars() {
            let way = stage.way(|| true);
            ways += &format!("{way:?}")[..1];
            let seen = Seen {
                digest: if "in".contains(call) { 'a' } else { call }.into(),
                obstacle: (call == 'k').then_some(NotGraphable::Grows { bytes: 1 }),
                has_lost_memory: call == 'n',
                was_guarded: way == Way::Guarded && call != 'i',
            };
            stage.advance(&way, seen);
        }
        (ways, stage)
    }

    #[test]
    fn only_the_first_call_may_differ() {
        for (calls, ways) in [
            ("aaa", "FOG"),
            ("kaaa", "FOOG"),
            ("baaa", "FOOG"),
            ("aaia", "FOGG"),
            ("bbnaa", "FOGOG"),
        ] {
            assert_eq!(run(0, calls), (ways.into(), Stage::Building), "{calls}");
        }
        for calls in ["abc", "aab", "abbc", "kab", "annnn"] {
            assert_eq!(
                run(0, calls).1,
                Stage::Refused(NotGraphable::Varies),
                "{calls}"
            );
        }
        assert_eq!(run(0, "kkaaa").0, "FORRR");
    }

    #[test]
    fn shapes_that_keep_losing_their_graph_wait_ever_longer() {
        assert_eq!(run(2, "aaaaaa"), ("FOOOOG".into(), Stage::Building));
    }

    #[test]
    fn with_no_room_or_while_another_thread_builds_no_log_is_kept() {
        assert_eq!(run(0, "aa").1.way(|| false), Way::Plain);
        assert_eq!(run(0, "aaaa").0, "FOGP");
    }
}
