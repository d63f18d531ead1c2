//! Moving the process's data to host memory by ourselves, and back. Its contexts stay on the card.

use std::time::Duration;

use gpuslice_api::Bytes;
use gpuslice_ledger::{Blocker, Outcome, Step, now};

use super::host;
use super::quiet::while_quiet;
use crate::accounting::books::{Event, PAGE};
use crate::accounting::{Accounting, Card, Reservation, TakePart};
use crate::backing::moving::{self, Batch, Pace};
use crate::backing::{self, exports, imports, plain};
use crate::driver::cuda::{Context, Relaxed};
use crate::driver::status::{Failure, Result};
use crate::driver::table::Lane;
use crate::os;

/// A waiter gets the room in steps of at most this.
const BATCH: Bytes = Bytes::mib(1024);
/// A waiter comes in by steps of at most this, which are short enough to keep its place in the queue.
const PART: Bytes = Bytes::mib(512);
/// How long an idle process with nothing swapped keeps its ring.
const RING_KEPT: Duration = Duration::from_secs(10);

/// It goes on for as long as more is `wanted`.
pub fn if_idle(
    accounting: &Accounting,
    still_idle: impl Fn() -> bool,
    wanted: &dyn Fn() -> Bytes,
) -> Outcome {
    while_quiet(accounting, Lane::ACTIVE, still_idle, || {
        settle(accounting);
        host::note_rdma(accounting.slot);
        if Step::Swap.rule().is_blocked(accounting.slot.blockers()) {
            return Outcome::Blocked;
        }
        go_out(accounting, wanted)
    })
}

/// Gives back what was freed in a stream. Nothing is in flight.
fn settle(accounting: &Accounting) -> Outcome {
    if plain::has_unsettled() {
        plain::settle(accounting, true);
        accounting.measure_all();
    }
    Outcome::Done
}

/// What an order takes: only as much as the pod is short, unless it is for `all`.
pub fn ordered(accounting: &Accounting, all: bool) -> Bytes {
    if all {
        BATCH
    } else {
        accounting.cards.sole().map_or(Bytes::ZERO, |card| accounting.shortfall(card.index))
    }
}

fn context(accounting: &Accounting) -> Option<Context> {
    accounting.books().contexts.first().map(|entry| entry.context)
}

/// Moves all that can move. The gate is closed, and nothing is in flight.
pub(super) fn all_out(accounting: &Accounting) -> Outcome {
    go_out(accounting, || BATCH)
}

fn go_out(accounting: &Accounting, wanted: impl Fn() -> Bytes) -> Outcome {
    let home = accounting.cards.sole().zip(context(accounting));
    let Some((card, context)) = home.filter(|_| !backing::movable().is_zero()) else {
        return Outcome::Done;
    };
    let (began, mut moved, mut outcome) = (now(), Bytes::ZERO, Outcome::Done);
    if moving::make_ring(accounting, card, context, backing::movable()).is_err() {
        return Outcome::Failed;
    }
    accounting.transition(Event::SwapBegan, |_| ());
    let mut most = BATCH;
    while let Some(batch) = Batch::to_go_out(wanted().min(most)) {
        let Some(_host_room) = host::reserve(accounting.slot, batch.bytes()) else {
            if most > PAGE {
                most = Bytes::new(most.get() / 2);
                continue;
            }
            accounting.slot.set_blocker(Blocker::HostMemory, true);
            outcome = Outcome::Blocked;
            break;
        };
        accounting.books().accounts.on(card.index, |account| account.begin_leaving(batch.bytes()));
        let result = batch.go_out(|kind, bytes| {
            moved += bytes;
            let movable = backing::movable();
            accounting.transition(Event::SwappedOut(bytes), |books| {
                books.accounts.on(card.index, |account| {
                    account.remove(kind, bytes);
                    account.swappable = movable;
                });
            });
        });
        accounting.books().accounts.on(card.index, |account| account.end_leaving(batch.bytes()));
        if result.is_err() {
            outcome = Outcome::Failed;
            break;
        }
    }
    accounting.transition(Event::SwapEnded(now()), |_| ());
    if !accounting.books().residency.is_swapped() {
        moving::drop_ring_if_slow();
    }
    accounting.pod.ledger.count_swap_out(moved, now().saturating_sub(began));
    // What left before a failure has been freed all the same.
    if moved.is_zero() { outcome } else { Outcome::Done }
}

