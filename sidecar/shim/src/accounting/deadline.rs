//! When a wait for room is over. It measures time without progress, and only while the process runs.

use std::time::Duration;

use gpuslice_ledger::Pacing;

/// A waiter looks far more often than this, so a longer gap means that it was stopped.
const LONGEST_STEP: Duration = Duration::from_millis(250);
/// After a stop, the others of its job get this long to show that they too are running again.
const RECOVERY: Duration = Duration::from_millis(500);

/// How long a waiter keeps memory that its pod must give back, if it cannot leave the card where it is.
const IN_THE_WAY: Duration = Duration::from_secs(5);

pub struct Deadline {
    pacing: Pacing,
    last_look: Duration,
    waited: Duration,
    without_progress: Duration,
    recovers_at: Duration,
    /// The time spent waiting for the arbiter, which has a bound of its own, and the part of it in another pod's way.
    for_arbiter: Duration,
    in_the_way: Duration,
    has_run_out: bool,
}

impl Deadline {
    pub fn new(pacing: Pacing, now: Duration) -> Self {
        let [waited, without_progress, recovers_at, for_arbiter, in_the_way] = [Duration::ZERO; 5];
        Self {
            pacing,
            last_look: now,
            waited,
            without_progress,
            recovers_at,
            for_arbiter,
            in_the_way,
            has_run_out: false,
        }
    }

    fn step(&mut self, now: Duration) -> Duration {
        let step = now.saturating_sub(std::mem::replace(&mut self.last_look, now));
        if step > LONGEST_STEP {
            self.recovers_at = now + RECOVERY;
        }
        step.min(LONGEST_STEP)
    }

    pub fn advance(&mut self, now: Duration, progress: bool) {
        let step = self.step(now);
        self.waited += step;
        self.without_progress = if progress { Duration::ZERO } else { self.without_progress + step };
    }

    /// Advances a wait that only the arbiter can end, and returns by how much.
    pub fn await_arbiter(&mut self, now: Duration, patience: Duration, is_in_the_way: bool) -> Duration {
        let step = self.step(now);
        self.for_arbiter += step;
        self.in_the_way = if is_in_the_way { self.in_the_way + step } else { Duration::ZERO };
        self.has_run_out = self.for_arbiter >= patience || self.in_the_way >= IN_THE_WAY;
        step
    }

    /// How long it has waited for the arbiter.
    pub fn for_arbiter(&self) -> Duration {
        self.for_arbiter
    }

    pub fn has_passed(&self) -> bool {
        self.has_run_out
            || self.without_progress >= self.pacing.max_wait
            || self.waited >= self.pacing.longest_wait()
    }

    /// Whether the process was stopped until just now.
    pub fn is_recovering(&self) -> bool {
        self.last_look < self.recovers_at
    }
}

#[cfg(test)]
mod tests {
    use gpuslice_api::Settings;

    use super::*;

    /// How many looks, `step` apart, a waiter takes under a `max-wait` of 10 s.
    fn looks(step: Duration, progress: impl Fn(u32) -> bool) -> Option<u32> {
        let mut deadline = Deadline::new(Pacing::from(&Settings::default()), Duration::ZERO);
        (1..10_000).find(|look| {
            deadline.advance(step * *look, progress(*look));
            deadline.has_passed()
        })
    }

    #[test]
    fn progress_starts_the_wait_again_up_to_an_overall_bound() {
        let tenth = Duration::from_millis(100);
        assert_eq!(looks(tenth, |_| false), Some(100));
        assert_eq!(looks(tenth, |look| look == 70), Some(170));
        assert_eq!(looks(tenth, |_| true), Some(600));
    }

    #[test]
    fn a_stop_counts_for_little_however_long_it_is() {
        assert_eq!(looks(Duration::from_secs(3600), |_| false), Some(40));
    }
}
