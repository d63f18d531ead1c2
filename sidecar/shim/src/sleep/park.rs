//! Step 4 of the ladder: moving the whole process to host memory with the driver's checkpoint API, and back.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use gpuslice_api::Bytes;
use gpuslice_ledger::{Blocker, Kind, Outcome, State, now};

use super::Sleep;
use crate::cuda::checkpoint;
use crate::gate::EVERY_LANE;
use crate::process::{Card, Process};
use crate::room::Reservation;
use crate::status::{Failure, Result};
use crate::{host, lookup, os, probe};

/// A park that is undone this soon cost more than it gave.
const TOO_SOON: Duration = Duration::from_secs(2);
/// How often a wake looks at a card that is full.
const FULL_CARD_POLL: Duration = Duration::from_millis(50);

impl Process {
    pub fn park(&self, still_idle: impl Fn() -> bool) -> Outcome {
        self.while_quiet(EVERY_LANE, still_idle, |sleep| {
            if self.books().contexts.is_empty() {
                return Outcome::Done;
            }
            self.measure_all();
            self.publish_blockers();
            if holds_rdma() {
                self.seat.set_blocker(Blocker::Collectives, true);
            }
            let host_room = host::reserve(self.seat, self.charged());
            self.seat.set_blocker(Blocker::HostMemory, host_room.is_none());
            if !self.seat.blockers().is_empty() {
                return Outcome::Blocked;
            }
            self.seat.set_state(State::Parking);
            if let Err(failure) = save() {
                // A lock that timed out, or a host that is full, may go better next time.
                let passing = [Failure::NOT_READY, Failure::OUT_OF_MEMORY].contains(&failure);
                self.seat.set_blocker(Blocker::CheckpointFailed, !passing);
                return Outcome::Failed;
            }
            sleep.parked = Some(now());
            for card in self.cards() {
                self.enter(card.index, |books| {
                    books.accounts.on(card.index, |account| account.parked = true)
                });
            }
            Outcome::Done
        })
    }

    /// Publishes the reasons against parking that the books know of.
    pub fn publish_blockers(&self) {
        let books = self.books();
        let managed =
            books.managed_pools || books.accounts.iter().any(|account| !account.of(Kind::Managed).is_zero());
        for (blocker, applies) in [
            (Blocker::Capture, self.captures.load(SeqCst) > 0),
            (Blocker::Exported, books.exported_for_good || !books.exported.is_empty()),
            (
                Blocker::Imported,
                books.imported_for_good || !books.imported.is_empty() || books.mapped.has_imports(),
            ),
            (Blocker::Managed, managed),
        ] {
            self.seat.set_blocker(blocker, applies);
        }
        if lookup::NCCL_IN_USE.load(Relaxed) {
            self.seat.set_blocker(Blocker::Collectives, true);
        }
    }

    /// A restore that fails, as it does on a card that strangers have filled, fails for good. NVML blocks
    /// in a parked process, so another is asked. If none can say, room in the budget has to do.
    fn await_free_cards(&self) -> Result {
        let ledger = self.pod.ledger;
        let deadline = now() + ledger.pacing().max_wait;
        loop {
            let Some(free) = ledger.ask_free_on_cards(|| probe::gauge_in_a_new_process(self.pod)) else {
                return Ok(());
            };
            // Of several that wake together, each leaves room for those in earlier slots.
            let mut waking = ledger.snapshot(self.pod.uuids().count()).processes;
            waking
                .retain(|process| process.state == Some(State::Waking) && process.slot <= self.seat.index());
            let is_short = |card: &&Card| {
                let needed: Bytes = waking.iter().map(|process| process.on(card.index).away).sum();
                free.get(card.index).is_some_and(|free| *free < needed)
            };
            let Some(card) = self.cards().find(is_short) else { return Ok(()) };
            if now() >= deadline {
                ledger.count_refusal();
                os::say(format_args!(
                    "out of memory: this process stays parked, because programs outside its budget have filled device {}",
                    card.device.0
                ));
                return Err(Failure::OUT_OF_MEMORY);
            }
            std::thread::sleep(FULL_CARD_POLL);
        }
    }

    /// Brings a parked process back, into `rooms`.
    pub(super) fn restore(&self, sleep: &mut Sleep, rooms: &mut [Reservation]) -> Result {
        let Some(parked) = sleep.parked else { return Ok(()) };
        sleep.restless =
            if now().saturating_sub(parked) < TOO_SOON { sleep.restless.saturating_add(1) } else { 0 };
        self.seat.set_restless(sleep.restless);
        self.seat.set_state(State::Waking);
        self.await_free_cards()?;
        let began = now();
        checkpoint::restore().and_then(|()| checkpoint::unlock()).inspect_err(|failure| {
            os::say(format_args!(
                "the driver could not bring this process back onto its card (CUDA error {})",
                failure.code()
            ));
        })?;
        self.pod.ledger.count_wake(now().saturating_sub(began));
        for room in rooms {
            let card = room.card.index;
            let resident = self.books().accounts.on(card, |account| account.resident());
            room.spend(resident, |books| books.accounts.on(card, |account| account.parked = false));
        }
        sleep.parked = None;
        self.seat.ring_agent();
        Ok(())
    }
}

fn save() -> Result {
    checkpoint::lock()?;
    checkpoint::save().or_else(|failure| checkpoint::unlock().and(Err(failure)))
}

/// Whether a network card may be reading or writing this process's card memory, which no CUDA call shows.
fn holds_rdma() -> bool {
    let targets = std::fs::read_dir("/proc/self/fd")
        .into_iter()
        .flatten()
        .filter_map(|entry| entry.ok()?.path().read_link().ok());
    targets
        .into_iter()
        .any(|target| target.starts_with("/dev/infiniband") || target.starts_with("/dev/gdrdrv"))
}