/// Before a checkpoint, which is then quick, and possible for an importer.
pub(super) fn clear_for_park(accounting: &Accounting) -> Result {
    if !backing::is_in_use() {
        return Ok(());
    }
    all_out(accounting);
    moving::drop_ring();
    if !imports::any() {
        return Ok(());
    }
    accounting.transition(Event::ImportsUnmapped, |_| ());
    imports::unmap_all()
}

/// Brings it all back, into `room`. After a failure, what has not come back is still in host memory.
pub(super) fn undo(accounting: &Accounting, room: &mut Reservation) -> Result {
    let (began, _relaxed) = (begin_return(accounting, room.card)?, Relaxed::new());
    let result = imports::map_all(accounting.pod.ledger.pacing().max_wait).and_then(|()| {
        Batch::to_come_in().map_or(Ok(()), |all| come_in(accounting, &all, Pace::Full, room, began))
    });
    moving::drop_ring_if_slow();
    accounting.transition(if result.is_ok() { Event::ReturnEnded } else { Event::ReturnStopped }, |_| ());
    if result == Err(Failure::OUT_OF_MEMORY) {
        accounting.pod.ledger.count_refusal();
        os::say(format_args!(
            "out of memory: this process stays swapped, because programs outside its budget have filled its card"
        ));
    }
    result
}

/// Brings back some of what fits in `free`, while another process goes out. The gate stays closed.
pub(super) fn undo_part<'a>(accounting: &'a Accounting, free: Bytes, take: &mut TakePart<'_, 'a>) -> Result {
    let Some(part) = Batch::to_come_early(free.min(PART)) else { return Ok(()) };
    let mut room = take(part.bytes()).ok_or(Failure::OUT_OF_MEMORY)?;
    let (began, _relaxed) = (begin_return(accounting, room.card)?, Relaxed::new());
    let result = come_in(accounting, &part, Pace::BesideAnother, &mut room, began);
    accounting.transition(Event::ReturnStopped, |_| ());
    result
}

fn begin_return(accounting: &Accounting, card: &Card) -> Result<Duration> {
    let (began, all, _relaxed) = (now(), accounting.books().residency.swapped(), Relaxed::new());
    moving::make_ring(accounting, card, context(accounting).ok_or(Failure::ILLEGAL_STATE)?, all)?;
    accounting.transition(Event::ReturnBegan(began), |_| ());
    Ok(began)
}

fn come_in(
    accounting: &Accounting,
    batch: &Batch,
    pace: Pace,
    room: &mut Reservation,
    began: Duration,
) -> Result {
    batch.come_in(pace, |kind, bytes| {
        let movable = backing::movable();
        accounting.transition(Event::SwappedIn(bytes), |books| {
            room.release_in(books, bytes);
            books.accounts.on(room.card.index, |account| {
                account.add(kind, bytes);
                account.swappable = movable;
            });
        });
    })?;
    accounting.pod.ledger.count_swap_in(batch.bytes(), now().saturating_sub(began));
    Ok(())
}

/// Publishes what a swap could take, after a change to that.
pub fn note_movable(accounting: &Accounting) {
    if let Some(card) = accounting.cards.sole().filter(|_| backing::is_in_use()) {
        let movable = backing::movable();
        accounting
            .enter(card.index, |books| books.accounts.on(card.index, |account| account.swappable = movable));
    }
}

/// The agent's regular look at a process that has been `idle` for so long. It gives back what was freed in a
/// stream and a ring that is not needed, and follows the owners and importers.
pub fn tidy(accounting: &Accounting, idle: Duration) {
    if !backing::is_in_use() {
        return;
    }
    if plain::has_unsettled() {
        while_quiet(accounting, Lane::ACTIVE, || true, || settle(accounting));
    }
    if idle >= RING_KEPT && !accounting.books().residency.is_swapped() && moving::has_unused_ring() {
        let drop_ring = || {
            moving::drop_ring();
            Outcome::Done
        };
        while_quiet(accounting, Lane::ACTIVE, || true, drop_ring);
    }
    imports::catch_up();
    note_sharing(accounting);
    note_movable(accounting);
}

/// Memory that is kept for importers, and imports whose owners have ended, keep the process on the card.
pub fn note_sharing(accounting: &Accounting) {
    let (still_imported, orphans) = (exports::still_imported(), imports::orphans());
    let mut books = accounting.books();
    let has_shrunk = std::mem::replace(&mut books.still_imported, still_imported) > still_imported;
    if books.residency.has_imports_mapped() {
        books.imported.extend(orphans.into_iter().map(|address| (address, 1)));
    }
    drop(books);
    if has_shrunk {
        accounting.measure_all();
    }
}
