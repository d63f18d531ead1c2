//! Taking back a dead process's charges, once the driver has had time to free its memory.
//!
//! The kernel marks a slot early in a process's exit, and the driver frees at the end of it: 65 to 100 ms
//! later on an H100.

use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Duration;

use crate::heirs::Lock;
use crate::layout::Slot;
use crate::life::{Life, Phase};
use crate::stat::pid_namespace;
use crate::{Blocker, Flags, Ledger, Stat, account, now};

/// How long a dead process keeps its charges where its exit cannot be watched.
const GRACE: Duration = Duration::from_millis(150);
/// How long it keeps them while it can be seen to be still exiting.
const LONGEST_EXIT: Duration = Duration::from_secs(5);
/// How long a neighbour's word that it is still exiting holds.
const SIGHTING: Duration = Duration::from_millis(50);
/// Where its exit cannot be watched, a lock that lasts this long is taken to be a child's.
const SLOWEST_UNMAP: Duration = Duration::from_secs(1);

/// Where a dead process's memory is.
enum Remains {
    Freed,
    Leaving,
    /// A child that it forked keeps it on the card.
    Inherited,
}

impl Ledger {
    /// Frees the slots whose time has come. Returns whether any other's is about to.
    pub fn reap(self) -> bool {
        let mut leaving = false;
        for (index, (word, slot)) in
            self.0.lives.iter().zip(&self.0.slots).take(self.slots_used()).enumerate()
        {
            let life = Life::read(word);
            if life.phase() != Phase::Dead {
                continue;
            }
            let charges = || self.0.charges.iter().filter_map(|column| column.get(index));
            let is_charged = charges().any(|charge| !account::charge(charge).is_zero());
            let is_locked = || if is_charged { self.is_locked(index) } else { Some(false) };
            match remains(slot, life.generation(), is_locked) {
                Remains::Freed => life.reap(word, charges()),
                Remains::Leaving => leaving = true,
                Remains::Inherited => {}
            }
        }
        leaving
    }
}

fn remains(slot: &Slot, generation: u32, is_locked: impl FnOnce() -> Option<bool>) -> Remains {
    let now = now();
    let start_the_clock = || slot.died.store(account::tag(generation, now.as_millis() as u64), Release);
    let lock = Lock::of(slot, generation);
    let seen = account::untag(generation, slot.died.load(Acquire)).filter(|millis| *millis > 0);
    let dead_for = seen.map_or(Duration::ZERO, |millis| now.abs_diff(Duration::from_millis(millis)));
    if seen.is_none() {
        start_the_clock();
    }
    let exit = || {
        let neighbour = slot.generation.load(Acquire) == generation
            && pid_namespace().is_some_and(|own| own == slot.pid_namespace.load(Acquire));
        if neighbour { exit_of(slot.pid.load(Acquire)) } else { Exit::Unknown }
    };
    let freed_if = |freed| if freed { Remains::Freed } else { Remains::Leaving };
    match (lock, lock.map_or(Some(false), |_| is_locked())) {
        (Some(Lock::Inherited), Some(false)) => {
            // The driver frees at the end of the last heir's exit, which cannot be watched.
            start_the_clock();
            Lock::Inherited.change(Lock::Dropped, slot, generation);
            Remains::Leaving
        }
        (Some(Lock::Inherited), Some(true) | None) => Remains::Inherited,
        (Some(Lock::Dropped), _) => freed_if(dead_for >= GRACE),
        (Some(Lock::Taken), Some(true)) => {
            slot.seen_exiting.set(now);
            if dead_for >= SLOWEST_UNMAP || exit() == Exit::Complete {
                Lock::Taken.change(Lock::Inherited, slot, generation);
            }
            Remains::Leaving
        }
        (Some(Lock::Taken), None) => freed_if(dead_for >= LONGEST_EXIT),
        (Some(Lock::Taken), Some(false)) | (None, _) => {
            freed_if(dead_for >= LONGEST_EXIT || has_exited(slot, exit(), dead_for, now))
        }
    }
}

fn has_exited(slot: &Slot, exit: Exit, dead_for: Duration, now: Duration) -> bool {
    match exit {
        // Its importers need the grace to find out what they have inherited.
        Exit::Complete => {
            !Flags::from_bits(slot.blockers.load(Acquire)).has(Blocker::Exported) || dead_for >= GRACE
        }
        Exit::Underway => {
            // Tells the reapers in other containers, the sidecar among them.
            slot.seen_exiting.set(now);
            false
        }
        Exit::Unknown => dead_for >= GRACE && now.abs_diff(slot.seen_exiting.get()) >= SIGHTING,
    }
}

#[derive(Debug, PartialEq, Eq)]
enum Exit {
    Complete,
    Underway,
    /// It called exec, its pid is in use again, or `/proc` will not say.
    Unknown,
}

fn exit_of(pid: u32) -> Exit {
    match Stat::of(pid) {
        Ok(stat) => progress(stat),
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Exit::Complete,
        Err(_) => Exit::Unknown,
    }
}

fn progress(stat: Stat) -> Exit {
    match (stat.zombie && stat.threads <= 1, stat.exiting) {
        (true, _) => Exit::Complete,
        (false, true) => Exit::Underway,
        (false, false) => Exit::Unknown,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_exit_is_complete_only_when_its_last_thread_is() {
        let exit = |state, flags, threads| {
            let text = format!("7 (a) Z (b) {state} 1 7 7 0 -1 {flags} 0 0 0 0 0 0 0 0 20 0 {threads} 0 9");
            Stat::parse(&text).map(progress)
        };
        assert_eq!(exit("Z", 0x40_000c, 1), Some(Exit::Complete));
        assert_eq!(exit("Z", 0x40_000c, 3), Some(Exit::Underway));
        assert_eq!(exit("D", 0x40_0004, 1), Some(Exit::Underway));
        assert_eq!(exit("S", 0x40_0000, 1), Some(Exit::Unknown));
    }
}
