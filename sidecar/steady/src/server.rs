//! The loop that serves a model's slots. It runs on the model's own thread, in place of its Python.
//!
//! So nothing that thread does can change the model under it. Whenever there is anything else to do, the loop
//! returns an [`Event`], and then it has nothing on the card.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use crate::batch_layout::BatchLayout;
use crate::card::Card;
use crate::cores::Cores;
use crate::slots::{CallSlots, Terms};
use crate::waiting::{self, Call};

/// How long it spins for the next call.
const SPIN: Duration = Duration::from_micros(300);
/// How often it looks at the sockets while it is awake.
const LISTEN_EVERY: Duration = Duration::from_micros(50);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C, u64)]
pub enum Event {
    /// The link has a frame.
    Frame,
    /// The time is up.
    Time,
    /// Another thread may have changed the model. The calls that wait now are served once that has been checked.
    Doubt,
    /// The next batch is of this kind and size, which have no layout.
    NoLayout(u64, usize),
    /// Such a batch is gathered. Its results must be in place when the loop goes on.
    Gathered(u64, usize),
    /// The driver returned this code, and the batch's slots are closed.
    Failed(u64),
}

/// The batches of one size.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Tally {
    pub size: u64,
    pub batches: u64,
    /// In nanoseconds: the sum of their calls' waits, and of their own times.
    pub waited: u64,
    pub computed: u64,
}

pub struct Server {
    pub slots: CallSlots,
    pub card: Option<Card>,
    pub layouts: BTreeMap<(u64, usize), BatchLayout>,
    pub tallies: BTreeMap<usize, Tally>,
    waiting: Vec<Call>,
    batch: Vec<Call>,
    /// When the batch was gathered, or the last one answered.
    since: Instant,
    listened: Instant,
    may_spin: bool,
    /// The link has had its turn.
    has_yielded: bool,
}

impl Server {
    pub fn new(slots: CallSlots) -> Self {
        Self {
            slots,
            card: None,
            layouts: BTreeMap::new(),
            tallies: BTreeMap::new(),
            waiting: Vec::new(),
            batch: Vec::new(),
            since: Instant::now(),
            listened: Instant::now(),
            may_spin: Cores::find().can_spare_one(),
            has_yielded: false,
        }
    }

    /// Any thread may set `doubt`. No call that is made after that is served until [`Event::Doubt`] has been returned.
    pub fn serve(&mut self, time: Duration, doubt: &AtomicBool) -> Event {
        let event = self.run(Instant::now() + time, doubt);
        self.slots.wake();
        event
    }

    fn run(&mut self, deadline: Instant, doubt: &AtomicBool) -> Event {
        self.answer();
        loop {
            let now = Instant::now();
            self.notice(now);
            if std::mem::take(&mut self.has_yielded) {
                self.waiting.iter_mut().for_each(|call| call.goes_first = true);
            }
            let may_yield = !self.waiting.iter().any(|call| call.goes_first);
            if may_yield && now - self.listened >= LISTEN_EVERY && self.listen(Some(Duration::ZERO)) {
                self.has_yielded = true;
                return Event::Frame;
            }
            if now >= deadline {
                return Event::Time;
            }
            if !self.waiting.is_empty() {
                if let Some(event) = self.clear(doubt).or_else(|| self.serve_batch()) {
                    return event;
                }
                continue;
            }
            self.slots.wake();
            if self.may_spin && now - self.since < SPIN {
                std::hint::spin_loop();
            } else if self.sleep(Some(deadline - now)) {
                self.has_yielded = true;
                return Event::Frame;
            }
        }
    }

    fn notice(&mut self, noticed: Instant) {
        self.slots.notice(|slot, terms| {
            self.waiting.push(Call { slot, terms, noticed, is_cleared: false, goes_first: false });
        });
    }

    pub fn has_calls(&mut self) -> bool {
        self.notice(Instant::now());
        !self.waiting.is_empty()
    }

    /// Calls that are cleared already go first, so that doubt upon doubt cannot keep them waiting.
    fn clear(&mut self, doubt: &AtomicBool) -> Option<Event> {
        let is_doubted = doubt.load(SeqCst);
        if is_doubted && self.waiting.iter().any(|call| call.is_cleared) {
            return None;
        }
        self.waiting.iter_mut().for_each(|call| call.is_cleared = true);
        (is_doubted && doubt.swap(false, SeqCst)).then_some(Event::Doubt)
    }

    fn serve_batch(&mut self) -> Option<Event> {
        let (kind, count) = waiting::next_batch(&self.waiting)?;
        let Some(layout) = self.layouts.get(&(kind, count)) else {
            return Some(Event::NoLayout(kind, count));
        };
        waiting::take(&mut self.waiting, (kind, count), &mut self.batch);
        self.since = Instant::now();
        for (place, call) in self.batch.iter().enumerate() {
            self.slots.get(call.slot).inspect(|slot| layout.gather(place, &slot.memory));
        }
        let Some(card) = self.card.filter(|_| layout.graph != 0) else {
            return Some(Event::Gathered(kind, count));
        };
        let begun = card.begin(layout.graph);
        // The last batch's callers are woken while the card works on this one.
        self.slots.wake();
        if let Err(code) = begun.and_then(|()| card.await_landing(self.may_spin)) {
            self.give_up();
            return Some(Event::Failed(code.into()));
        }
        self.answer();
        None
    }

    fn answer(&mut self) {
        let Some(first) = self.batch.first() else { return };
        let (count, now) = (self.batch.len(), Instant::now());
        let Some(layout) = self.layouts.get(&(first.terms.kind, count)) else { return self.give_up() };
        let tally = self.tallies.entry(count).or_insert(Tally { size: count as u64, ..Tally::default() });
        tally.batches += 1;
        tally.computed += (now - self.since).as_nanos() as u64;
        for (place, call) in self.batch.drain(..).enumerate() {
            self.slots.get(call.slot).inspect(|slot| layout.deal(place, &slot.memory));
            self.slots.answer(call.slot);
            tally.waited += (self.since - call.noticed).as_nanos() as u64;
        }
        self.since = now;
    }

    /// Closes the slots of the batch that is gathered, if there is one.
    pub fn give_up(&mut self) {
        self.batch.drain(..).for_each(|call| self.slots.close(call.slot));
        self.slots.wake();
    }

    pub fn close(&mut self, is_unwanted: impl Fn(Terms) -> bool) {
        self.give_up();
        let unwanted: Vec<_> = self.slots.open().filter(|(_, terms)| is_unwanted(*terms)).collect();
        unwanted.into_iter().for_each(|(number, _)| self.slots.close(number));
        self.waiting.retain(|call| !is_unwanted(call.terms));
        self.slots.wake();
    }

    /// Until a call or a frame comes, a caller goes, or the time is up. Returns whether the link has a frame.
    pub fn sleep(&mut self, time: Option<Duration>) -> bool {
        self.slots.set_asleep(true);
        let has_frame = !self.has_calls() && self.listen(time);
        self.slots.set_asleep(false);
        has_frame
    }

    fn listen(&mut self, time: Option<Duration>) -> bool {
        let has_frame = self.slots.listen(time, |gone| self.waiting.retain(|call| call.slot != gone));
        self.listened = Instant::now();
        has_frame
    }
}
