//! Holding a launch. The thread waits outside the gate, so the process can be swapped or parked meanwhile.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use gpuslice_compute::turns::{BURST, Hold, LONGEST_HOLD};
use gpuslice_compute::{MS, Micros, Place, now};

use super::queue::{Forecast, Queue};
use super::{COMPUTE, Card, Compute};
use crate::driver::cuda::Stream;
use crate::driver::events::Event;
use crate::driver::table::Lane;
use crate::gate;

/// A sleep can overrun by a good part of this, so a thread whose stream has less work left spins.
const SPIN_BELOW: Micros = 600;
/// It stops spinning when the stream is this late.
const LONGEST_SPIN: Micros = 2 * MS;
/// A few microseconds of them go between two looks.
const PAUSES: u32 = 128;
/// How often a held thread looks though nobody has rung: flags lapse, and turns end, in silence.
const LOOK_EVERY: Micros = MS;

/// Work that a thread is about to queue.
pub struct Job {
    /// Its stream, if that is known.
    pub stream: Option<Stream>,
    /// Equal for work that is likely to take equally long.
    pub what: u64,
    /// The call may wait for the stream's work to end.
    pub may_wait: bool,
}

/// Leave to launch.
pub struct Turn {
    compute: &'static Compute,
    card: &'static Card,
    place: Arc<Place>,
    queue: Arc<Queue>,
    forecast: Forecast,
    /// Whether the work really goes to that queue. An event in another stream could order what was not ordered.
    is_followed: bool,
    may_wait: bool,
}

/// A launch in progress, which ends when this is dropped. The thread must be inside the gate until then.
pub struct Launch {
    turn: Turn,
    start: Option<Event>,
}

/// Waits until the job may be launched, for [`LONGEST_HOLD`] at most. There is no turn where none is needed.
pub fn await_turn(job: Job) -> Option<Turn> {
    let compute = COMPUTE.get().filter(|compute| !gate::on_our_thread() && !compute.is_capturing())?;
    let (queue, is_followed) = {
        let _inside = gate::try_enter(Lane::Query)?;
        let own = job.stream.and_then(|stream| compute.queue_of(stream));
        own.map(|own| (own, true)).or_else(|| Some((compute.queue_of(Stream::LEGACY)?, false)))?
    };
    let card = compute.cards.get(queue.card)?;
    let (place, forecast) = (card.place()?, Forecast::default());
    let mut turn = Turn { compute, card, place, queue, forecast, is_followed, may_wait: job.may_wait };
    if let Some(most) = turn.place.queue {
        let deadline = now() + LONGEST_HOLD;
        if is_followed {
            turn.forecast = turn.queue.forecast(compute, job.what);
            turn.await_short_queue(most, deadline);
        }
        turn.sit_out(deadline);
    }
    Some(turn)
}

/// For a thread that is about to wait for a card. Its process claims the cards on which it had let go.
pub fn before_waiting() {
    COMPUTE.get().inspect(|compute| compute.cards.iter().for_each(|card| compute.begin_wait(card)));
}

impl Compute {
    fn begin_wait(&self, card: &Card) {
        card.waited.store(true, SeqCst);
        let (gap_until, now) = (card.gap_until.swap(0, SeqCst), now());
        if now < gap_until
            && let Some(place) = card.place()
        {
            place.set_needs_card(true, now);
            self.announce(card);
        }
    }
}

impl Turn {
    fn await_short_queue(&self, most: Micros, deadline: Micros) {
        let mut spin_until = None;
        loop {
            let now = now();
            // A closed gate means that the stream is empty, or is about to be.
            let inside = gate::try_enter(Lane::Query).filter(|_| now < deadline);
            let Some(left) =
                inside.and_then(|_inside| self.queue.excess(self.compute, &self.place, most, now))
            else {
                return;
            };
            // The card is behind this process, whatever the watcher finds between two of its kernels.
            self.compute.begin_wait(self.card);
            if left < SPIN_BELOW && now < *spin_until.get_or_insert(now + LONGEST_SPIN) {
                // Pauses leave the core to its other hardware thread, which may be the urgent pod's.
                (0..PAUSES).for_each(|_| std::hint::spin_loop());
                std::thread::yield_now();
            } else {
                std::thread::sleep(Duration::from_micros((left / 4).min(MS)));
            }
        }
    }

    fn sit_out(&self, deadline: Micros) {
        let (Self { card, place, .. }, cost, began) = (self, self.forecast.cost, now());
        if place.hold(cost, 0, began).is_none() {
            return place.take_turn();
        } else if began < card.free_until.load(Relaxed) {
            return;
        }
        card.held.fetch_add(1, SeqCst);
        place.set_needs_card(true, began);
        self.compute.watcher.rouse();
        place.pass_turn();
        let (mut idled, mut time) = (0, began);
        loop {
            let rings = place.board.rings();
            let Some(hold) = place.hold(cost, idled, time) else { break place.take_turn() };
            let end = deadline.min(began + place.patience(hold, cost, time));
            if time >= end {
                break card.free_until.store(time + BURST, Relaxed);
            }
            place.board.listen(rings, LOOK_EVERY.min(end - time));
            let before = std::mem::replace(&mut time, now());
            idled += if hold == Hold::Pause { time - before } else { 0 };
        }
        // The watcher must find one of the two, or the process would seem to have nothing to do.
        card.launched.store(true, SeqCst);
        card.held.fetch_sub(1, SeqCst);
    }

    /// For a thread that has now passed the gate.
    pub fn begin(mut self) -> Launch {
        let now = now();
        if self.may_wait {
            self.compute.begin_wait(self.card);
        }
        if now >= self.card.gap_until.load(SeqCst) {
            self.place.set_needs_card(true, now);
        }
        self.announce();
        let begun = self
            .is_followed
            .then(|| self.compute.outside_captures(|| self.queue.begin(self.forecast)))
            .flatten();
        self.is_followed = begun.is_some();
        Launch { start: begun.flatten(), turn: self }
    }

    fn announce(&self) {
        self.queue.is_active.store(true, SeqCst);
        self.compute.announce(self.card);
    }
}

impl Drop for Launch {
    fn drop(&mut self) {
        let turn = &self.turn;
        if turn.is_followed {
            turn.compute.outside_captures(|| turn.queue.end(turn.forecast, self.start, turn.place.queue));
        }
        turn.announce();
    }
}
