//! Holding calls back until queued work has ended: while a framework frees its cache, and before a pause.
//!
//! Freeing waits for the card, with the allocator's lock held. If a kernel is waiting for a later launch,
//! that never ends. So the cache is emptied only once all queued work has finished, and before more begins.

use std::time::Duration;

use super::quiet::has_queued_work;
use crate::accounting::Accounting;
use crate::driver::table::Lane;
use crate::gate::{self, Reason};
use crate::os::heap::Rest;
use crate::os::{self, duty};

/// How long launches wait for the freeing. It takes milliseconds, unless it needs a lock that a held thread has.
const FREEING_TIME: Duration = Duration::from_millis(500);

static HOLD: Rest = Rest::new();
static PAUSE: Rest = Rest::new();

/// Runs `work` with launches held, if queued work ends within `patience`.
pub fn once_drained<T>(accounting: &Accounting, patience: Duration, work: impl FnOnce() -> T) -> Option<T> {
    HOLD.begin(patience + FREEING_TIME);
    gate::close(Reason::Sweep, &[Lane::Launch]);
    let is_drained = || !gate::anyone_inside(&[Lane::Launch]) && !has_queued_work(accounting, |_| true);
    let drained = duty::unless_exiting(|| os::within(patience, is_drained)) == Some(true);
    HOLD.begin(FREEING_TIME);
    let result = (drained && Lane::Launch.is_closed_for(Reason::Sweep)).then(work);
    gate::open(Reason::Sweep);
    result
}

/// Runs `work` with all of the program's use of the card held, for `patience` at most.
pub fn for_a_pause<T>(patience: Duration, work: impl FnOnce() -> T) -> T {
    PAUSE.begin(patience);
    gate::close(Reason::Pause, Lane::ACTIVE);
    let result = work();
    gate::open(Reason::Pause);
    result
}

/// Whether the calling thread must wait before it goes into `lane`.
pub fn applies_to(lane: Lane) -> bool {
    (lane.is_closed_for(Reason::Sweep) || lane.is_closed_for(Reason::Pause)) && !gate::on_our_thread()
}

/// Waits for the hold to end, and ends it at its deadline.
pub fn sit_out(lane: Lane) {
    while applies_to(lane) {
        for (reason, deadline) in [(Reason::Sweep, &HOLD), (Reason::Pause, &PAUSE)] {
            if lane.is_closed_for(reason) && deadline.is_over() {
                gate::open(reason);
            }
        }
        std::thread::sleep(Duration::from_micros(200));
    }
}
