//! Waiting for room when there is none.

use std::cell::Cell;
use std::sync::Mutex;
use std::time::Duration;

use gpuslice_api::{Bytes, Reclaim, Standing};
use gpuslice_ledger::{Verdict, Want, now};

use super::Accounting;
use super::cards::Card;
use super::deadline::Deadline;
use super::loan::{Bar, Lack};
use super::room::Reservation;
use crate::driver::status::{Failure, Result};
use crate::os::arch::per_thread;
use crate::os::lock;

/// How often a waiter looks, though nobody rang: the dead do not.
const POLL: Duration = Duration::from_millis(10);
/// How long the arbiter gets to lend memory that is free.
const BRIEFLY: Duration = Duration::from_millis(5);
/// How often a waiter rings the arbiter, which may have been started again.
const RING_EVERY: Duration = Duration::from_millis(250);
/// How long a thread gives way to another of its own process that is waiting.
const COURTESY: Duration = Duration::from_millis(100);
/// What a thread asks for this soon after an early refusal is part of its retry.
const RETRY_WINDOW: Duration = Duration::from_secs(1);

// The size that this thread was refused early, and until when its requests are part of the retry.
per_thread!(fn retrying() -> Cell<(Bytes, Duration)> = "gpuslice_retrying");

#[derive(Default)]
pub struct Queue {
    /// A process has one want in the ledger, and its threads take turns at it.
    turn: Mutex<()>,
    /// When a wait last ran out. For a while after, busy processes are not waited for again, or a program
    /// that tries many sizes would pay the deadline for each.
    ran_out: Mutex<Option<Duration>>,
    /// When a pause last did. For a while after, a turn is not waited for again, so that the program can end.
    pause_ran_out: Mutex<Option<Duration>>,
}

/// What is known of whoever asks for room.
#[derive(Clone, Copy, Default)]
pub struct Asker {
    /// It answers a refusal by emptying its cache and asking once more.
    pub retries: bool,
    /// It is sure to do so this time, and so is refused before anyone is parked.
    pub refuse_early: bool,
    /// It answers a refusal by asking for less.
    pub backs_off: bool,
    /// Why it may not borrow.
    pub bar: Option<Bar>,
    /// It can leave the card while it waits.
    pub can_park: bool,
    /// It can be paused while it waits.
    pub can_pause: bool,
    /// It asks for what the process already had, and cannot go on without.
    pub is_wake: bool,
    /// It can use part of the room while another process is still freeing the rest.
    pub fills_part: Option<FillPart>,
}

/// Is told how much is free, and fills what it takes of that. After a failure it holds none of it.
pub type FillPart = for<'a> fn(&'a Accounting, Bytes, &mut TakePart<'_, 'a>) -> Result;
pub type TakePart<'f, 'a> = dyn FnMut(Bytes) -> Option<Reservation<'a>> + 'f;

impl Asker {
    /// Whether this thread's request is part of its answer to an early refusal.
    pub fn is_retrying(bytes: Bytes) -> bool {
        let (refused, until) = retrying().get();
        refused == bytes || now() < until
    }
}

/// How a wait that was not refused has ended.
pub enum Waited<'a> {
    Room(Reservation<'a>),
    /// The process is in the way of another of its pod. It must leave the card, and ask again.
    Park,
    /// The same, as its pod owes memory. The size is what the process was waiting to have.
    Pause(Bytes),
}

/// `None` is a refusal.
type Answer<'a> = Option<Waited<'a>>;

/// One wait.
#[derive(Clone, Copy)]
struct Wait<'a> {
    card: &'a Card,
    want: Want,
    asker: Asker,
    may_await_a_turn: bool,
    /// What it lacked when it last lacked only the arbiter's word.
    lack: Option<Lack>,
    last_served: u64,
    next_ring: Duration,
    /// What the pod held when it began, and whether another process has since been seen making room.
    used_at_first: Bytes,
    is_being_served: bool,
}

