//! Shrinking and parking this process, and waking it.
//!
//! The agent closes the gate, makes sure that nothing is in flight, and gives memory back. The gate stays
//! closed, and the program's next call wakes the process on its own thread.

mod park;
mod shrink;

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use gpuslice_api::Bytes;
use gpuslice_ledger::{Blocker, Outcome, State, now};

use crate::arch;
use crate::cuda::{Context, Stream};
use crate::gate::{self, ACTIVE_LANES, EVERY_LANE, Inside, Lane};
use crate::os::{self, lock};
use crate::process::Process;
use crate::status::{Failure, Result};

/// How long calls in progress get to finish once the gate is closed.
const DRAIN: Duration = Duration::from_millis(50);

/// Whoever holds this decides whether the gate is open.
#[derive(Default)]
pub struct Sleep {
    /// When the process was parked, if it is.
    parked: Option<Duration>,
    restless: u32,
}

impl Process {
    /// Runs `work` with `lanes` closed, if the process is idle and has no call or queued work in flight.
    fn while_quiet(
        &self,
        lanes: &[Lane],
        still_idle: impl Fn() -> bool,
        work: impl FnOnce(&mut Sleep) -> Outcome,
    ) -> Outcome {
        // A call that is in progress now would be waited for, with the program's next held up behind it.
        if gate::anyone_inside(ACTIVE_LANES) {
            self.seat.set_blocker(Blocker::InFlight, true);
            return Outcome::Busy;
        }
        self.while_closed(lanes, |sleep| {
            if !still_idle() {
                return Outcome::Busy;
            }
            let mut owners: Vec<Context> = {
                let books = self.books();
                books
                    .contexts
                    .iter()
                    .map(|entry| entry.context)
                    .chain(books.streams.values().copied())
                    .collect()
            };
            owners.sort_unstable_by_key(|context| context.0);
            owners.dedup();
            let in_flight = owners.into_iter().any(|context| self.has_queued_work(context));
            self.seat.set_blocker(Blocker::InFlight, in_flight);
            if in_flight { Outcome::Busy } else { work(sleep) }
        })
    }

    /// Runs `work` with `lanes` closed and nobody inside them, unless a capture is open.
    fn while_closed(&self, lanes: &[Lane], work: impl FnOnce(&mut Sleep) -> Outcome) -> Outcome {
        let Ok(mut sleep) = self.sleep.try_lock() else { return Outcome::Busy };
        if sleep.parked.is_some() {
            return Outcome::Done;
        }
        self.as_keeper(&mut sleep, |sleep| {
            gate::close(lanes);
            if self.sweeper.is_freeing() || !os::within(DRAIN, || !gate::anyone_inside(lanes)) {
                return Outcome::Busy;
            }
            // Even asking about a stream could break a capture.
            if self.captures.load(SeqCst) > 0 { Outcome::Blocked } else { work(sleep) }
        })
    }

    /// Runs `work` as the thread that may pass a closed gate, then opens what the new state allows.
    fn as_keeper<T>(&self, sleep: &mut Sleep, work: impl FnOnce(&mut Sleep) -> T) -> T {
        arch::local().keeper.set(true);
        let result = work(sleep);
        arch::local().keeper.set(false);
        let (shrunk, all) = {
            let books = self.books();
            (books.contexts.iter().filter(|entry| entry.shrunk_from.is_some()).count(), books.contexts.len())
        };
        let (state, open): (_, &[Lane]) = match shrunk {
            _ if sleep.parked.is_some() => (State::Parked, &[]),
            0 => (State::Running, EVERY_LANE),
            _ => (if shrunk == all { State::Shrunk } else { State::Running }, &[Lane::Light, Lane::Query]),
        };
        self.seat.set_state(state);
        gate::open(open);
        result
    }

    /// Whether a context, green ones included, has work that is not finished.
    fn has_queued_work(&self, context: Context) -> bool {
        let streams: Vec<Stream> = self
            .books()
            .streams
            .iter()
            .filter(|(_, owner)| **owner == context)
            .map(|(stream, _)| *stream)
            .collect();
        let any_busy = || Ok(Stream::LEGACY.is_busy() || streams.iter().any(|stream| stream.is_busy()));
        context.with(any_busy).unwrap_or(true)
    }

    /// Goes into a closed lane, by bringing back what the call needs. With no room by the deadline it
    /// returns out-of-memory, and the process stays as it was.
    #[cold]
    pub fn wake(&self, lane: Lane) -> Result<Inside> {
        let mut sleep = lock(&self.sleep);
        self.as_keeper(&mut sleep, |sleep| {
            if sleep.parked.is_some()
                || (lane == Lane::Work && self.cards().any(|card| self.needs_stacks_on(card)))
            {
                self.bring_back(sleep)?;
            }
            gate::try_enter(lane).ok_or(Failure::NOT_INITIALIZED)
        })
    }

    fn bring_back(&self, sleep: &mut Sleep) -> Result {
        let (mut rooms, mut with_stacks) = (Vec::new(), Vec::new());
        for card in self.cards() {
            let stacks = self.needs_stacks_on(card);
            let (held, away) = self.books().accounts.on(card.index, |account| {
                (account.total(), account.away() - if stacks { Bytes::ZERO } else { account.shrunk_by })
            });
            if sleep.parked.is_some() && !away.is_zero() {
                self.pod.ledger.record_arrival(card.index, away);
            }
            // A process that the driver had taken past the budget comes back as it was, or it never could.
            rooms.push(self.reserve(card, away.min(self.pod.budget(card.index) - held))?);
            with_stacks.push(stacks);
        }
        self.restore(sleep, &mut rooms)?;
        rooms
            .into_iter()
            .zip(with_stacks)
            .filter(|(_, stacks)| *stacks)
            .try_for_each(|(room, _)| self.unshrink(room))?;
        // A wake counts as activity even when a query caused it, or a poll would have it parked in a loop.
        drop(gate::try_enter(Lane::Work));
        self.seat.set_last_active(now());
        Ok(())
    }
}
