//! Moving the whole process to host memory with the driver's checkpoint API, and back.

use std::path::Path;

use gpuslice_api::Folder;
use gpuslice_ledger::{Blocker, Outcome, Step, now};

use super::quiet::while_quiet;
use super::{gauge, host, swap};
use crate::accounting::books::Event;
use crate::accounting::{Accounting, Reservation};
use crate::backing::{self, plain};
use crate::driver::cuda::checkpoint::{self, State};
use crate::driver::nvml;
use crate::driver::status::{Failure, Result};
use crate::driver::table::Lane;
use crate::os;

pub fn if_idle(accounting: &Accounting, still_idle: impl Fn() -> bool) -> Outcome {
    let slot = accounting.slot;
    while_quiet(accounting, Lane::ALL, still_idle, || {
        if accounting.books().contexts.is_empty() {
            return Outcome::Done;
        }
        plain::settle(accounting, true);
        swap::note_sharing(accounting);
        accounting.measure_all();
        accounting.publish_blockers();
        host::note_rdma(slot);
        if is_too_old_here() {
            slot.set_blocker(Blocker::OldDriver, true);
        }
        let host_room = host::reserve(slot, accounting.charged());
        slot.set_blocker(Blocker::HostMemory, host_room.is_none());
        if Step::Park.rule().is_blocked(slot.blockers()) {
            return Outcome::Blocked;
        }
        if swap::clear_for_park(accounting).is_err() {
            return Outcome::Failed;
        }
        // A swap makes reservations of its own.
        let _host_room =
            host_room.filter(|_| !backing::is_in_use()).or_else(|| host::reserve(slot, accounting.charged()));
        {
            // A thread of the program may be the one that parks. The agent must not be asking the driver then, as
            // it would be blocked until the wake, which needs its lock.
            let _nobody_reads = os::lock(&accounting.meter.reading);
            accounting.transition(Event::ParkBegan, |_| ());
        }
        let Err(failure) = checkpoint::lock().and_then(|()| checkpoint::save()) else {
            accounting.transition(Event::ParkEnded(now()), |_| ());
            return Outcome::Done;
        };
        let event = after_a_failure();
        // A lock that timed out, or a host that is full, may go better next time.
        let passing = [Failure::NOT_READY, Failure::OUT_OF_MEMORY].contains(&failure);
        slot.set_blocker(Blocker::CheckpointFailed, !passing || matches!(event, Event::Broke));
        if matches!(event, Event::Broke) {
            os::say(format_args!(
                "the driver failed while parking this process (CUDA error {}), which can no longer use its card; start it again",
                failure.code()
            ));
        }
        accounting.transition(event, |_| ());
        Outcome::Failed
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
    accounting.slot.ring_agent();
    Ok(())
}

fn restore(accounting: &Accounting) -> Result {
    gauge::await_free_cards(accounting)?;
    let began = now();
    checkpoint::restore().and_then(|()| checkpoint::unlock()).inspect_err(|failure| {
        // The driver has shut down, as the process is exiting, and would give any call the same answer.
        if *failure == Failure::DEINITIALIZED {
            return;
        }
        os::say(format_args!(
            "the driver could not bring this process back onto its card (CUDA error {})",
            failure.code()
        ));
    })?;
    accounting.pod.ledger.count_wake(now().saturating_sub(began));
    Ok(())
}

/// What a checkpoint that failed has done to the process, which only the driver's state tells.
fn after_a_failure() -> Event {
    match checkpoint::state() {
        Ok(State::Running) => Event::ParkFailed,
        Ok(State::Locked) => checkpoint::unlock().map_or(Event::Broke, |()| Event::ParkFailed),
        Ok(State::Checkpointed) => Event::ParkEnded(now()),
        Ok(State::Failed) => Event::Broke,
        // A driver that will not even say has refused the whole API. Unlocking does no harm.
        Err(_) => {
            let _ = checkpoint::unlock();
            Event::ParkFailed
        }
    }
}

/// Before branch 580, a checkpoint fails in a container that has only some of the machine's cards. A container
/// cannot tell whether it has them all.
fn is_too_old_here() -> bool {
    let in_container = || {
        let signs = [Folder::IN_POD, "/.dockerenv", "/run/.containerenv", "/run/secrets/kubernetes.io"];
        signs.into_iter().any(|sign| Path::new(sign).exists())
    };
    nvml::driver_branch().is_some_and(|branch| branch < 580) && in_container()
}
