//! What the arbiter needs to know of a pod's ledger.

use gpuslice_api::Bytes;
use gpuslice_arbiter::Report;
use gpuslice_ledger::{ACTIVE, Process, State, Step, Summary};

/// The dead are left out, as nobody may be there to clear their slots. The driver's figure covers them meanwhile.
pub fn of(ledger: &Summary, card: usize, memory: Bytes) -> Report {
    let processes = || ledger.snapshot.processes.iter().filter(|process| !process.is_leaving());
    let sum = |part: &dyn Fn(&Process) -> Bytes| processes().map(part).sum();
    let stays = |process: &Process| ledger.stays || process.inherited;
    let wants = processes().filter_map(|process| process.want).filter(|want| want.card == card);
    let first = wants.clone().min_by_key(|want| want.ticket).unwrap_or_default();
    let others = wants.filter(|want| want.ticket != first.ticket && want.borrows && !ledger.stays);
    // A process that would empty its cache and ask again may need far less than it asks for.
    let size = |process: &Process| match process.want {
        Some(want) if want.retries => process.on(card).total,
        _ => process.size(card),
    };
    let is_working = |process: &&Process| {
        process.want.is_some() || ledger.snapshot.now.saturating_sub(process.last_active) < ACTIVE
    };
    let is_moving =
        |process: &Process| matches!(process.state, Some(State::Swapping | State::Parking | State::Waking));
    let settled = |process: &Process| {
        if is_moving(process) { Bytes::ZERO } else { process.on(card).kinds.into_iter().sum() }
    };
    let here = processes().filter(|process| !process.size(card).is_zero());
    Report {
        used: sum(&|process| process.on(card).total),
        in_transit: sum(&|process| process.on(card).total - settled(process)),
        slow: sum(&|process| process.on(card).total - process.movable(card, &[Step::Shrink, Step::Swap])),
        fixed: sum(&|process| if stays(process) { process.on(card).total } else { process.fixed(card) }),
        wanted: first.bytes,
        also_wanted: others.map(|want| want.bytes).min().unwrap_or_default(),
        away: sum(&|process| process.on(card).away),
        borrows: first.borrows && !ledger.stays,
        last_active: here.map(|process| process.last_active).max().unwrap_or_default(),
        is_moving: processes().any(is_moving),
        has_small_work: processes()
            .filter(is_working)
            .any(|process| (Bytes::new(1)..=memory).contains(&size(process))),
    }
}
