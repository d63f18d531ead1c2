//! Time slices: the processes that have work on a card get equal parts of its time.
//!
//! Each says when its work began and when it expects it to end, and works out its own part from what the others say.

use std::sync::atomic::Ordering::SeqCst;

use crate::{Card, Member, life};

impl Member {
    /// Says that this process has work on `card` from one time until another.
    pub fn set_work(&self, card: Card, since: u64, until: u64) {
        let [start, end] = &self.layout.accounts[card.index].work[self.slot];
        start.store(since, SeqCst);
        end.store(until, SeqCst);
    }

    /// The times from and until which each other process has work on `card`.
    pub fn rivals(&self, card: Card) -> Vec<[u64; 2]> {
        let work =
            |slot: usize| self.layout.accounts[card.index].work[slot].each_ref().map(|at| at.load(SeqCst));
        life::living(self.layout).filter(|slot| *slot != self.slot).map(work).collect()
    }
}
