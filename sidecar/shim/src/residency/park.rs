//! Moving the whole process to host memory with the driver's checkpoint API, and back.

use gpuslice_ledger::{Blocker, Outcome, Step, now};

use super::quiet::while_quiet;
use super::{gauge, host};
use crate::accounting::books::Event;
use crate::accounting::{Accounting, Reservation};
use crate::driver::cuda::checkpoint;
use crate::driver::status::{Failure, Result};
use crate::driver::table::Lane;
use crate::os;

pub fn if_idle(accounting: &Accounting, still_idle: impl Fn() -> bool) -> Outcome {
    let seat = accounting.seat;
    while_quiet(accounting, Lane::ALL, still_idle, || {
        if accounting.books().contexts.is_empty() {
            return Outcome::Done;
        }
        accounting.measure_all();
        accounting.publish_blockers();
        if holds_rdma() {
            seat.set_blocker(Blocker::Collectives, true);
        }
        let host_room = host::reserve(seat, accounting.charged());
        seat.set_blocker(Blocker::HostMemory, host_room.is_none());
        if Step::Park.rule().is_blocked(seat.blockers()) {
            return Outcome::Blocked;
        }
        accounting.transition(Event::ParkBegan, |_| ());
        if let Err(failure) = save() {
            // A lock that timed out, or a host that is full, may go better next time.
            let passing = [Failure::NOT_READY, Failure::OUT_OF_MEMORY].contains(&failure);
            seat.set_blocker(Blocker::CheckpointFailed, !passing);
            accounting.transition(Event::ParkFailed, |_| ());
            return Outcome::Failed;
        }
        accounting.transition(Event::ParkEnded(now()), |_| ());
        Outcome::Done
    })
}

/// Brings a parked process back, into `rooms`.
pub(super) fn undo(accounting: &Accounting, rooms: &mut [Reservation]) -> Result {
    accounting.transition(Event::WakeBegan(now()), |_| ());
    restore(accounting).inspect_err(|_| accounting.transition(Event::WakeFailed, |_| ()))?;
    accounting.transition(Event::WakeEnded, |books| {
        for room in rooms {
            let resident = books.accounts.on(room.card.index, |account| account.resident());
            room.release_in(books, resident);
        }
    });
    accounting.seat.ring_agent();
    Ok(())
}

fn restore(accounting: &Accounting) -> Result {
    gauge::await_free_cards(accounting)?;
    let began = now();
    checkpoint::restore().and_then(|()| checkpoint::unlock()).inspect_err(|failure| {
        os::say(format_args!(
            "the driver could not bring this process back onto its card (CUDA error {})",
            failure.code()
        ));
    })?;
    accounting.pod.ledger.count_wake(now().saturating_sub(began));
    Ok(())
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
