//! Taking a busy process off its card, because its pod holds memory that it must give back.
//!
//! The process's next calls are held until its queued work has ended. It then takes the ladder's steps as an idle
//! one would, and its next call waits for room. It needs no sidecar.

use std::sync::Mutex;
use std::time::Duration;

use gpuslice_api::Bytes;
use gpuslice_ledger::{Outcome, Process, SHRINK_IDLE, Step, now};

use super::{hold, park, shrink, swap, sweep};
use crate::accounting::Accounting;
use crate::accounting::books::CardIndex;
use crate::os::{self, Leaked, lock};

/// Only a pod with one card borrows.
const CARD: CardIndex = 0;
/// How long queued work gets to end, in one try after another. A kernel may be waiting for a launch that is held, so
/// the first tries are short. A program refills its queue between two, so the last takes most of the time that an owner waits.
const PATIENCE_MS: [u64; 3] = [500, 1500, 17_000];
/// How long the process runs after a failure.
const REST: Duration = Duration::from_millis(20);
/// How long the pod's idle and large processes get to go first.
const HEAD_START: Duration = Duration::from_millis(500);
/// How long emptying the caches is waited for. It may be all that is needed.
const SWEEP_PATIENCE: Duration = Duration::from_millis(250);

#[derive(Default)]
struct Attempts {
    /// When the pod was first seen to owe memory.
    since: Option<Duration>,
    has_swept: bool,
    failures: usize,
    next: Duration,
}

static ATTEMPTS: Leaked<Mutex<Attempts>> = Leaked::new();

pub fn after_fork() {
    ATTEMPTS.forget();
}

/// The agent's look. Returns whether the pod still owes memory.
pub fn if_owed(accounting: &'static Accounting) -> bool {
    let Ok(mut attempts) = ATTEMPTS.get_or_default().try_lock() else { return true };
    let owed = || accounting.owed(CARD);
    if owed().is_zero() || accounting.charged().is_zero() {
        *attempts = Attempts::default();
        return false;
    }
    let since = *attempts.since.get_or_insert_with(now);
    if now() < attempts.next || (now() < since + HEAD_START && has_a_better_sibling(accounting)) {
        return true;
    }
    let is_running = !accounting.books().residency.is_swapped() && !is_waiting(accounting);
    if !std::mem::replace(&mut attempts.has_swept, true) && is_running {
        sweep::empty_within(accounting, SWEEP_PATIENCE);
    }
    attempts.leave(accounting, owed);
    true
}

/// For a thread that is waiting for the process to have `size` on the card, and has stepped out of the gate.
pub(super) fn while_waiting(accounting: &Accounting, size: Bytes) {
    let mut attempts = lock(ATTEMPTS.get_or_default());
    attempts.leave(accounting, || accounting.owed_while_waiting(CARD, size));
}

fn is_waiting(accounting: &Accounting) -> bool {
    let processes = accounting.pod.ledger.snapshot(CARD + 1).processes;
    processes.iter().any(|process| process.slot == accounting.slot.index() && process.want.is_some())
}

/// Whether another of the pod's processes loses less by leaving: it is idle, or too large for the budget anyway.
fn has_a_better_sibling(accounting: &Accounting) -> bool {
    let (snapshot, memory) =
        (accounting.pod.ledger.snapshot(CARD + 1), accounting.pod.limits.bounds(CARD).memory);
    let rank = |process: &Process| {
        (snapshot.now.saturating_sub(process.last_active) >= SHRINK_IDLE, process.size(CARD) > memory)
    };
    let mut processes = snapshot.processes.iter();
    let own = processes.clone().find(|process| process.slot == accounting.slot.index()).map(rank);
    processes.any(|other| {
        other.state.is_some() && !other.movable_by_any_step(CARD).is_zero() && Some(rank(other)) > own
    })
}

impl Attempts {
    fn leave(&mut self, accounting: &Accounting, owed: impl Fn() -> Bytes) {
        let patience =
            Duration::from_millis(PATIENCE_MS.get(self.failures % PATIENCE_MS.len()).copied().unwrap_or(0));
        let until = now() + patience;
        let take = |step: Step| {
            let (before, mut outcome) = (accounting.charged(), Outcome::Done);
            let rule = step.rule();
            if owed().is_zero() || before.is_zero() || rule.is_blocked_for_long(accounting.slot.blockers()) {
                return outcome;
            }
            os::within(until.saturating_sub(now()), || {
                outcome = match step {
                    Step::Swap => swap::if_idle(accounting, || true, &owed),
                    Step::Park => park::if_idle(accounting, || true),
                    _ => shrink::all(accounting, || true),
                };
                outcome != Outcome::Busy || owed().is_zero()
            });
            accounting.pod.ledger.count_reclaim(step, before - accounting.charged());
            outcome
        };
        let mut steps = [Step::Swap, Step::Shrink, Step::Park].into_iter();
        let is_stuck = hold::for_a_pause(patience, || steps.any(|step| take(step) == Outcome::Busy));
        self.failures = if is_stuck { self.failures + 1 } else { 0 };
        self.next = now() + REST;
        accounting.pod.ring_arbiter(CARD);
    }
}
