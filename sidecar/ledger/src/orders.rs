//! Orders to a process's agent, and its replies. A slot has one order open at a time.
//!
//! An order is one word: its number, then the least idle time in milliseconds, then the step. A reply is
//! that number over the outcome.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::time::Duration;

use gpuslice_api::Bytes;

use crate::layout::Slot;
use crate::{Ledger, Outcome, OwnSlot, Step, now, sys};

const MAX_IDLE_MILLIS: u64 = 0xff_ffff;

/// What a process is told to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Order {
    /// The step.
    pub step: Step,
    /// Do it only after this long without using a card. The process knows that better than the ledger.
    pub if_idle: Duration,
}

/// An order that has no reply yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pending {
    /// Its number in this slot.
    pub number: u32,
    /// What it says.
    pub order: Order,
    /// When it was given.
    pub given: Duration,
}

fn number(word: u64) -> u32 {
    (word >> 32) as u32
}

pub(crate) fn pending(slot: &Slot) -> Option<Pending> {
    let word = slot.order.load(Acquire);
    let step = Step::from_number(word & 0xff).filter(|_| number(word) != number(slot.reply.load(Acquire)))?;
    let order = Order { step, if_idle: Duration::from_millis(word >> 8 & MAX_IDLE_MILLIS) };
    Some(Pending { number: number(word), order, given: slot.ordered.get() })
}

impl Ledger {
    /// Gives an order and returns its number, unless the slot has one open.
    pub fn order(self, slot: usize, order: Order) -> Option<u32> {
        let slot = self.0.slots.get(slot)?;
        let last = slot.order.load(Acquire);
        if pending(slot).is_some() {
            return None;
        }
        let next = number(last).wrapping_add(1);
        let idle = (order.if_idle.as_millis() as u64).min(MAX_IDLE_MILLIS);
        slot.ordered.set(now());
        slot.order
            .compare_exchange(last, u64::from(next) << 32 | idle << 8 | order.step as u64, SeqCst, Relaxed)
            .ok()?;
        sys::ring(&slot.bell);
        Some(next)
    }
}

impl OwnSlot {
    /// The order that awaits this process's reply.
    pub fn pending(self) -> Option<Pending> {
        pending(self.slot)
    }

    /// Replies to an order, and counts what it freed.
    pub fn reply(self, to: Pending, outcome: Outcome, freed: Bytes) {
        self.ledger.count_reclaim(to.order.step, freed);
        if let Some(tried) = self.slot.tried.get(to.order.step as usize) {
            tried.set(now());
        }
        self.slot.reply.store(u64::from(to.number) << 32 | outcome as u64, Release);
        self.ledger.ring_sidecar();
    }

    /// Runs the agent's `round`, then sleeps for the time that it returns or until the agent is rung.
    pub fn attend(self, round: impl FnOnce() -> Duration) {
        let heard = self.slot.bell.load(SeqCst);
        sys::listen(&self.slot.bell, heard, round());
    }

    /// Starts the agent's next round now.
    pub fn ring_agent(self) {
        sys::ring(&self.slot.bell);
    }
}
