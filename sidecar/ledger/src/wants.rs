//! The queue of allocations and wakes that wait for room, first come first served.
//!
//! A want holds its place by a short lease, so one whose process is stopped soon blocks nobody.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::time::Duration;

use gpuslice_api::Bytes;

use crate::layout::{Slot, micros};
use crate::{Ledger, OwnSlot, State, now, sys};

const LEASE: Duration = Duration::from_millis(200);
const RETRIES: u32 = 1;
const PATIENT: u32 = 2;
const CAN_PARK: u32 = 4;
const BORROWS: u32 = 8;

/// A process's request for room.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Want {
    /// Its place in the queue; lower is earlier.
    pub ticket: u64,
    /// The card's index in the grant.
    pub card: usize,
    /// How much.
    pub bytes: Bytes,
    /// When it began to wait.
    pub since: Duration,
    /// The caller answers a refusal by emptying its own cache and asking again.
    pub retries: bool,
    /// It is worth waiting for a busy process to go idle.
    pub patient: bool,
    /// The process can be told to [park](Verdict::Park) while it waits.
    pub can_park: bool,
    /// It may take the pod past its budget, as the memory could leave the card again.
    pub borrows: bool,
}

/// The sidecar's answer to a want. Most get none: they take the room when it appears.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Stop waiting.
    Refuse = 1,
    /// Take room that is free now, ahead of the earlier wants.
    Pass = 2,
    /// Leave the card, and then wait for room to come back as well.
    Park = 3,
}

pub(crate) fn want_of(slot: &Slot, now: Duration) -> Option<Want> {
    let cell = &slot.want;
    let ticket = cell.ticket.load(Acquire);
    let flags = cell.flags.load(Acquire);
    let waiting = ticket != 0 && cell.lease.get() > now && verdict_on(slot, ticket) != Some(Verdict::Refuse);
    waiting.then(|| Want {
        ticket,
        card: cell.card.load(Acquire) as usize,
        bytes: cell.bytes.get(),
        since: cell.since.get(),
        retries: flags & RETRIES != 0,
        patient: flags & PATIENT != 0,
        can_park: flags & CAN_PARK != 0,
        borrows: flags & BORROWS != 0,
    })
}

fn verdict_on(slot: &Slot, ticket: u64) -> Option<Verdict> {
    let word = slot.want.verdict.load(Acquire);
    [Verdict::Refuse, Verdict::Pass, Verdict::Park]
        .into_iter()
        .find(|verdict| word == ticket << 2 | *verdict as u64)
}

impl Ledger {
    /// What is wanted on `card` ahead of `ticket`, or by anyone if there is no ticket.
    pub fn wanted_before(self, card: usize, ticket: Option<u64>) -> Bytes {
        let until = self.0.control.wanted_until.0.load(Acquire);
        if until == 0 { Bytes::ZERO } else { self.sum_wants(until, card, ticket.unwrap_or(u64::MAX)) }
    }

    #[cold]
    fn sum_wants(self, until: u64, card: usize, ticket: u64) -> Bytes {
        let now = now();
        if micros(now) > until {
            let _ = self.0.control.wanted_until.0.compare_exchange(until, 0, SeqCst, Relaxed);
        }
        let wants = self.live_slots().filter_map(|slot| want_of(slot, now));
        wants.filter(|want| want.card == card && want.ticket < ticket).map(|want| want.bytes).sum()
    }

    /// Whether all that is wanted on `card` may be borrowed.
    pub fn wants_borrow(self, card: usize) -> bool {
        let now = now();
        self.live_slots().filter_map(|slot| want_of(slot, now)).all(|want| want.card != card || want.borrows)
    }

    /// The ticket of the want that last got room.
    pub fn last_served(self) -> u64 {
        self.0.control.served.load(Acquire)
    }

    /// Wakes whoever waits, since there may be room now.
    pub(crate) fn announce_room(self) {
        if self.0.control.wanted_until.0.load(Acquire) != 0 {
            let waiting = self.live_slots().filter(|slot| slot.want.ticket.load(Acquire) != 0);
            waiting.for_each(|slot| sys::ring(&slot.want_bell));
        }
    }

    /// Answers the want that has `ticket`. A late answer is ignored, since tickets are not reused.
    pub fn answer(self, slot: usize, ticket: u64, verdict: Verdict) {
        let Some(slot) = self.0.slots.get(slot) else { return };
        if verdict_on(slot, ticket) != Some(verdict) {
            slot.want.verdict.store(ticket << 2 | verdict as u64, Release);
            sys::ring(&slot.want_bell);
        }
    }
}

impl OwnSlot {
    /// Joins the queue with `want`, whose ticket is ignored, and returns the ticket. A process has one
    /// want at a time.
    pub fn begin_want(self, want: Want) -> u64 {
        let cell = &self.slot.want;
        let ticket = self.ledger.0.control.last_ticket.fetch_add(1, SeqCst).wrapping_add(1);
        cell.card.store(want.card as u32, Relaxed);
        let flags = [
            (want.retries, RETRIES),
            (want.patient, PATIENT),
            (want.can_park, CAN_PARK),
            (want.borrows, BORROWS),
        ];
        cell.flags.store(flags.into_iter().map(|(applies, flag)| u32::from(applies) * flag).sum(), Relaxed);
        cell.bytes.set(want.bytes);
        cell.since.set(want.since);
        self.renew_want();
        cell.ticket.store(ticket, Release);
        self.ledger.ring_sidecar();
        ticket
    }

    /// Changes how much is wanted, keeping the place in the queue. The waiter then looks again at once.
    pub fn resize_want(self, bytes: Bytes) {
        self.slot.want.bytes.set(bytes);
        self.renew_want();
        sys::ring(&self.slot.want_bell);
    }

    /// Tells the later waiters that the queue is moving.
    pub fn note_served(self, ticket: u64) {
        self.ledger.0.control.served.store(ticket, Release);
    }

    /// Whether another process is on its way off the cards or back.
    pub fn another_is_moving(self) -> bool {
        let moving = [State::Parking, State::Waking, State::Swapping].map(|state| state as u32);
        self.ledger
            .live_slots()
            .any(|slot| !std::ptr::eq(slot, self.slot) && moving.contains(&slot.state.load(Acquire)))
    }

    fn renew_want(self) {
        let until = now() + LEASE;
        self.slot.want.lease.set(until);
        self.ledger.0.control.wanted_until.0.fetch_max(micros(until), SeqCst);
    }

    /// Calls `attempt` with the verdict so far until it returns something: whenever there is news, and
    /// every `poll` besides. Then leaves the queue.
    pub fn await_want<T>(
        self,
        ticket: u64,
        poll: Duration,
        mut attempt: impl FnMut(Option<Verdict>) -> Option<T>,
    ) -> T {
        loop {
            let heard = self.slot.want_bell.load(SeqCst);
            if let Some(result) = attempt(verdict_on(self.slot, ticket)) {
                self.slot.want.ticket.store(0, Release);
                self.ledger.announce_room();
                self.ledger.ring_sidecar();
                return result;
            }
            self.renew_want();
            sys::listen(&self.slot.want_bell, heard, poll);
        }
    }
}
