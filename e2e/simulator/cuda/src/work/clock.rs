//! The process's own clock, by which its work completes. While it has work that needs the card's time, and so have
//! other processes, the clock runs slow by their number.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use simulator_cards::Card;

use crate::process::process;

/// A sleeper looks this often how fast the clock runs.
const STEP: u64 = 1_000_000;

/// How far the clock is behind the machine's, and its time at which the work that needs the card ends.
static LOST: AtomicU64 = AtomicU64::new(0);
static UNTIL: AtomicU64 = AtomicU64::new(0);
static WORK: Mutex<Option<Work>> = Mutex::new(None);

/// Its times are the machine's.
#[derive(Clone, Copy)]
struct Work {
    card: Card,
    since: u64,
    looked: u64,
}

fn work() -> MutexGuard<'static, Option<Work>> {
    WORK.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Nanoseconds.
pub fn now() -> u64 {
    if UNTIL.load(SeqCst) != 0 {
        advance(&mut work());
    }
    simulator_cards::now() - LOST.load(SeqCst)
}

/// Makes the work until `end` need the time of `card`.
pub fn compete(card: Card, end: u64) {
    let (work, start) = (&mut *work(), simulator_cards::now());
    advance(work);
    work.get_or_insert(Work { card, since: start, looked: start });
    UNTIL.fetch_max(end, SeqCst);
    advance(work);
}

fn advance(work: &mut Option<Work>) {
    let (Some(Work { card, since, looked }), Ok(process)) = (work.as_mut(), process()) else { return };
    let (rivals, now) = (process.member.rivals(*card), simulator_cards::now());
    let sharers =
        |at: u64| 1 + rivals.iter().filter(|[from, until]| (*from..*until).contains(&at)).count() as u64;
    let mut left = UNTIL.load(SeqCst).saturating_sub(*looked - LOST.load(SeqCst));
    while left > 0 && *looked < now {
        let next = rivals.as_flattened().iter().copied().filter(|at| at > looked).fold(now, u64::min);
        let span = (next - *looked).min(left * sharers(*looked));
        let done = span.div_ceil(sharers(*looked));
        LOST.fetch_add(span - done, SeqCst);
        (*looked, left) = (*looked + span, left - done);
    }
    process.member.set_work(*card, *since, *looked + left * sharers(now));
    if left == 0 {
        *work = None;
        UNTIL.store(0, SeqCst);
    }
}

/// Whether a completion time has passed. Zero is the time of work that never had to wait.
pub fn is_past(time: u64) -> bool {
    time == 0 || time <= now()
}

pub fn sleep_until(time: u64) {
    while !is_past(time) {
        let most = if UNTIL.load(SeqCst) == 0 { u64::MAX } else { STEP };
        std::thread::sleep(Duration::from_nanos(time.saturating_sub(now()).min(most)));
    }
}
