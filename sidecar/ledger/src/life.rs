//! Who is in a slot, as one word: a generation over a robust futex.
//!
//! The low half is 0 in a free slot, and then holds the thread id of the owner's agent. When that thread
//! ends, by exit, exec or any signal, the kernel replaces the id with `FUTEX_OWNER_DIED`. Unlike a file
//! lock, this is not inherited by a forked child and does not depend on a descriptor staying open.

use std::sync::atomic::Ordering::Acquire;

use crate::account::{self, Word};

const OWNER_DIED: u32 = 0x4000_0000;
/// Taken, but the kernel does not watch it yet. No thread has this id.
const CLAIMED: u32 = 0x3fff_ffff;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Free,
    Claimed,
    Alive,
    Dead,
}

/// A reading of a slot's word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Life(u64);

impl Life {
    fn new(generation: u32, futex: u32) -> Self {
        Self(u64::from(generation) << 32 | u64::from(futex))
    }

    pub fn read(word: &impl Word) -> Self {
        Self(word.load(Acquire))
    }

    pub fn generation(self) -> u32 {
        (self.0 >> 32) as u32
    }

    pub fn phase(self) -> Phase {
        match self.0 as u32 {
            0 => Phase::Free,
            CLAIMED => Phase::Claimed,
            futex if futex & OWNER_DIED != 0 => Phase::Dead,
            _ => Phase::Alive,
        }
    }

    fn change(self, word: &impl Word, next: Self) -> Option<Self> {
        word.replace(self.0, next.0).then_some(next)
    }

    /// Takes a slot that was read as free or claimed. The kernel is asked to watch only a slot that is
    /// already ours: thread ids repeat across pid namespaces, and our death must not mark another's.
    pub fn claim(self, word: &impl Word) -> Option<Self> {
        self.change(word, Self::new(self.generation().wrapping_add(1), CLAIMED))
    }

    /// Completes a claim, unless someone has taken it over.
    pub fn occupy(self, word: &impl Word, thread: u32) -> Option<Self> {
        self.change(word, Self::new(self.generation(), thread))
    }

    /// Frees a slot that was read as dead. Any number may do this at once, however late.
    pub fn reap<'a, W: Word + 'a>(self, word: &W, charges: impl Iterator<Item = &'a W>) {
        charges.for_each(|charge| account::clear(charge, self.generation()));
        self.change(word, Self::new(self.generation(), 0));
    }
}

#[cfg(test)]
mod tests {
    use gpuslice_api::Bytes;
    use loom::sync::Arc;
    use loom::sync::atomic::AtomicU64;
    use loom::thread;

    use super::*;

    #[test]
    fn two_claimants_never_both_hold_a_slot() {
        loom::model(|| {
            let word = Arc::new(AtomicU64::new(0));
            let join = |word: &AtomicU64, thread| {
                let life = Some(Life::read(word)).filter(|life| life.phase() != Phase::Alive);
                life?.claim(word)?.occupy(word, thread)
            };
            let other = thread::spawn({
                let word = word.clone();
                move || join(&word, 7)
            });
            let holders: Vec<_> = [join(&word, 8), other.join().unwrap()].into_iter().flatten().collect();
            assert_eq!(holders, [Life::read(&*word)]);
        });
    }

    #[test]
    fn a_late_reaper_leaves_the_next_owner_alone() {
        loom::model(|| {
            let dead = Life::new(1, OWNER_DIED);
            let slot = Arc::new((AtomicU64::new(dead.0), AtomicU64::new(account::tag(1, 99))));
            let late = thread::spawn({
                let slot = slot.clone();
                move || dead.reap(&slot.0, [&slot.1].into_iter())
            });
            dead.reap(&slot.0, [&slot.1].into_iter());
            let next = Life::read(&slot.0).claim(&slot.0).unwrap().occupy(&slot.0, 7).unwrap();
            account::set(&slot.1, next.generation(), Bytes::new(99));
            late.join().unwrap();
            assert_eq!((Life::read(&slot.0), account::charge(&slot.1)), (next, Bytes::new(99)));
        });
    }
}
