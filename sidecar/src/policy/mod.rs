//! The reclaim policy: a pure function from a snapshot of the ledger to orders and answers.
//!
//! For each card, `queue` decides which waiters are served now, and `ladder` finds the memory for them:
//! cheapest step first, longest idle first. `offer` says what one process could give.

mod ladder;
mod offer;
mod queue;
#[cfg(test)]
mod tests;

use std::time::Duration;

use gpuslice_api::{Bounds, Bytes, Reclaim, Standing};
use gpuslice_ledger::{Order, Pacing, Process, Snapshot, State, Step, Verdict};

use self::ladder::Demand;

/// Pressure is sustained when this many processes came onto a card within the window, and some are parked.
const SUSTAINED: usize = 3;
const PRESSURE_WINDOW: Duration = Duration::from_secs(5);
/// Room is then kept for as much as arrived within this time, which is about two parks long.
const LOOK_AHEAD: Duration = Duration::from_secs(2);
/// The least time between two sweeps of one process, unless someone new is waiting.
const SWEEP_REST: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Order { slot: usize, order: Order },
    Answer { slot: usize, ticket: u64, verdict: Verdict },
}

/// One run of the policy.
struct Round<'a> {
    snapshot: &'a Snapshot,
    now: Duration,
    pacing: Pacing,
    actions: Vec<Action>,
}

/// What to do now. `bounds` has one entry for each card of the grant.
pub fn decide(snapshot: &Snapshot, bounds: &[Bounds], pacing: Pacing) -> Vec<Action> {
    let mut round = Round { snapshot, now: snapshot.now, pacing, actions: Vec::new() };
    if pacing.reclaim != Reclaim::Off {
        for (card, bounds) in bounds.iter().enumerate() {
            let borrows = round.wants_on(card).all(|(_, want)| want.borrows);
            let budget = bounds.reach(snapshot.now, borrows);
            let mut demand = round.serve_queue(card, budget);
            match bounds.standing(snapshot.now) {
                Standing::Served => {}
                Standing::Queued | Standing::Denied => {
                    round.make_do(&mut demand, bounds.allowed(snapshot.now))
                }
                // The processes see to that themselves, and an order would only get in their way.
                Standing::Paused => continue,
            }
            if demand.shortfall.is_zero() {
                round.work_ahead(card, budget);
            } else {
                round.descend(&demand);
            }
        }
        round.sweep_the_idle();
    }
    round.actions
}

impl Round<'_> {
    fn since(&self, moment: Duration) -> Duration {
        self.now.saturating_sub(moment)
    }

    /// The order that a process has open or is about to get, with its age.
    fn order_of(&self, process: &Process) -> Option<(Step, Duration)> {
        let new = self.actions.iter().find_map(|action| match action {
            Action::Order { slot, order } if *slot == process.slot => Some((order.step, Duration::ZERO)),
            _ => None,
        });
        new.or(process.pending.map(|pending| (pending.order.step, self.since(pending.given))))
    }

    /// Whether it can be given an order now.
    fn is_available(&self, process: &Process) -> bool {
        process.takes_orders() && self.order_of(process).is_none()
    }

    fn order(&mut self, process: &Process, step: Step, if_idle: Duration) {
        self.actions.push(Action::Order { slot: process.slot, order: Order { step, if_idle } });
    }

    fn answer(&mut self, process: &Process, verdict: Verdict) {
        self.actions.extend(process.want.map(|want| Action::Answer {
            slot: process.slot,
            ticket: want.ticket,
            verdict,
        }));
    }

    /// Under sustained pressure, parks the idle before anyone has to wait for that.
    fn work_ahead(&mut self, card: usize, budget: Bytes) {
        let (snapshot, now) = (self.snapshot, self.now);
        let within = |window| {
            snapshot
                .arrivals
                .iter()
                .filter(move |arrival| arrival.card == card && now.saturating_sub(arrival.at) < window)
        };
        let is_parked = |process: &Process| matches!(process.state, Some(State::Parking | State::Parked));
        if within(PRESSURE_WINDOW).count() >= SUSTAINED && self.snapshot.processes.iter().any(is_parked) {
            let headroom = within(LOOK_AHEAD)
                .map(|arrival| arrival.bytes)
                .sum::<Bytes>()
                .min(Bytes::new(budget.get() / 2));
            let shortfall = self.snapshot.used(card) + headroom - budget;
            self.descend(&Demand { card, shortfall, began: None, retrying: Vec::new() });
        }
    }

    /// `idle-after`. It repeats, because dropping a tensor makes no CUDA call.
    fn sweep_the_idle(&mut self) {
        let idle_after = self.pacing.idle_after;
        for process in &self.snapshot.processes {
            let is_due = |step: &Step| {
                process.tried(*step) <= process.last_active
                    || self.since(process.tried(*step)) >= idle_after.max(SWEEP_REST)
            };
            let step =
                process.has_data().then_some(Step::Caches).into_iter().chain([Step::Trim]).find(is_due);
            if let Some(step) =
                step.filter(|_| self.is_available(process) && self.since(process.last_active) >= idle_after)
            {
                self.order(process, step, idle_after);
            }
        }
    }
}
