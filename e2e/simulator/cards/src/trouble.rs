//! What can be wrong with a card. Only NVML shows it: CUDA goes on working.

use std::sync::atomic::Ordering::SeqCst;

use crate::Card;
use crate::layout::{KEPT_XIDS, Trouble};

/// A card's lasting condition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Condition {
    /// Nothing is wrong.
    Healthy,
    /// It has fallen off the bus.
    Lost,
    /// The driver asks for a reset of it.
    ResetRequired,
    /// It is in MIG mode.
    Mig,
    /// It cannot tell its memory, as one that shares the host's cannot.
    NoMemoryQuery,
    /// Its compute mode allows one process.
    Exclusive,
}

impl Condition {
    /// Each with its name, in the order of their numbers.
    pub const NAMED: [(&str, Self); 6] = [
        ("healthy", Self::Healthy),
        ("lost", Self::Lost),
        ("reset-required", Self::ResetRequired),
        ("mig", Self::Mig),
        ("no-memory-query", Self::NoMemoryQuery),
        ("exclusive", Self::Exclusive),
    ];
}

impl Card {
    fn trouble(self) -> &'static Trouble {
        &self.layout.troubles[self.index]
    }

    /// Its condition now.
    pub fn condition(self) -> Condition {
        let number = self.trouble().condition.load(SeqCst) as usize;
        Condition::NAMED.get(number).map_or(Condition::Healthy, |(_, condition)| *condition)
    }

    /// Changes that.
    pub fn set_condition(self, condition: Condition) {
        self.trouble().condition.store(condition as u32, SeqCst);
    }

    /// Gives it another size, as if it had been replaced.
    pub fn resize(self, mib: u32) {
        self.trouble().resized_mib.store(mib, SeqCst);
    }

    /// How many requests it has had no room for.
    pub fn refusals(self) -> u32 {
        self.trouble().refusals.load(SeqCst)
    }

    /// Reports an Xid error to all who listen. Callers must take turns.
    pub fn raise_xid(self, xid: u32) {
        self.trouble().xids[self.xids_raised() as usize % KEPT_XIDS].store(xid, SeqCst);
        self.trouble().raised.fetch_add(1, SeqCst);
    }

    /// How many it has reported.
    pub fn xids_raised(self) -> u32 {
        self.trouble().raised.load(SeqCst)
    }

    /// The one with this number, counted from 0, if it has come.
    pub fn xid(self, number: u32) -> Option<u32> {
        (number < self.xids_raised()).then(|| self.trouble().xids[number as usize % KEPT_XIDS].load(SeqCst))
    }
}
