//! What one process could give back. For caches that is an upper bound: only emptying one tells its size.

use std::time::Duration;

use gpuslice_api::Bytes;
use gpuslice_ledger::{Blocker, Idle, LADDER, Outcome, PARK_IDLE, Process, State, Step};

use super::Round;

/// The time for parking doubles with each park that was undone at once, up to this many times.
const MOST_DOUBLINGS: u32 = 6;
/// An agent gives up on a sweep at its first round after the deadline. Only a stopped one is later than this.
const TIME_TO_REPORT: Duration = Duration::from_millis(500);
/// An agent dates its process's last call by the round in which it notices that.
const TIME_TO_NOTICE: Duration = Duration::from_millis(50);

/// A swap is asked for again at once, for the waiter's next allocation, but only after this long if it did not work.
const AFTER_FAILURE: Duration = Duration::from_millis(100);

/// What `step` could free of what a process holds on `card`.
pub fn gain(process: &Process, card: usize, step: Step) -> Bytes {
    if step.rule().is_for(process.notes) { step.rule().gain(&process.on(card)) } else { Bytes::ZERO }
}

/// A stray context is shrunk while its process works on another card.
fn is_for_a_stray(process: &Process, card: usize, step: Step) -> bool {
    matches!(step.rule().idle, Idle::UnlessStray(_)) && process.is_stray_on(card)
}

impl Round<'_> {
    /// How long a process must be idle for `step`, in a shortage that `began` then. One that is only expected
    /// disturbs no busy process.
    pub(super) fn idle_needed(&self, process: &Process, step: Step, began: Option<Duration>) -> Duration {
        let backed_off = |least: Duration| least * 2u32.pow(process.restless.min(MOST_DOUBLINGS));
        let Some(began) = began else { return backed_off(PARK_IDLE) };
        match step.rule().idle {
            Idle::No => Duration::ZERO,
            Idle::UnlessStray(time) => time,
            // However restless the sleeper, the waiter must be served well before its deadline.
            Idle::AtLeast(least) if self.since(began) >= self.pacing.max_wait / 4 => least,
            Idle::AtLeast(least) => backed_off(least).min((self.pacing.max_wait / 4).max(least)),
        }
    }

    /// Whether nothing lasting stands in the way of `step`. A step that is not retried is taken once for a
    /// shortage that `began` then, or with none once since the process was active.
    pub(super) fn is_open_to(&self, process: &Process, step: Step, began: Option<Duration>) -> bool {
        let rule = step.rule();
        // A swap moves only what a waiter is short of. Ahead of demand, a park begins with one.
        self.pacing.reclaim >= rule.needs
            && (began.is_some() || step != Step::Swap)
            && !rule.is_blocked_for_long(process.blockers)
            && (rule.retry_after.is_some() || process.tried(step) <= began.unwrap_or(process.last_active))
    }

    /// Whether a process can be told to take `step` now. Only a try tells whether its work is still in flight.
    pub(super) fn is_ready_for(
        &self,
        process: &Process,
        card: usize,
        step: Step,
        began: Option<Duration>,
    ) -> bool {
        let idle = self.since(process.last_active) >= self.idle_needed(process, step, began);
        let rested = self.since(process.tried(step)) >= step.rule().retry_after.unwrap_or_default();
        self.is_available(process)
            && self.is_open_to(process, step, began)
            && (process.outcome == Some(Outcome::Done)
                || !step.rule().evicts()
                || self.since(process.tried(step)) >= AFTER_FAILURE)
            && !step.rule().is_blocked(process.blockers.without(Blocker::InFlight))
            && ((idle && (rested || process.tried(step) <= process.last_active))
                || (rested && is_for_a_stray(process, card, step)))
    }

    /// Whether a process has done nothing since the shortage `began`, and will soon be idle enough for `step`.
    pub(super) fn is_coming_to_rest(&self, process: &Process, step: Step, began: Option<Duration>) -> bool {
        let needed = self.idle_needed(process, step, began);
        began.is_some_and(|began| process.last_active <= began + TIME_TO_NOTICE)
            && self.since(process.last_active) < needed
            && needed <= PARK_IDLE
            && self.is_available(process)
            && self.is_open_to(process, step, began)
            && !step.rule().is_blocked(process.blockers)
    }

    /// The step that a process is taking, with its age, unless it is past its deadline.
    pub(super) fn step_underway(&self, process: &Process) -> Option<(Step, Duration)> {
        if process.state == Some(State::Parking) {
            // A checkpoint that has begun takes as long as it takes. A waiter may begin one with no order.
            let age = self.order_of(process).map_or(self.since(process.last_active), |(_, age)| age);
            return (age < self.pacing.longest_wait()).then_some((Step::Park, age));
        }
        let patience = |step| {
            let is_copying = process.state == Some(State::Swapping);
            if is_copying { self.pacing.longest_wait() } else { self.pacing.patience(step) }
        };
        self.order_of(process).filter(|(step, age)| *age < patience(*step) && process.want.is_none())
    }

    /// The most that a process could give for a shortage that `began` then, with nobody waiting for it to go idle.
    pub(super) fn offer_now(&self, process: &Process, card: usize, began: Duration) -> Bytes {
        if process.is_leaving() {
            return process.on(card).total;
        }
        let reachable = self.is_available(process) || self.step_underway(process).is_some();
        let possible = |step| {
            let unblocked = |blockers| !Step::rule(step).is_blocked(blockers);
            let ready = if is_for_a_stray(process, card, step) {
                unblocked(process.blockers.without(Blocker::InFlight))
            } else {
                unblocked(process.blockers)
                    && self.since(process.last_active) >= self.idle_needed(process, step, Some(began))
            };
            self.step_underway(process).is_some_and(|(open, _)| open == step)
                || (reachable && ready && self.is_open_to(process, step, Some(began)))
        };
        sum_of_steps(process, card, possible)
    }

    /// The most that it could give before the deadline. Only a `patient` waiter waits for it to go idle.
    pub(super) fn offer_later(
        &self,
        process: &Process,
        card: usize,
        began: Duration,
        patient: bool,
    ) -> Bytes {
        if process.inherited {
            // A data loader soon finds that its parent has gone.
            return if patient { process.on(card).total } else { Bytes::ZERO };
        }
        let is_silent = |(step, age)| age >= self.pacing.patience(step) + TIME_TO_REPORT;
        let stopped = process.want.is_none() && self.order_of(process).is_some_and(is_silent);
        let possible = |step: Step| {
            !stopped
                && self.is_open_to(process, step, Some(began))
                && (patient || step.rule().idle == Idle::No)
        };
        sum_of_steps(process, card, possible).max(self.offer_now(process, card, began))
    }
}

fn sum_of_steps(process: &Process, card: usize, possible: impl Fn(Step) -> bool) -> Bytes {
    let steps = LADDER.into_iter().filter(|step| possible(*step));
    steps.map(|step| gain(process, card, step)).sum::<Bytes>().min(process.on(card).total)
}
