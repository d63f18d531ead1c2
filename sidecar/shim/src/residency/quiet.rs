//! Holding the process still.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use gpuslice_ledger::{Blocker, Outcome};

use crate::accounting::Accounting;
use crate::accounting::books::Place;
use crate::backing::plain;
use crate::driver::cuda::{Context, Relaxed, Stream};
use crate::driver::events::Event;
use crate::driver::table::Lane;
use crate::gate::{self, Reason};
use crate::os::{self, Leaked, lock};

/// How long calls in progress get to finish once the gate is closed.
const DRAIN: Duration = Duration::from_millis(50);

/// Held by the one thread that is moving the process's memory.
static MOVE_LOCK: Leaked<Mutex<()>> = Leaked::new();
/// A sweep is freeing card memory, which synchronizes the card and would break a capture.
pub static FREEING: AtomicBool = AtomicBool::new(false);

pub fn after_fork() {
    MOVE_LOCK.forget();
    FREEING.store(false, SeqCst);
}

/// Waits for whoever is moving the process's memory, and keeps others from doing so.
pub fn lock_moves() -> MutexGuard<'static, ()> {
    lock(MOVE_LOCK.get_or_default())
}

/// Runs `work` with `lanes` closed, if the process is idle and has no call or queued work in flight.
pub fn while_quiet(
    accounting: &Accounting,
    lanes: &[Lane],
    still_idle: impl Fn() -> bool,
    work: impl FnOnce() -> Outcome,
) -> Outcome {
    // A call that is in progress now would be waited for, with the program's next held up behind it.
    if gate::anyone_inside(Lane::ACTIVE) {
        accounting.slot.set_blocker(Blocker::InFlight, true);
        return Outcome::Busy;
    }
    while_closed(accounting, lanes, || {
        if !still_idle() {
            return Outcome::Busy;
        }
        let in_flight = has_queued_work(accounting, |_| true);
        accounting.slot.set_blocker(Blocker::InFlight, in_flight);
        if in_flight {
            return Outcome::Busy;
        }
        if std::mem::take(&mut accounting.books().has_unseen_work) {
            // After an error there is nothing left to wait for.
            let _ = plain::wait_for_work(accounting);
        }
        work()
    })
}

/// Runs `work` with `lanes` closed and nobody inside them, unless a capture is open.
pub fn while_closed(accounting: &Accounting, lanes: &[Lane], work: impl FnOnce() -> Outcome) -> Outcome {
    let Ok(_move_lock) = MOVE_LOCK.get_or_default().try_lock() else { return Outcome::Busy };
    let place = accounting.books().residency.place();
    match place {
        Place::Card => {}
        Place::Parking | Place::Parked | Place::Waking => return Outcome::Done,
        Place::Swapping | Place::Returning => return Outcome::Busy,
        Place::Lost => return Outcome::Blocked,
    }
    gate::close(Reason::Reclaim, lanes);
    let outcome = if FREEING.load(SeqCst) || !os::within(DRAIN, || !gate::anyone_inside(lanes)) {
        Outcome::Busy
    } else if !accounting.books().captures.is_empty() {
        // Even asking about a stream could break a capture.
        Outcome::Blocked
    } else {
        gate::bypassing(work)
    };
    gate::open(Reason::Reclaim);
    outcome
}

/// Whether a `chosen` context, green ones included, has work that is not finished.
pub fn has_queued_work(accounting: &Accounting, chosen: impl Fn(Context) -> bool) -> bool {
    let Ok(_none_ends) = accounting.handles.try_lock() else { return true };
    drop_passed_events(accounting);
    if accounting.books().last_events.iter().any(|(_, owner)| chosen(*owner)) {
        return true;
    }
    let streams: Vec<(Stream, Context)> = {
        let books = accounting.books();
        let legacy = books.contexts.iter().map(|entry| (Stream::LEGACY, entry.context));
        let made =
            books.streams.iter().flat_map(|(stream, owner)| [(*stream, *owner), (Stream::LEGACY, *owner)]);
        let mut all: Vec<_> = legacy.chain(made).filter(|(_, owner)| chosen(*owner)).collect();
        all.sort_unstable_by_key(|(stream, owner)| (owner.0, stream.0));
        all.dedup();
        all
    };
    streams.chunk_by(|one, next| one.1 == next.1).any(|streams| {
        let any_busy = || Ok(streams.iter().any(|(stream, _)| stream.is_busy()));
        streams.first().is_some_and(|(_, owner)| owner.with(any_busy).unwrap_or(true))
    })
}

/// Keeps the work of a stream in sight, which is about to be destroyed. The caller has the lock on the handles.
pub fn follow_to_its_end(accounting: &Accounting, stream: Stream, owner: Context) {
    let _relaxed = Relaxed::new();
    let is_capturing = stream.is_capturing();
    accounting.books().has_unseen_work |= is_capturing;
    if is_capturing || !stream.is_busy() {
        return;
    }
    drop_passed_events(accounting);
    let record = |event: Event| event.record(stream).map(|()| event).inspect_err(|_| event.destroy());
    if let Ok(event) = owner.with(|| Event::new(false).and_then(record)) {
        accounting.books().last_events.push((event, owner));
    }
}

fn drop_passed_events(accounting: &Accounting) {
    let mut events = std::mem::take(&mut accounting.books().last_events);
    let drop_if_passed = |event: Event| Ok(event.has_passed().then(|| event.destroy()));
    events.retain(|(event, owner)| owner.with(|| drop_if_passed(*event)) == Ok(None));
    accounting.books().last_events = events;
}
