//! Forked children, which keep a dead process's card memory: they have its driver's files open.
//!
//! A process that starts CUDA locks one byte of the ledger's file, and keeps the lock by a mapping and not
//! by a descriptor. A child inherits that at `fork`, and drops it at `exec` or exit, as it does those files.

use std::fs::File;
use std::io::ErrorKind;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use crate::layout::Slot;
use crate::{Ledger, OwnSlot, account, sys};

/// What is known of a slot's lock. The numbers are part of the format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lock {
    Taken = 1,
    /// It has outlasted its process.
    Inherited = 2,
    /// The last heir has since let go.
    Dropped = 3,
}

impl Lock {
    pub fn of(slot: &Slot, generation: u32) -> Option<Self> {
        let number = account::untag(generation, slot.heirs.load(Acquire));
        [Self::Taken, Self::Inherited, Self::Dropped].into_iter().find(|lock| number == Some(*lock as u64))
    }

    /// Does nothing if the slot has passed to another generation.
    pub fn change(self, to: Self, slot: &Slot, generation: u32) {
        let [from, to] = [self, to].map(|lock| account::tag(generation, lock as u64));
        let _ = slot.heirs.compare_exchange(from, to, SeqCst, Relaxed);
    }
}

impl OwnSlot {
    /// Has this process's charges outlast it for as long as any child that it forks from now on.
    pub fn bequeath(self) -> std::io::Result<()> {
        sys::lock_until_exec(&File::open(&self.ledger.1.path)?, self.index())?;
        self.slot.heirs.store(account::tag(self.generation(), Lock::Taken as u64), Release);
        Ok(())
    }
}

impl Ledger {
    /// Whether anyone has the lock of the slot with this `index`, or `None` if this process cannot tell now.
    pub(crate) fn is_locked(self, index: usize) -> Option<bool> {
        match File::open(&self.1.path).and_then(|file| sys::is_locked(&file, index)) {
            Ok(locked) => Some(locked),
            Err(error) => (error.kind() == ErrorKind::NotFound).then_some(false),
        }
    }
}
