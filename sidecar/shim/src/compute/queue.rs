//! The work that the program has queued on one stream, followed with events.

use std::hash::BuildHasher;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};

use gpuslice_compute::{Backlog, Micros, Place, now};
use rustc_hash::FxBuildHasher;

use super::Compute;
use crate::accounting::books::CardIndex;
use crate::driver::cuda::{Context, Device, Relaxed, Stream};
use crate::driver::events::Event;
use crate::os::lock;

/// Past these, all are forgotten and learnt again. Threads may come and go, and so may the shapes of kernels.
const MOST_QUEUES: usize = 256;
const MOST_ESTIMATES: usize = 1 << 14;

pub struct Queue {
    pub stream: Stream,
    context: Context,
    /// The thread whose own stream it is, or 0.
    thread: usize,
    pub card: CardIndex,
    /// It has had work since it was last found to have none.
    pub is_active: AtomicBool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    is_closed: bool,
    backlog: Backlog<Mark>,
    /// What was launched last.
    previous: u64,
    /// It follows the last launch in a thread's own stream, which no other thread can ask about.
    tail: Option<Event>,
    /// Every event that was made, and those that are not in use.
    events: Vec<Event>,
    plain: Vec<Event>,
    timed: Vec<Event>,
}

struct Mark {
    end: Event,
    /// The event before the last launch, and that launch's key, if it is timed.
    timing: Option<(Event, u64)>,
}

/// What is known of one launch beforehand.
#[derive(Clone, Copy, Default)]
pub struct Forecast {
    key: u64,
    pub cost: Micros,
    is_timed: bool,
}

impl Compute {
    /// The queue of a stream. There is none for one whose end we would not see.
    pub(super) fn queue_of(&self, stream: Stream) -> Option<Arc<Queue>> {
        let context = match stream {
            Stream::LEGACY | Stream::PER_THREAD => Context::current()?,
            _ => *self.accounting.books().streams.get(&stream)?,
        };
        // SAFETY: it takes no arguments and cannot fail.
        let thread = if stream == Stream::PER_THREAD { unsafe { libc::pthread_self() as usize } } else { 0 };
        let is_it =
            |queue: &&Arc<Queue>| (queue.stream, queue.context, queue.thread) == (stream, context, thread);
        let known = lock(&self.queues).iter().find(is_it).cloned();
        known.or_else(|| {
            let card = self.accounting.cards.find(context.with(Device::current).ok()?).ok()?.ok()?.index;
            if lock(&self.queues).len() >= MOST_QUEUES {
                self.forget(&|_| true);
            }
            let queue =
                Queue { stream, context, thread, card, is_active: false.into(), state: Mutex::default() };
            let queue = Arc::new(queue);
            lock(&self.queues).push(queue.clone());
            Some(queue)
        })
    }
}

impl Queue {
    /// Libraries use one kernel with one grid for work of many sizes. The launch before it tells most of those apart.
    pub(super) fn forecast(&self, compute: &Compute, what: u64) -> Forecast {
        let key = FxBuildHasher.hash_one((std::mem::replace(&mut lock(&self.state).previous, what), what));
        let mut estimates = lock(&compute.estimates);
        if estimates.len() >= MOST_ESTIMATES {
            estimates.clear();
        }
        let (cost, is_timed) = estimates.entry(key).or_default().launch();
        Forecast { key, cost, is_timed }
    }

    /// How long its work will still take, if that is too long to add more, and it is worth waiting for.
    pub(super) fn excess(
        &self,
        compute: &Compute,
        place: &Place,
        most: Micros,
        now: Micros,
    ) -> Option<Micros> {
        let state = &mut *lock(&self.state);
        if state.backlog.remaining(now) <= most && state.backlog.has_room() {
            return None;
        }
        let _relaxed = Relaxed::new();
        while let Some(Mark { end, timing }) = state.backlog.pop(|mark| mark.end.has_passed(), now) {
            let Some((start, key)) = timing else {
                state.plain.push(end);
                continue;
            };
            if let Ok(took) = end.since(start)
                && let Some(estimate) = lock(&compute.estimates).get_mut(&key)
            {
                estimate.record(took);
                place.report_length(estimate.confirmed().unwrap_or(0), now);
            }
            state.timed.extend([start, end]);
        }
        state.backlog.excess(most, now)
    }

    /// Goes before a launch, and returns the event from which it is timed.
    pub fn begin(&self, forecast: Forecast) -> Option<Event> {
        let mut state =
            forecast.is_timed.then(|| lock(&self.state)).filter(|state| state.backlog.has_room())?;
        self.record(&mut state, true)
    }

    /// Goes after it. With a `most`, the backlog is kept.
    pub fn end(&self, forecast: Forecast, start: Option<Event>, most: Option<Micros>) {
        if most.is_none() && self.thread == 0 {
            return;
        }
        let state = &mut *lock(&self.state);
        let is_due = most.is_some_and(|most| state.backlog.add(forecast.cost) >= most / 2);
        if start.is_some() || (is_due && state.backlog.has_room()) {
            match self.record(state, start.is_some()) {
                Some(end) => state.backlog.mark(Mark { end, timing: start.zip(Some(forecast.key)) }, now()),
                None => state.timed.extend(start),
            }
        }
        if self.thread != 0 {
            state.plain.extend(state.tail.take());
            state.tail = self.record(state, false);
        }
    }

    fn record(&self, state: &mut State, timed: bool) -> Option<Event> {
        let spare = if timed { &mut state.timed } else { &mut state.plain };
        if state.is_closed {
            return None;
        }
        if spare.is_empty() {
            let _relaxed = Relaxed::new();
            let event = self.context.with(|| Event::new(timed)).ok()?;
            state.events.push(event);
            spare.push(event);
        }
        spare.last()?.record(self.stream).ok().and_then(|()| spare.pop())
    }

    /// Whether it has work that is not finished. No capture may be open.
    pub fn runs(&self) -> bool {
        let is_busy = || match self.thread {
            0 => self.context.with(|| Ok(self.stream.is_busy())) == Ok(true),
            _ => lock(&self.state).tail.is_some_and(|tail| !tail.has_passed()),
        };
        let runs = self.is_active.swap(false, SeqCst) && is_busy();
        self.is_active.fetch_or(runs, SeqCst);
        runs
    }

    /// Destroys its events. A launch that is under way makes no more.
    pub fn close(&self) {
        let old = std::mem::replace(&mut *lock(&self.state), State { is_closed: true, ..State::default() });
        let _relaxed = Relaxed::new();
        old.events.into_iter().for_each(Event::destroy);
    }
}
