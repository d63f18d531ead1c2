//! What a process makes of its pod's allowance: what it may ask the arbiter for, and what it must give back.

use std::time::Duration;

use gpuslice_api::{Bytes, Standing};
use gpuslice_ledger::{Process, Step, Want, now};

use super::books::CardIndex;
use super::{Accounting, Card};
use crate::driver::status::{Failure, Result};
use crate::os::{cgroup, duty};

/// The longest wait for memory that the pod has lent. The arbiter ends a borrower that keeps it well before this.
const RETURN_PATIENCE: Duration = Duration::from_secs(300);

/// Why a request must stay within the pod's budget, whatever its limit.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Bar {
    Immovable,
    HostMemory,
}

impl Bar {
    pub fn cause(self) -> &'static str {
        match self {
            Self::Immovable => "memory that can be neither swapped nor parked cannot be borrowed",
            Self::HostMemory => "the container has too little host memory to swap out what it would borrow",
        }
    }
}

/// What a request is waiting for, when only the allowance is in its way.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Lack {
    /// The pod's own memory, which it has lent.
    Lent,
    Borrowed,
}

impl Lack {
    pub fn cause(self) -> &'static str {
        match self {
            Self::Lent => "memory that the pod had lent did not come back",
            Self::Borrowed => "there was none to borrow in time",
        }
    }
}

impl Accounting {
    /// Only what can leave the card again is borrowed.
    #[cold]
    pub fn bar_to_borrowing(&self, card: CardIndex, bytes: Bytes, is_swappable: bool) -> Option<Bar> {
        if !self.pod.limits.could_borrow() {
            return None;
        }
        let (memory, snapshot) = (self.pod.limits.bounds(card).memory, self.pod.ledger.snapshot(card + 1));
        let is_open = |step: Step| !step.rule().is_blocked_for_long(self.slot.blockers());
        let moves = is_open(Step::Park) || (is_swappable && is_open(Step::Swap));
        let fixed: Bytes = snapshot.processes.iter().map(|process| process.fixed(card)).sum();
        if fixed + if moves { Bytes::ZERO } else { bytes } > memory {
            return Some(Bar::Immovable);
        }
        // A park moves all of a process, and not only what it has borrowed.
        (!cgroup::has_room_for(snapshot.used(card) + bytes)).then_some(Bar::HostMemory)
    }

    /// Refuses managed memory unless the budget holds it, and all that it keeps on the card by forbidding a park.
    pub fn admit_managed(&self, card: &Card, bytes: Bytes) -> Result {
        if !self.pod.limits.could_borrow() || bytes.is_zero() {
            return Ok(());
        }
        let stays = |process: &Process| match process.slot == self.slot.index() {
            true => process.on(card.index).total - process.movable(card.index, &[Step::Shrink, Step::Swap]),
            false => process.fixed(card.index),
        };
        let staying: Bytes = self.pod.ledger.snapshot(card.index + 1).processes.iter().map(stays).sum();
        if staying + bytes <= self.pod.limits.bounds(card.index).memory {
            return Ok(());
        }
        self.refuse(card, bytes, false, Some(Bar::Immovable.cause()));
        Err(Failure::OUT_OF_MEMORY)
    }

    /// Whether the arbiter alone stands between the pod and `want`.
    pub(super) fn lack(&self, want: &Want) -> Option<Lack> {
        let (bounds, needed) =
            (self.pod.limits.bounds(want.card), self.pod.ledger.used(want.card) + want.bytes);
        let is_short = needed > self.pod.limits.on(want.card) && needed <= bounds.reach(now(), want.borrows);
        is_short.then_some(if needed <= bounds.memory { Lack::Lent } else { Lack::Borrowed })
    }

    /// How long a request waits for what it lacks. One that the program could do without is not worth a pause.
    pub(super) fn patience_for(&self, lack: Lack, want: &Want, is_wake: bool) -> Duration {
        let (limits, max_wait) = (&self.pod.limits, self.pod.ledger.pacing().max_wait);
        let is_hopeful = is_wake || limits.bounds(want.card).standing(now()) != Standing::Denied;
        match lack {
            Lack::Lent => RETURN_PATIENCE,
            Lack::Borrowed if want.patient && is_hopeful && !duty::is_exiting() => limits.max_pause(),
            Lack::Borrowed => limits.max_pause().min(max_wait),
        }
    }

    /// With no arbiter to see a borrower leave, the card itself is asked. If nobody can do that, the lease has to do.
    pub(super) fn is_really_free(&self, card: CardIndex, bytes: Bytes) -> bool {
        self.pod
            .ledger
            .ask_free_on_cards(|| ())
            .is_none_or(|free| free.get(card).is_none_or(|free| *free >= bytes))
    }

    /// What the pod is short of for its waiters, or holds beyond its allowance.
    pub fn shortfall(&self, card: CardIndex) -> Bytes {
        let ledger = self.pod.ledger;
        let room = self.pod.limits.bounds(card).room(now(), ledger.wants_borrow(card));
        ledger.used(card) + ledger.wanted_before(card, None) - room
    }

    /// What the pod must give back now, however busy it is.
    pub fn owed(&self, card: CardIndex) -> Bytes {
        let (bounds, now) = (self.pod.limits.bounds(card), now());
        if bounds.standing(now) == Standing::Paused {
            self.pod.ledger.used(card) - bounds.allowed(now)
        } else {
            Bytes::ZERO
        }
    }

    /// Whether the pod's debt waits for this process. It does not if this has given all that it can, and the others
    /// can pay the rest.
    pub(super) fn withholds(&self, card: CardIndex) -> bool {
        let owed = self.owed(card);
        if owed.is_zero() {
            return false;
        }
        let processes = self.pod.ledger.snapshot(card + 1).processes;
        let movable = |is_own: bool| -> Bytes {
            let chosen = processes.iter().filter(|process| (process.slot == self.slot.index()) == is_own);
            chosen.map(|process| process.movable_by_any_step(card)).sum()
        };
        !movable(true).is_zero() || movable(false) < owed
    }

    /// What a process that is waiting for a turn must make room for. The pod's smaller processes go on meanwhile,
    /// within its budget.
    pub fn owed_while_waiting(&self, card: CardIndex, size: Bytes) -> Bytes {
        let (bounds, now, ledger) = (self.pod.limits.bounds(card), now(), self.pod.ledger);
        if bounds.standing(now) == Standing::Served
            || size <= bounds.memory
            || ledger.wanted_before(card, None).is_zero()
        {
            return self.owed(card);
        }
        let small = |process: &Process| process.want.filter(|_| process.size(card) <= bounds.memory);
        let wanted: Bytes =
            ledger.snapshot(card + 1).processes.iter().filter_map(small).map(|want| want.bytes).sum();
        if wanted.is_zero() { self.owed(card) } else { ledger.used(card) + wanted - bounds.allowed(now) }
    }
}
