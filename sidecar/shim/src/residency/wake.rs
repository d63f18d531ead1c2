//! Going through the gate, and bringing back what a call needs when it is closed.

use gpuslice_api::Bytes;
use gpuslice_ledger::{Step, now};

use super::{hold, park, pause, quiet, shrink, swap};
use crate::accounting::books::Place;
use crate::accounting::{self, Accounting, Asker, Bar, Card, Deadline, FillPart, Reservation, Waited};
use crate::driver::status::{Failure, Result};
use crate::driver::table::Lane;
use crate::gate::{self, Inside, Reason};

/// Goes in, waking the process first if the lane is closed. With no room by the deadline it returns
/// out-of-memory, and the process stays as it was.
#[inline]
pub fn enter(lane: Lane) -> Result<Inside> {
    gate::try_enter(lane).map_or_else(|| enter_closed(lane), Ok)
}

/// For a hook that has yet to call the driver. It waits outside the gate, or the process could not be moved meanwhile.
#[cold]
pub fn wake_within_a_call() -> Result {
    let absence = gate::step_out();
    let _until_it_is_back_in = enter(Lane::Work)?;
    drop(absence);
    Ok(())
}

#[cold]
fn enter_closed(lane: Lane) -> Result<Inside> {
    let accounting = accounting::get().filter(|_| !lane.is_closed_for(Reason::Fork));
    let accounting = accounting.ok_or(Failure::NOT_INITIALIZED)?;
    let mut deadline = None;
    loop {
        hold::sit_out(lane);
        let move_lock = quiet::lock_moves();
        let entered = gate::bypassing(|| {
            let needs_stacks =
                || accounting.cards.iter().any(|card| shrink::is_needed_back(accounting, card));
            let is_away = {
                let residency = &accounting.books().residency;
                residency.place() != Place::Card || (residency.is_swapped() && Lane::ACTIVE.contains(&lane))
            };
            if is_away || (Lane::NEEDING_STACKS.contains(&lane) && needs_stacks()) {
                let deadline = deadline.get_or_insert_with(|| accounting.deadline());
                if let Back::Paused(size) = bring_back(accounting, &|_| Bytes::ZERO, None, true, deadline)? {
                    return Ok(Err(size));
                }
            }
            gate::try_enter(lane).map(Ok).ok_or(Failure::NOT_INITIALIZED)
        })?;
        drop(move_lock);
        match entered {
            // That bypassed any closed gate, and a hold may have begun meanwhile.
            Ok(_) if hold::applies_to(lane) => {}
            Ok(inside) => return Ok(inside),
            Err(size) => pause::while_waiting(accounting, size),
        }
    }
}

/// Brings the process back only together with room for `bytes` more on `card`, which it returns. The `bar`
/// is that of those bytes alone: what is away has shown that it can leave, and has its host memory.
pub(super) fn bring_back_with<'a>(
    accounting: &'a Accounting,
    card: &Card,
    bytes: Bytes,
    bar: Option<Bar>,
    deadline: &mut Deadline,
) -> Result<Waited<'a>> {
    let extra = |other: &Card| if other.index == card.index { bytes } else { Bytes::ZERO };
    match bring_back(accounting, &extra, bar, false, deadline)? {
        Back::Paused(size) => Ok(Waited::Pause(size)),
        Back::With(rooms) => rooms
            .into_iter()
            .find(|room| room.card.index == card.index)
            .map(Waited::Room)
            .ok_or(Failure::OUT_OF_MEMORY),
    }
}

enum Back<'a> {
    /// What is left of the room on each card, which is the extra that was asked for.
    With(Vec<Reservation<'a>>),
    /// The process must first let go of more, while it waits to have this much.
    Paused(Bytes),
}

fn bring_back<'a>(
    accounting: &'a Accounting,
    extra: &dyn Fn(&Card) -> Bytes,
    bar: Option<Bar>,
    can_leave: bool,
    deadline: &mut Deadline,
) -> Result<Back<'a>> {
    if accounting.books().residency.place() == Place::Lost {
        return Err(Failure::ILLEGAL_STATE);
    }
    accounting.pod.limits.follow_grant();
    let (mut rooms, mut with_stacks) = (Vec::new(), Vec::new());
    for card in accounting.cards.iter() {
        let stacks = shrink::is_needed_back(accounting, card);
        let (held, away, overshoot) = {
            let mut books = accounting.books();
            let holding = books.holding(card.index);
            let away = holding.away - if stacks { Bytes::ZERO } else { books.shrunk_by(card.index) };
            (holding.total, away, books.accounts.on(card.index, |account| account.overshoot))
        };
        if accounting.is_parked() && !away.is_zero() {
            accounting.pod.ledger.record_arrival(card.index, away);
        }
        // What the driver took past the limit by itself may come back, or the process never could.
        let most = accounting.pod.limits.most(card.index) - held;
        let needed = if away - overshoot <= most { away.min(most) } else { away };
        // One that is partly swapped may be in the way of another waiter, and then lets go of the rest.
        let can_park = can_leave && !accounting.is_parked() && accounting.books().residency.is_swapped();
        let (is_wake, fills_part) = (extra(card).is_zero(), can_park.then_some(swap::undo_part as FillPart));
        let asker = Asker { can_park, can_pause: true, is_wake, bar, fills_part, ..Asker::default() };
        match accounting.reserve_as(card, needed + extra(card), asker, deadline)? {
            Waited::Room(room) => rooms.push(room),
            Waited::Pause(size) => return Ok(Back::Paused(size)),
            Waited::Park => {
                let before = accounting.charged();
                swap::all_out(accounting);
                accounting.pod.ledger.count_reclaim(Step::Swap, before - accounting.charged());
                *deadline = accounting.deadline();
                return bring_back(accounting, extra, bar, false, deadline);
            }
        }
        with_stacks.push(stacks);
    }
    if accounting.is_parked() {
        park::undo(accounting, &mut rooms)?;
    }
    for (room, _) in rooms.iter_mut().zip(with_stacks).filter(|(_, stacks)| *stacks) {
        shrink::undo(accounting, room)?;
    }
    if let Some(room) = rooms.first_mut().filter(|_| accounting.books().residency.is_swapped()) {
        swap::undo(accounting, room)?;
    }
    // A wake counts as activity even when a query caused it, or a poll would have it parked in a loop.
    drop(gate::try_enter(Lane::Work));
    accounting.slot.set_last_active(now());
    Ok(Back::With(rooms))
}
