//! The rule that keeps a card's charges within its budget.
//!
//! There is no shared total, which a process killed between two writes would leave wrong. Each slot has
//! one word on each card, and the total is their sum. To grow, a process writes its word and then sums
//! again: of two that race for the last block, at least one sees the other and steps back.
//!
//! A word is the low 16 bits of its slot's generation over 48 bits of bytes, so that a reaper that was
//! stopped for a while cannot clear the charge of the slot's next owner.

use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU64, fence};

use gpuslice_api::Bytes;

const VALUE_BITS: u32 = 48;
const VALUE_MASK: u64 = (1 << VALUE_BITS) - 1;

/// The atomic operations that the ledger's rules use, so that loom can check the same code.
pub trait Word {
    fn load(&self, order: Ordering) -> u64;
    fn store(&self, value: u64, order: Ordering);
    fn replace(&self, old: u64, new: u64) -> bool;
    fn fence();
}

/// Implements [`Word`] for the standard atomic or for loom's.
macro_rules! word {
    ($atomic:ty, $fence:path) => {
        impl Word for $atomic {
            fn load(&self, order: Ordering) -> u64 {
                self.load(order)
            }
            fn store(&self, value: u64, order: Ordering) {
                self.store(value, order);
            }
            fn replace(&self, old: u64, new: u64) -> bool {
                self.compare_exchange(old, new, SeqCst, Relaxed).is_ok()
            }
            fn fence() {
                $fence(SeqCst);
            }
        }
    };
}
word!(AtomicU64, fence);
#[cfg(test)]
word!(loom::sync::atomic::AtomicU64, loom::sync::atomic::fence);

/// `value`, marked as belonging to `generation`.
pub fn tag(generation: u32, value: u64) -> u64 {
    u64::from(generation) << VALUE_BITS | value.min(VALUE_MASK)
}

/// The value in `word`, if it belongs to `generation`.
pub fn untag(generation: u32, word: u64) -> Option<u64> {
    (word & !VALUE_MASK == tag(generation, 0)).then_some(word & VALUE_MASK)
}

/// One slot's charge.
pub fn charge(word: &impl Word) -> Bytes {
    Bytes::new(word.load(Acquire) & VALUE_MASK)
}

/// The sum of a card's charges.
pub fn total<W: Word>(column: &[W]) -> Bytes {
    column.iter().map(charge).sum()
}

/// Sets a charge with no check: to lower it, or to own up to what the driver has already taken.
pub fn set(own: &impl Word, generation: u32, bytes: Bytes) {
    own.store(tag(generation, bytes.get()), Release);
}

/// Raises the charge in `own` to `bytes` if `total` then stays within `limit`, and returns that total.
/// Only the slot's owner calls this, one thread at a time.
pub fn grow<W: Word>(
    own: &W,
    generation: u32,
    bytes: Bytes,
    limit: Bytes,
    total: impl Fn() -> Bytes,
) -> Option<Bytes> {
    let before = charge(own);
    // Looking first means that a process stopped below has, but for a race, only room that it may have.
    if total() - before + bytes > limit {
        return None;
    }
    set(own, generation, bytes);
    W::fence();
    let after = total();
    if after > limit {
        set(own, generation, before);
        return None;
    }
    Some(after)
}

/// Clears the charge of a dead generation, and no other's.
pub fn clear(word: &impl Word, generation: u32) {
    let seen = word.load(Acquire);
    if untag(generation, seen).is_some_and(|bytes| bytes > 0) {
        word.replace(seen, 0);
    }
}

#[cfg(test)]
mod tests {
    use loom::sync::Arc;
    use loom::sync::atomic::AtomicU64;
    use loom::thread;

    use super::*;

    #[test]
    fn of_three_racing_for_room_for_two_at_most_two_pass() {
        let mut model = loom::model::Builder::new();
        model.preemption_bound = Some(2);
        model.check(|| {
            let column = Arc::new([0, 0, 0].map(AtomicU64::new));
            let ask = |column: &[AtomicU64; 3], slot: usize| {
                grow(&column[slot], 1, Bytes::new(5), Bytes::new(10), || total(column)).is_some()
            };
            assert!(ask(&column, 0));
            let other = thread::spawn({
                let column = column.clone();
                move || ask(&column, 1)
            });
            let passed = 1 + u64::from(ask(&column, 2)) + u64::from(other.join().unwrap());
            assert!(passed <= 2);
            assert_eq!(total(&column[..]), Bytes::new(5 * passed));
        });
    }

    #[test]
    fn room_that_is_freed_meanwhile_is_never_given_twice() {
        loom::model(|| {
            let column = Arc::new([tag(1, 10), 0].map(AtomicU64::new));
            let other = thread::spawn({
                let column = column.clone();
                move || {
                    set(&column[0], 1, Bytes::ZERO);
                    grow(&column[0], 1, Bytes::new(6), Bytes::new(10), || total(&column[..]));
                }
            });
            grow(&column[1], 1, Bytes::new(6), Bytes::new(10), || total(&column[..]));
            other.join().unwrap();
            assert!(total(&column[..]) <= Bytes::new(10));
        });
    }
}
