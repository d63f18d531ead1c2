//! Handing a charge over. Shared memory that its owner frees lives on, and the driver counts it to an importer.

use std::sync::atomic::Ordering::Acquire;
use std::time::Duration;

use crate::layout::Slot;
use crate::{Blocker, Flags, OwnSlot, now, sys};

/// How long an importer gets to answer. It may be stopped.
const PATIENCE: Duration = Duration::from_millis(150);
const POLL: Duration = Duration::from_micros(200);

impl OwnSlot {
    /// Publishes that the charges include all that NVML showed at `time`.
    pub fn set_measured(self, time: Duration) {
        self.slot.measured.set(time);
    }

    /// Has every other process with an import measure itself, so that it is charged for what this one has
    /// just freed before this one is credited.
    pub fn await_importers(self) {
        let freed = now();
        let is_importer = |slot: &&Slot| {
            !std::ptr::eq(*slot, self.slot)
                && Flags::from_bits(slot.blockers.load(Acquire)).has(Blocker::Imported)
        };
        let behind =
            || self.ledger.live_slots().filter(is_importer).filter(|slot| slot.measured.get() < freed);
        behind().for_each(|slot| sys::ring(&slot.bell));
        while behind().next().is_some() && now() < freed + PATIENCE {
            std::thread::sleep(POLL);
        }
    }
}
