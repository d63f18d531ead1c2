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
    /// just freed before this one is credited. Returns the time of the free if one of them has not answered.
    #[must_use]
    pub fn await_importers(self) -> Option<Duration> {
        let freed = now();
        self.importers_behind(freed).for_each(|slot| sys::ring(&slot.bell));
        while !self.importers_have_measured(freed) {
            if now() >= freed + PATIENCE {
                return Some(freed);
            }
            std::thread::sleep(POLL);
        }
        None
    }

    /// Whether every other process with an import has done so since `time`.
    pub fn importers_have_measured(self, time: Duration) -> bool {
        self.importers_behind(time).next().is_none()
    }

    fn importers_behind(self, time: Duration) -> impl Iterator<Item = &'static Slot> {
        self.ledger.live_slots().filter(move |slot| {
            !std::ptr::eq(*slot, self.slot)
                && Flags::from_bits(slot.blockers.load(Acquire)).has(Blocker::Imported)
                && slot.measured.get() < time
        })
    }
}