impl Accounting {
    /// Reserves room, waiting if the ladder or the arbiter may yet make some.
    #[inline]
    pub fn reserve<'a>(&'a self, card: &'a Card, bytes: Bytes) -> Result<Reservation<'a>> {
        if let Some(room) = self.try_reserve(card, bytes) {
            return Ok(room);
        }
        let asker = Asker { bar: self.bar_to_borrowing(card.index, bytes, false), ..Asker::default() };
        match self.reserve_as(card, bytes, asker, &mut self.deadline())? {
            Waited::Room(room) => Ok(room),
            Waited::Park | Waited::Pause(_) => Err(Failure::OUT_OF_MEMORY),
        }
    }

    /// The same for an `asker` that may be able to leave the card. It keeps its `deadline` when it asks again.
    #[cold]
    pub fn reserve_as<'a>(
        &'a self,
        card: &'a Card,
        bytes: Bytes,
        asker: Asker,
        deadline: &mut Deadline,
    ) -> Result<Waited<'a>> {
        let at_once = self.try_reserve(card, bytes).or_else(|| self.try_afresh(card, bytes));
        at_once
            .map_or_else(|| self.wait_for_room(card, bytes, asker, deadline), |room| Ok(Waited::Room(room)))
    }

    pub fn deadline(&self) -> Deadline {
        Deadline::new(self.pod.ledger.pacing(), now())
    }

    /// Brings the limit and the charges up to date, and tries again.
    #[cold]
    pub fn try_afresh<'a>(&'a self, card: &'a Card, bytes: Bytes) -> Option<Reservation<'a>> {
        self.refusals.withdraw();
        self.pod.limits.follow_grant();
        self.pod.ledger.reap();
        self.end_handovers();
        self.trim_pools(card);
        self.measure(card);
        self.try_reserve(card, bytes)
    }

    /// Asks the arbiter for memory that nobody is using, which is quicker than emptying a cache.
    #[cold]
    pub fn try_to_borrow<'a>(
        &'a self,
        card: &'a Card,
        bytes: Bytes,
        is_swappable: bool,
    ) -> Option<Reservation<'a>> {
        let (bounds, ledger, since) = (self.pod.limits.bounds(card.index), self.pod.ledger, now());
        let needed = ledger.used(card.index) + bytes;
        let is_worth_asking = needed > bounds.allowance.bytes
            && needed <= bounds.limit
            && bounds.standing(since) == Standing::Served;
        let borrows = is_worth_asking && self.bar_to_borrowing(card.index, bytes, is_swappable).is_none();
        // It is only a try, so the pod keeps its budget if there is nothing to borrow.
        let (patient, retries) = (true, true);
        let want = Want { card: card.index, bytes, since, patient, retries, borrows, ..Want::default() };
        self.lack(&want).filter(|_| is_worth_asking)?;
        let _turn = self.queue.turn.try_lock().ok()?;
        let ticket = self.slot.begin_want(want);
        self.pod.ring_arbiter(card.index);
        self.slot.await_want(ticket, BRIEFLY, |_| {
            self.pod.limits.catch_up(ledger.grant_bell());
            let room = self.take_room(card, bytes, ledger.wanted_before(card.index, Some(ticket)));
            (room.is_some() || now() >= since + BRIEFLY).then_some(room)
        })
    }

    #[cold]
    pub fn wait_for_room<'a>(
        &'a self,
        card: &'a Card,
        bytes: Bytes,
        asker: Asker,
        deadline: &mut Deadline,
    ) -> Result<Waited<'a>> {
        if let Some(reservation) = self.try_reserve(card, bytes) {
            return Ok(Waited::Room(reservation));
        }
        let (ledger, since) = (self.pod.ledger, now());
        let Asker { refuse_early, can_park, bar, .. } = asker;
        let [patient, may_await_a_turn] = [&self.queue.ran_out, &self.queue.pause_ran_out]
            .map(|when| lock(when).is_none_or(|then| since.saturating_sub(then) > ledger.pacing().max_wait));
        let (retries, borrows) = (refuse_early, bar.is_none());
        let want = Want { ticket: 0, card: card.index, bytes, since, retries, patient, can_park, borrows };
        let mut wait = Wait {
            card,
            want,
            asker,
            may_await_a_turn,
            lack: self.lack(&want),
            last_served: ledger.last_served(),
            next_ring: since,
            used_at_first: ledger.used(card.index),
            is_being_served: false,
        };
        match self.queue_for(&mut wait, deadline) {
            Some(Waited::Room(reservation)) => {
                ledger.count_wait_granted(now().saturating_sub(since));
                if wait.lack == Some(Lack::Lent) {
                    ledger.count_return(deadline.for_arbiter());
                }
                self.books().accounts.on(card.index, |account| account.reports.note_wait(bytes));
                if asker.retries && !refuse_early {
                    // One tensor can take many calls, and each must be treated as part of the retry.
                    retrying().set((Bytes::ZERO, now() + RETRY_WINDOW));
                }
                return Ok(Waited::Room(reservation));
            }
            Some(leave) => return Ok(leave),
            None if refuse_early => retrying().set((bytes, now() + RETRY_WINDOW)),
            None => {
                retrying().take();
                let cause = bar.map(Bar::cause).or(self.lack(&wait.want).map(Lack::cause));
                self.refuse(card, wait.want.bytes, asker.backs_off, cause);
            }
        }
        if deadline.has_passed() {
            *lock(&self.queue.ran_out) = Some(now());
            if wait.lack.is_some()
                && (!may_await_a_turn || deadline.for_arbiter() >= self.pod.limits.max_pause())
            {
                *lock(&self.queue.pause_ran_out) = Some(now());
            }
        }
        Err(Failure::OUT_OF_MEMORY)
    }

    /// Advances the deadline. Returns the answer if the process must now leave the card for another pod's sake.
    fn look<'a>(&self, wait: &mut Wait, deadline: &mut Deadline, ticket: u64) -> Answer<'a> {
        let (ledger, Wait { want, asker, .. }) = (self.pod.ledger, *wait);
        self.pod.limits.catch_up(ledger.grant_bell());
        let held = self.books().charge(want.card);
        let size = held + want.bytes;
        // A process whose limit was lowered under it is kept whole, in case that is undone.
        let is_shut_out =
            asker.is_wake && size > self.pod.limits.most(want.card) && self.pod.limits.could_borrow();
        let is_in_the_way = !held.is_zero() && !self.owed_while_waiting(want.card, size).is_zero();
        // Progress is an earlier want being served, or memory being on its way.
        let served = ledger.last_served();
        let moved = std::mem::replace(&mut wait.last_served, served) != served && served < ticket;
        match self.lack(&want).or(is_shut_out.then_some(Lack::Borrowed)) {
            None => deadline.advance(now(), moved || self.slot.another_is_moving()),
            Some(lack) => {
                let patience = self.patience_for(
                    lack,
                    &Want { patient: wait.may_await_a_turn && !asker.backs_off, ..want },
                    asker.is_wake,
                );
                let step =
                    deadline.await_arbiter(now(), patience, is_in_the_way && self.withholds(want.card));
                if lack == Lack::Borrowed && ticket != u64::MAX {
                    ledger.count_pause(step);
                }
                wait.lack = Some(lack);
            }
        }
        if now() >= wait.next_ring {
            wait.next_ring = now() + RING_EVERY;
            self.pod.ring_arbiter(want.card);
        }
        let is_due = asker.can_pause && now() >= want.since + POLL && !deadline.has_passed();
        (is_in_the_way && is_due).then_some(Waited::Pause(size))
    }

    fn queue_for<'a>(&'a self, wait: &mut Wait<'a>, deadline: &mut Deadline) -> Answer<'a> {
        let (ledger, Wait { card, want, asker, .. }) = (self.pod.ledger, *wait);
        while self.books().charge(card.index) + want.bytes > self.pod.limits.most(card.index) {
            if !(asker.is_wake && self.pod.limits.could_borrow()) || deadline.has_passed() {
                return None;
            }
            if let Some(leave) = self.look(wait, deadline, 0) {
                return Some(leave);
            }
            std::thread::sleep(POLL);
        }
        let _turn = loop {
            if let Ok(turn) = self.queue.turn.try_lock() {
                break turn;
            }
            let is_courteous = now() < want.since + COURTESY;
            let spare = if is_courteous { ledger.wanted_before(card.index, None) } else { Bytes::ZERO };
            let leave = self.look(wait, deadline, u64::MAX);
            match self.take_room(card, want.bytes, spare) {
                Some(reservation) => return Some(Waited::Room(reservation)),
                None if deadline.has_passed() || leave.is_some() => return leave,
                None => std::thread::sleep(Duration::from_millis(1)),
            }
        };
        loop {
            let ticket = self.slot.begin_want(wait.want);
            wait.next_ring = now();
            let answer = self.slot.await_want(ticket, POLL, |verdict| {
                let leave = self.look(wait, deadline, ticket);
                let answer =
                    self.attempt(card, Want { ticket, ..wait.want }, verdict, deadline).or(leave.map(Some));
                if answer.is_none() {
                    self.take_part(wait);
                }
                answer
            });
            // A refusal of just now may have taken the rest of a job that was stopped to be stopped still. One from
            // the sidecar says nothing of what the arbiter may yet give.
            let goes_on = deadline.is_recovering() || self.lack(&wait.want).is_some();
            if answer.is_some() || want.retries || deadline.has_passed() || !goes_on {
                return answer;
            }
            std::thread::sleep(POLL);
        }
    }

    /// Uses the room that has been made so far. Only a lone waiter does, since two could each get half.
    fn take_part(&self, wait: &mut Wait) {
        let (ledger, Wait { card, want, asker, .. }) = (self.pod.ledger, *wait);
        let Some(fill) = asker.fills_part else { return };
        let used = ledger.used(card.index);
        wait.is_being_served |= used < wait.used_at_first && self.slot.another_is_moving();
        if !wait.is_being_served
            || ledger.wanted_before(card.index, None) > want.bytes
            || self.pod.limits.bounds(card.index).standing(now()) != Standing::Served
        {
            return;
        }
        let mut rest = want.bytes;
        // The want falls before the charge rises, or the sidecar could count the part twice and refuse.
        let filled = fill(self, want.bytes.min(self.pod.limits.on(card.index) - used), &mut |part| {
            rest -= part;
            self.slot.resize_want(rest);
            self.take_room(card, part, Bytes::ZERO)
        });
        if filled.is_ok() {
            wait.want.bytes = rest;
        } else {
            wait.asker.fills_part = None;
            self.slot.resize_want(want.bytes);
        }
    }

    /// One look by a waiter. `None` means that it goes on waiting.
    fn attempt<'a>(
        &'a self,
        card: &'a Card,
        want: Want,
        verdict: Option<Verdict>,
        deadline: &Deadline,
    ) -> Option<Answer<'a>> {
        let (ledger, bounds) = (self.pod.ledger, self.pod.limits.bounds(card.index));
        let dying = ledger.reap();
        let ladder = ledger.pacing().reclaim != Reclaim::Off && ledger.sidecar_is_expected();
        let fits_alone = ledger.used(card.index) + want.bytes <= bounds.reach(now(), want.borrows);
        // Nobody is moved to lend memory to a caller that would empty its cache instead.
        let is_refused =
            verdict == Some(Verdict::Refuse) || (want.retries && self.lack(&want) == Some(Lack::Borrowed));
        let over = is_refused || deadline.has_passed() || !(ladder || dying || fits_alone);
        // Nobody is refused while there is room, even if it is being saved up for an earlier want. None is saved
        // for one that is waiting for a turn.
        let in_turn = !over
            && matches!(verdict, None | Some(Verdict::Park))
            && bounds.standing(now()) == Standing::Served;
        let spare = if in_turn { ledger.wanted_before(card.index, Some(want.ticket)) } else { Bytes::ZERO };
        let returned =
            || bounds.is_returned(now()) && fits_alone && self.is_really_free(card.index, want.bytes);
        let room = self.take_room(card, want.bytes, spare);
        if let Some(reservation) = room
            .or_else(|| returned().then(|| self.take_room_under(card, want.bytes, bounds.memory - spare))?)
        {
            self.slot.note_served(want.ticket);
            return Some(Some(Waited::Room(reservation)));
        }
        if over {
            Some(None)
        } else {
            (verdict == Some(Verdict::Park) && want.can_park).then_some(Some(Waited::Park))
        }
    }
}
