//! What the agent does each time that it wakes.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use gpuslice_api::Bytes;
use gpuslice_ledger::{Blocker, Frees, Note, Outcome, Pending, Step, now};

use super::heap;
use crate::accounting::{Accounting, BACK_OFF};
use crate::backing::imports;
use crate::compute::Rosters;
use crate::driver::{UNGATED, cuda};
use crate::gate;
use crate::os::{self, duty};
use crate::residency::{park, pause, shrink, swap, sweep};

/// How often it looks for activity, the dead and a new grant.
const TICK: Duration = Duration::from_millis(50);
/// How often it looks while a dead process's charge is about to come back, or the pod owes memory.
const EAGER_TICK: Duration = Duration::from_millis(10);
/// How often a process with nothing on a card looks.
const SLOW_TICK: Duration = Duration::from_millis(250);
/// How often NVML is read while the driver may be taking memory by itself, and otherwise.
const BUSY_READINGS: Duration = Duration::from_millis(100);
const IDLE_READINGS: Duration = Duration::from_secs(2);
/// How often a process with nothing on a card checks that it still has a thread of its own.
const HEAD_COUNTS: Duration = Duration::from_secs(1);

/// Read from the environment at load time, before any thread could be changing it.
pub static IS_EXECUTOR: AtomicBool = AtomicBool::new(false);

/// The agent is to end.
pub static RETIRING: AtomicBool = AtomicBool::new(false);

struct Agent {
    accounting: &'static Accounting,
    activity: Option<u64>,
    last_active: Duration,
    last_reading: Duration,
    next_head_count: Duration,
    /// The order that the sweeper is carrying out, and what was held before.
    sweeping: Option<(Pending, Bytes)>,
    host: heap::Watch,
    rosters: Rosters,
}

pub fn run(accounting: &'static Accounting) {
    gate::register(true);
    accounting.slot.set_note(Note::Executor, IS_EXECUTOR.load(Relaxed));
    let mut agent = Agent {
        accounting,
        activity: gate::activity(),
        last_active: now(),
        last_reading: now(),
        next_head_count: now(),
        sweeping: None,
        host: heap::Watch::default(),
        rosters: Rosters::default(),
    };
    while !(RETIRING.load(Relaxed) || agent.is_left_alone()) {
        accounting.slot.attend(|| duty::unless_exiting(|| agent.round()).unwrap_or(SLOW_TICK));
    }
}

impl Agent {
    fn round(&mut self) -> Duration {
        let accounting = self.accounting;
        accounting.meter.start_if_wanted();
        accounting.pod.limits.catch_up(accounting.pod.ledger.grant_bell());
        accounting.pod.limits.follow_grant();
        accounting.confirm_refusal(BACK_OFF);
        self.note_activity();
        swap::tidy(accounting, now().saturating_sub(self.last_active));
        accounting.publish_blockers();
        self.note_driver_blockers();
        self.take_reading();
        accounting.end_handovers();
        self.host.look(accounting);
        self.rosters.follow(accounting);
        self.follow_orders();
        let owes = pause::if_owed(accounting);
        match (accounting.pod.ledger.reap() || owes, accounting.charged().is_zero()) {
            (true, _) => EAGER_TICK,
            (false, true) if now() > self.last_active + SLOW_TICK => SLOW_TICK,
            (false, _) => TICK,
        }
    }

    /// Whether the program's own threads have all ended, by `pthread_exit`. The process ends with this one.
    fn is_left_alone(&mut self) -> bool {
        if now() < self.next_head_count || !self.accounting.charged().is_zero() {
            return false;
        }
        self.next_head_count = now() + HEAD_COUNTS;
        let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
        status.contains("\nState:\tZ") && status.contains("\nThreads:\t2\n")
    }

    fn note_activity(&mut self) {
        let activity = gate::activity();
        if activity.is_none() || activity != self.activity {
            (self.activity, self.last_active) = (activity, now());
            self.accounting.slot.set_last_active(self.last_active);
            self.accounting.slot.set_blocker(Blocker::InFlight, false);
        }
    }

    fn take_reading(&mut self) {
        let slot = self.accounting.slot;
        let every = if self.last_active >= self.last_reading || imports::any() {
            BUSY_READINGS
        } else {
            IDLE_READINGS
        };
        // An import becomes this process's own, with no call, when its exporter lets go.
        if slot.blockers().has(Blocker::Imported) || now() >= self.last_reading + every {
            self.last_reading = now();
            self.accounting.read_stack_limits();
            self.accounting.measure_all();
            slot.set_measured(self.last_reading);
        }
    }

    /// The reasons against parking that lie in the driver, or in how it is reached.
    fn note_driver_blockers(&self) {
        let accounting = self.accounting;
        let uses_cuda = accounting.cards.iter().next().is_some();
        if uses_cuda && !cuda::checkpoint::exists() {
            accounting.slot.set_blocker(Blocker::OldDriver, true);
        }
        accounting.slot.set_blocker(Blocker::Ungated, UNGATED.load(Relaxed));
    }

    fn follow_orders(&mut self) {
        let accounting = self.accounting;
        if let Some((order, before)) = self.sweeping {
            let outcome = sweep::outcome();
            if outcome.is_none()
                && now() < order.given + accounting.pod.ledger.pacing().patience(order.order.step)
            {
                return;
            }
            self.sweeping = None;
            accounting.slot.set_note(Note::CachesStuck, outcome.is_none());
            self.reply(order, outcome.unwrap_or(Outcome::Failed), before);
        }
        let Some(order) = accounting.slot.pending() else { return };
        let before = self.held(order.order.step);
        let (activity, idle) = (self.activity, now().saturating_sub(self.last_active));
        // With no idle time asked for, it is enough that no call is in progress once the gate is closed.
        let still_idle = || order.order.if_idle.is_zero() || gate::activity() == activity;
        let is_idle = idle >= order.order.if_idle;
        let urgent = order.order.if_idle.is_zero();
        // A sweep is answered when it ends.
        let sweep = |job: fn(&Accounting, bool) -> Outcome| {
            (!(is_idle && sweep::begin(accounting, move |accounting| job(accounting, urgent))))
                .then_some(Outcome::Busy)
        };
        let outcome = match order.order.step {
            Step::Caches => sweep(sweep::empty_caches),
            Step::Models => sweep(|accounting, _| sweep::move_models(accounting)),
            Step::Trim => sweep(sweep::trim_host),
            Step::Shrink => {
                let all = is_idle.then(|| shrink::all(accounting, still_idle));
                all.filter(|outcome| *outcome != Outcome::Busy).or_else(|| Some(shrink::strays(accounting)))
            }
            Step::Swap => {
                let wanted = || swap::ordered(accounting, urgent);
                Some(if is_idle { swap::if_idle(accounting, still_idle, &wanted) } else { Outcome::Busy })
            }
            Step::Park => Some(if is_idle { park::if_idle(accounting, still_idle) } else { Outcome::Busy }),
        };
        let Some(outcome) = outcome else { return self.sweeping = Some((order, before)) };
        self.reply(order, outcome, before);
    }

    /// What `step` could lower.
    fn held(&self, step: Step) -> Bytes {
        if step.rule().frees == Frees::HostMemory { os::heap::resident() } else { self.accounting.charged() }
    }

    fn reply(&self, order: Pending, outcome: Outcome, before: Bytes) {
        let freed = if outcome == Outcome::Done { before - self.held(order.order.step) } else { Bytes::ZERO };
        self.accounting.slot.reply(order, outcome, freed);
    }
}
