//! What a process does by itself for an allocation that does not fit: it empties its own caches first, and
//! leaves the card while it waits if its context is in another waiter's way.

use std::time::Duration;

use gpuslice_api::{Bytes, Reclaim};
use gpuslice_ledger::{Outcome, Step};

use super::{park, pause, quiet, sweep, wake};
use crate::accounting::{Accounting, Asker, Card, Reservation, Waited};
use crate::backing::plain;
use crate::driver::status::Result;
use crate::os::caller::Caller;
use crate::{gate, os};

/// How long a waiter that is told to leave the card tries to find its process still.
const STILLNESS: Duration = Duration::from_millis(200);

/// What the room is for. PyTorch's caching allocator asks for a block of either kind again after a refusal.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    SwappableBlock,
    /// One that only a park can move.
    Block,
    /// An array, a pool's growth, or what a context's limit takes.
    Other,
}

/// Reserves room for the program's data. The caller is inside the gate, and holds no lock of ours.
#[inline]
pub fn reserve<'a>(
    accounting: &'static Accounting,
    card: &'a Card,
    bytes: Bytes,
    purpose: Purpose,
) -> Result<Reservation<'a>> {
    accounting.try_reserve(card, bytes).map_or_else(|| make_room(accounting, card, bytes, purpose), Ok)
}

#[cold]
fn make_room<'a>(
    accounting: &'static Accounting,
    card: &'a Card,
    bytes: Bytes,
    purpose: Purpose,
) -> Result<Reservation<'a>> {
    let is_swappable = purpose == Purpose::SwappableBlock;
    plain::settle(accounting, false);
    if let Some(reservation) =
        accounting.try_afresh(card, bytes).or_else(|| accounting.try_to_borrow(card, bytes, is_swappable))
    {
        return Ok(reservation);
    }
    let caller = Caller::of_this_call();
    let has_data = accounting.books().accounts.on(card.index, |account| account.has_data());
    let is_programs = !gate::on_our_thread();
    let may_have_cache = has_data
        && is_programs
        && !accounting.books().has_captured
        && accounting.pod.ledger.pacing().reclaim >= Reclaim::Caches;
    // PyTorch's allocator has its lock held, so only a refusal can make it empty its cache.
    if may_have_cache && caller != Caller::PyTorch && bytes <= accounting.pod.limits.most(card.index) {
        sweep::empty_own_caches(accounting);
    }
    let retries = purpose != Purpose::Other && caller == Caller::PyTorch;
    let asker = Asker {
        retries,
        refuse_early: retries
            && may_have_cache
            && !Asker::is_retrying(bytes)
            && sweep::pytorch_would_retry(accounting),
        backs_off: caller == Caller::BacksOff,
        bar: accounting.bar_to_borrowing(card.index, bytes, is_swappable),
        can_park: is_programs,
        can_pause: is_programs,
        ..Asker::default()
    };
    let mut deadline = accounting.deadline();
    let mut waited = accounting.wait_for_room(card, bytes, asker, &mut deadline)?;
    loop {
        waited = match waited {
            Waited::Room(room) => return Ok(room),
            leave => step_aside(accounting, leave, || {
                wake::bring_back_with(accounting, card, bytes, asker.bar, &mut deadline)
            })?,
        };
    }
}

/// Takes the process off the card as it was told to, and then waits for room for its return and for more together.
fn step_aside<'a>(
    accounting: &'a Accounting,
    leave: Waited,
    come_back: impl FnOnce() -> Result<Waited<'a>>,
) -> Result<Waited<'a>> {
    let (absence, before) = (gate::step_out(), accounting.charged());
    if let Waited::Pause(size) = leave {
        pause::while_waiting(accounting, size);
    } else {
        os::within(STILLNESS, || park::if_idle(accounting, || true) != Outcome::Busy);
        accounting.pod.ledger.count_reclaim(Step::Park, before - accounting.charged());
    }
    let _move_lock = quiet::lock_moves();
    drop(absence);
    gate::bypassing(come_back)
}
