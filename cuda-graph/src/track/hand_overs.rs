//! When an event after each use is worth its cost.

/// An event recorded only when another stream asks for it also waits for later, unrelated work.
/// So after a hand-over, each use gets its own event, until hand-overs have clearly stopped.
#[derive(Default)]
pub(crate) struct HandOvers {
    uses_since: u32,
    credit: u32,
}

impl HandOvers {
    const LEAST: u32 = 16;
    const MOST: u32 = 4096;

    /// Another stream had to wait.
    pub(crate) fn crossed(&mut self) {
        let doubled = self.uses_since.saturating_mul(2);
        let wanted = doubled.clamp(Self::LEAST, Self::MOST);
        self.credit = self.credit.max(wanted);
        self.uses_since = 0;
    }

    /// Counts a use, and says whether to record an event after it.
    #[inline]
    pub(crate) fn used(&mut self) -> bool {
        self.uses_since = self.uses_since.saturating_add(1);
        let mark = self.credit > 0;
        self.credit -= u32::from(mark);
        mark
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn events_follow_hand_overs_and_then_stop() {
        let mut hand_overs = HandOvers::default();
        let marked =
            |hand_overs: &mut HandOvers, uses| (0..uses).filter(|_| hand_overs.used()).count();
        assert_eq!(marked(&mut hand_overs, 100), 0);
        hand_overs.crossed();
        assert_eq!(marked(&mut hand_overs, 100), 100);
        hand_overs.crossed();
        assert_eq!(marked(&mut hand_overs, 10_000), 200);
    }
}
