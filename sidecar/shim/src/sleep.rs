//! Shrinking and parking this process, and waking it.
//!
//! The agent closes the gate, makes sure that nothing is in flight, and gives memory back. The gate stays
//! closed, and the program's next call wakes the process on its own thread.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use gpuslice_api::Bytes;
use gpuslice_ledger::{Blocker, Kind, Outcome, State, now};

use crate::cuda::{self, Context, Stream, checkpoint};
use crate::gate::{self, ACTIVE_LANES, EVERY_LANE, Lane};
use crate::os::{self, lock};
use crate::process::{Card, Process};
use crate::room::Reservation;
use crate::status::{Failure, Result};
use crate::{arch, host, lookup, probe};

/// How long a monitor's query gets to finish once the gate is closed.
const QUERY_PATIENCE: Duration = Duration::from_millis(50);
/// A park that is undone this soon cost more than it gave.
const TOO_SOON: Duration = Duration::from_secs(2);
/// How often a wake looks at a card that is full.
const FULL_CARD_POLL: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct Sleep {
    /// The stack limit to put back in each context that is shrunk.
    stacks: Vec<(Context, Bytes)>,
    /// When the process was parked, if it is.
    parked: Option<Duration>,
    restless: u32,
}

impl Sleep {
    fn state(&self) -> State {
        match (self.parked, self.stacks.is_empty()) {
            (Some(_), _) => State::Parked,
            (None, false) => State::Shrunk,
            (None, true) => State::Running,
        }
    }
}

impl Process {
    /// Step 2: gives back the contexts' stack reservations.
    pub fn shrink(&self, still_idle: impl Fn() -> bool) -> Outcome {
        self.while_quiet(ACTIVE_LANES, still_idle, |sleep| {
            if sleep.state() != State::Running {
                return Outcome::Done;
            }
            let mut outcome = Outcome::Done;
            for card in self.cards() {
                self.measure(card);
                let resident = || self.books().accounts.on(card.index, |account| account.resident());
                let (before, contexts): (_, Vec<_>) =
                    (resident(), self.books().contexts_on(card.index).map(|entry| entry.context).collect());
                for context in contexts {
                    match context
                        .with(cuda::stack_limit)
                        .and_then(|limit| self.set_stack(context, Bytes::ZERO).map(|()| limit))
                    {
                        Ok(limit) => sleep.stacks.push((context, limit)),
                        Err(_) => outcome = Outcome::Failed,
                    }
                }
                self.measure(card);
                let freed = before - resident();
                self.enter(card.index, |books| {
                    books.accounts.on(card.index, |account| account.shrunk_by = freed)
                });
            }
            outcome
        })
    }

    fn set_stack(&self, context: Context, limit: Bytes) -> Result {
        context.with(|| cuda::set_stack_limit(limit))?;
        if let Some(entry) = self.books().context_mut(context) {
            entry.stack = limit;
        }
        Ok(())
    }

    /// Step 4: moves everything to host memory.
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

    /// Runs `work` with `lanes` closed, if no call is in progress in them and no work is queued.
    fn while_quiet(
        &self,
        lanes: &[Lane],
        still_idle: impl Fn() -> bool,
        work: impl FnOnce(&mut Sleep) -> Outcome,
    ) -> Outcome {
        let Ok(mut sleep) = self.sleep.try_lock() else { return Outcome::Busy };
        if sleep.parked.is_some() {
            return Outcome::Done;
        }
        self.as_keeper(&mut sleep, |sleep| {
            gate::close(lanes);
            if !still_idle() || self.sweeper.is_freeing() {
                return Outcome::Busy;
            }
            let out = !gate::anyone_inside(ACTIVE_LANES)
                && os::within(QUERY_PATIENCE, || !gate::anyone_inside(lanes));
            // Even asking about a stream could break a capture.
            if out && self.captures.load(SeqCst) > 0 {
                return Outcome::Blocked;
            }
            let quiet = out && !self.has_queued_work();
            self.seat.set_blocker(Blocker::InFlight, !quiet);
            if quiet { work(sleep) } else { Outcome::Busy }
        })
    }

    /// Runs `work` as the thread that may pass a closed gate, then opens what the new state allows.
    fn as_keeper<T>(&self, sleep: &mut Sleep, work: impl FnOnce(&mut Sleep) -> T) -> T {
        arch::local().keeper.set(true);
        let result = work(sleep);
        arch::local().keeper.set(false);
        self.seat.set_state(sleep.state());
        match sleep.state() {
            State::Running => gate::open(EVERY_LANE),
            State::Shrunk => gate::open(&[Lane::Light, Lane::Query]),
            _ => {}
        }
        result
    }

    fn has_queued_work(&self) -> bool {
        let (contexts, streams) = {
            let books = self.books();
            (books.contexts.clone(), books.streams.clone())
        };
        let any_busy = |context| {
            Stream::LEGACY.is_busy()
                || streams.iter().any(|(stream, owner)| *owner == context && stream.is_busy())
        };
        // A green context's streams are listed under no context of ours.
        let unlisted = |owner: &Context| contexts.iter().all(|entry| entry.context != *owner);
        contexts.iter().any(|entry| entry.context.with(|| Ok(any_busy(entry.context))).unwrap_or(true))
            || streams.iter().any(|(stream, owner)| unlisted(owner) && stream.is_busy())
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

    /// Opens `lane`, by bringing back all that the process gave up. With no room by the deadline it
    /// returns out-of-memory, and the process stays as it was.
    #[cold]
    pub fn wake(&self, lane: Lane) -> Result {
        let mut sleep = lock(&self.sleep);
        if !lane.is_closed() {
            return Ok(());
        }
        self.as_keeper(&mut sleep, |sleep| {
            let mut rooms = Vec::new();
            for card in self.cards() {
                let (held, away) =
                    self.books().accounts.on(card.index, |account| (account.total(), account.away()));
                if sleep.parked.is_some() && !away.is_zero() {
                    self.pod.ledger.record_arrival(card.index, away);
                }
                // A process that the driver had taken past the budget comes back as it was, or it never could.
                rooms.push(self.reserve(card, away.min(self.pod.budget(card.index) - held))?);
            }
            if let Some(parked) = sleep.parked {
                sleep.restless = if now().saturating_sub(parked) < TOO_SOON {
                    sleep.restless.saturating_add(1)
                } else {
                    0
                };
                self.seat.set_restless(sleep.restless);
                self.restore(&mut rooms)?;
                sleep.parked = None;
            }
            while let Some(&(context, limit)) = sleep.stacks.last() {
                self.set_stack(context, limit)?;
                sleep.stacks.pop();
            }
            for room in rooms {
                let card = room.card.index;
                room.commit(|books| {
                    books.accounts.on(card, |account| {
                        let stacks = std::mem::take(&mut account.shrunk_by);
                        account.presume(stacks);
                    });
                });
            }
            // A wake counts as activity even when a query caused it, or a poll would have it parked in a loop.
            drop(gate::try_enter(Lane::Work));
            self.seat.set_last_active(now());
            Ok(())
        })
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

    fn restore(&self, rooms: &mut [Reservation]) -> Result {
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
