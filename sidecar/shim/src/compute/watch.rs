//! The thread that tells the other pods when this process has work, and counts its time. It sleeps while there
//! is none.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::Duration;

use gpuslice_compute::{Demand, Look, MS, Micros, Place, now};

use super::{Card, Compute};
use crate::accounting::books::CardIndex;
use crate::driver::table::Lane;
use crate::gate;
use crate::os::{self, duty, lock};

/// A longer time between two looks means that the process was stopped, and is not counted.
const LONGEST_SPAN: Micros = 100 * MS;

#[derive(Default)]
pub struct Watcher {
    is_started: AtomicBool,
    is_asleep: AtomicBool,
    bell: AtomicU32,
}

impl Watcher {
    pub fn rouse(&self) {
        if self.is_asleep.load(SeqCst) && self.is_asleep.swap(false, SeqCst) {
            gpuslice_ledger::ring(&self.bell);
        }
    }
}

impl Compute {
    /// Starts the watcher if need be, and returns whether there is one.
    pub(super) fn is_watched(&'static self) -> bool {
        let is_started =
            self.watcher.is_started.load(SeqCst) || os::spawn(c"gpuslice-watch", || self.watch()).is_ok();
        self.watcher.is_started.store(is_started, SeqCst);
        is_started
    }

    fn watch(&self) {
        gate::register(true);
        // SAFETY: it takes only integers. The usual slack of 50 µs would double the time between looks.
        unsafe { libc::prctl(libc::PR_SET_TIMERSLACK, 1000usize) };
        let (mut demands, mut last) = (vec![Demand::default(); self.cards.len()], now());
        loop {
            let time = now();
            let span = Some(time - std::mem::replace(&mut last, time)).filter(|span| *span < LONGEST_SPAN);
            let look = |(index, (card, demand)): (CardIndex, (&Card, &mut Demand))| {
                let (held, launched) = (card.held.load(SeqCst) > 0, card.launched.swap(false, SeqCst));
                let (place, waited) = (card.place()?, card.waited.swap(false, SeqCst));
                let look = Look { launched, waited, held, runs: self.runs(index) };
                self.count(&place, look, span.unwrap_or(0), time);
                tell(card, &place, demand, look)
            };
            match self.cards.iter().zip(&mut demands).enumerate().filter_map(look).min() {
                Some(soon) => std::thread::sleep(Duration::from_micros(soon)),
                None => {
                    self.sleep();
                    last = now();
                }
            }
        }
    }

    fn sleep(&self) {
        let Watcher { is_asleep, bell, .. } = &self.watcher;
        let rings = bell.load(SeqCst);
        is_asleep.store(true, SeqCst);
        if !self.cards.iter().any(|card| card.has_news() && card.place().is_some()) {
            gpuslice_ledger::listen(bell, rings, Duration::from_secs(60));
        }
        is_asleep.store(false, SeqCst);
    }

    fn runs(&self, card: CardIndex) -> bool {
        let ask = || {
            let (_inside, _none_ends) = (gate::try_enter(Lane::Query)?, lock(&self.looking));
            let is_chosen =
                |queue: &&std::sync::Arc<super::Queue>| queue.card == card && queue.is_active.load(SeqCst);
            let active: Vec<_> = lock(&self.queues).iter().filter(is_chosen).cloned().collect();
            Some(!self.is_capturing() && active.iter().any(|queue| queue.runs()))
        };
        duty::unless_exiting(ask) == Some(Some(true))
    }

    fn count(&self, place: &Place, look: Look, span: Micros, now: Micros) {
        place.set_runs(look.runs, now);
        let on_card = if look.runs { place.charge(span, now) } else { 0 };
        let held = if look.held { place.count_held(span, now) } else { 0 };
        self.accounting.pod.ledger.count_compute(Duration::from_micros(on_card), Duration::from_micros(held));
    }
}

/// Writes on the board what a look has found. Returns how soon to look again, if there is work.
fn tell(card: &Card, place: &Place, demand: &mut Demand, look: Look) -> Option<Micros> {
    let now = now();
    let needs_card = demand.update(look, place.is_urgent, now);
    card.gap_until.store(demand.gap_until, SeqCst);
    if demand.is_at_work(now) {
        place.set_busy(now);
    }
    // A thread may have claimed the card since the look.
    let has_claimed = card.waited.load(SeqCst) || (now >= demand.gap_until && card.has_news());
    place.set_needs_card(needs_card || has_claimed, now);
    (needs_card || has_claimed || demand.is_at_work(now)).then(|| demand.next_look(place.is_urgent, now))
}
