//! What a pod may use of a card just now, between what it has lent and what it has borrowed.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Bytes;

/// How long after a lease has ended a lender may count on having its memory back.
const RETURN_AFTER_LEASE: Duration = Duration::from_secs(2);

/// What the arbiter says about the memory that a pod lacks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Standing {
    /// It lacks none, or that is on its way.
    #[default]
    Served,
    /// It must wait for its turn.
    Queued,
    /// The same, and it must get under its allowance now, however busy it is.
    Paused,
    /// No turn would be enough, as the rest of the card is not for lending.
    Denied,
}

impl Standing {
    /// Every standing, in the order of their numbers.
    pub const ALL: [Self; 4] = [Self::Served, Self::Queued, Self::Paused, Self::Denied];
}

/// The arbiter's word to one pod about one card.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Allowance {
    /// What the pod may use until the lease ends.
    pub bytes: Bytes,
    /// The most that it may keep after that: its budget, and its part of what no pod is promised.
    pub firm: Bytes,
    /// When the lease ends, on the node's monotonic clock.
    #[serde(with = "crate::stored::milliseconds")]
    pub until: Duration,
    /// See [`Standing`].
    pub standing: Standing,
}

/// All that bounds a pod on one card.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Bounds {
    /// The budget: what it can count on.
    pub memory: Bytes,
    /// The most that it may use by borrowing, and the size of the card that its programs see.
    pub limit: Bytes,
    /// See [`Allowance`].
    pub allowance: Allowance,
}

impl Allowance {
    /// That of a pod which neither lends nor borrows.
    pub fn whole(memory: Bytes) -> Self {
        Self { bytes: memory, firm: memory, ..Self::default() }
    }

    /// That of a new pod whose budget may be in a borrower's hands.
    pub fn awaited(memory: Bytes, until: Duration) -> Self {
        Self { firm: memory, until, ..Self::default() }
    }
}

impl Bounds {
    /// What the pod may use at `now`.
    pub fn allowed(&self, now: Duration) -> Bytes {
        let Allowance { bytes, firm, until, .. } = self.allowance;
        if self.is_returned(now) {
            return self.memory;
        }
        bytes.min(if now < until { self.limit } else { firm.min(self.limit) })
    }

    /// The most that the arbiter can be asked for, by a request that may or may not borrow.
    pub fn reach(&self, now: Duration, borrows: bool) -> Bytes {
        if borrows { self.limit } else { self.memory.max(self.allowed(now)) }
    }

    /// What the pod's own ladder must fit its processes and their requests into. That is its reach, while the
    /// arbiter is finding the rest.
    pub fn room(&self, now: Duration, borrows: bool) -> Bytes {
        if self.standing(now) == Standing::Served { self.reach(now, borrows) } else { self.allowed(now) }
    }

    /// Whether the pod has lent or borrowed memory that goes back by itself unless the arbiter says otherwise.
    pub fn is_leased(&self) -> bool {
        !(self.memory..=self.allowance.firm).contains(&self.allowance.bytes)
    }

    /// Whether the arbiter has been silent for so long that every borrower has had to give this pod's memory back.
    pub fn is_returned(&self, now: Duration) -> bool {
        self.allowance.bytes < self.memory && now >= self.allowance.until + RETURN_AFTER_LEASE
    }

    /// The pod's standing at `now`. A borrower whose lease has ended is paused.
    pub fn standing(&self, now: Duration) -> Standing {
        match self.allowance.standing {
            _ if self.allowed(now) < self.allowance.bytes => Standing::Paused,
            _ if self.is_returned(now) => Standing::Served,
            standing => standing,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What a pod with 4 of at most 12 may use at each of these seconds, under a lease that ends at 10.
    fn allowed(bytes: u64, firm: u64) -> [(u64, bool); 3] {
        let (bytes, firm, until) = (Bytes::new(bytes), Bytes::new(firm), Duration::from_secs(10));
        let allowance = Allowance { bytes, firm, until, standing: Standing::Served };
        let bounds = Bounds { memory: Bytes::new(4), limit: Bytes::new(12), allowance };
        [9, 10, 12].map(Duration::from_secs).map(|now| (bounds.allowed(now).get(), bounds.is_returned(now)))
    }

    #[test]
    fn a_borrower_loses_leased_memory_before_its_lender_counts_on_it() {
        assert_eq!(allowed(10, 6), [(10, false), (6, false), (6, false)]);
        assert_eq!(allowed(1, 4), [(1, false), (1, false), (4, true)]);
        assert_eq!(allowed(16, 16), [(12, false); 3]);
    }
}
