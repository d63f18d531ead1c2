//! Waiting for room when there is none.

use std::cell::Cell;
use std::sync::Mutex;
use std::time::Duration;

use gpuslice_api::{Bytes, Reclaim};
use gpuslice_ledger::{Verdict, Want, now};

use super::Accounting;
use super::cards::Card;
use super::deadline::Deadline;
use super::room::Reservation;
use crate::driver::status::{Failure, Result};
use crate::os::arch::per_thread;
use crate::os::lock;

/// How often a waiter looks, though nobody rang: the dead do not.
const POLL: Duration = Duration::from_millis(10);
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
    /// It can leave the card while it waits.
    pub can_park: bool,
}

impl Asker {
    /// Whether this thread's request is part of its answer to an early refusal.
    pub fn is_retrying(bytes: Bytes) -> bool {
        let (refused, until) = retrying().get();
        refused == bytes || now() < until
    }
}

enum Answer<'a> {
    Room(Reservation<'a>),
    Refusal,
    Park,
}

impl Accounting {
    /// Reserves room, waiting if the ladder may yet make some.
    #[inline]
    pub fn reserve<'a>(&'a self, card: &'a Card, bytes: Bytes) -> Result<Reservation<'a>> {
        self.reserve_unless_in_the_way(card, bytes, false)?.ok_or(Failure::OUT_OF_MEMORY)
    }

    /// The same. If it `can_park`, `None` means that it must leave the card and ask again.
    #[inline]
    pub fn reserve_unless_in_the_way<'a>(
        &'a self,
        card: &'a Card,
        bytes: Bytes,
        can_park: bool,
    ) -> Result<Option<Reservation<'a>>> {
        let wait = || self.wait_for_room(card, bytes, Asker { can_park, ..Asker::default() });
        self.try_reserve(card, bytes)
            .or_else(|| self.try_afresh(card, bytes))
            .map_or_else(wait, |room| Ok(Some(room)))
    }

    /// Brings the limit and the charges up to date, and tries again.
    #[cold]
    pub fn try_afresh<'a>(&'a self, card: &'a Card, bytes: Bytes) -> Option<Reservation<'a>> {
        self.refusals.withdraw();
        self.pod.limits.follow_grant();
        self.pod.ledger.reap();
        self.trim_pools(card);
        self.measure(card);
        self.try_reserve(card, bytes)
    }

    /// Gives `None` if the process must leave the card and ask again.
    #[cold]
    pub fn wait_for_room<'a>(
        &'a self,
        card: &'a Card,
        bytes: Bytes,
        asker: Asker,
    ) -> Result<Option<Reservation<'a>>> {
        if let Some(reservation) = self.try_reserve(card, bytes) {
            return Ok(Some(reservation));
        }
        let (ledger, since) = (self.pod.ledger, now());
        let (pacing, Asker { refuse_early, can_park, .. }) = (ledger.pacing(), asker);
        let patient =
            lock(&self.queue.ran_out).is_none_or(|then| since.saturating_sub(then) > pacing.max_wait);
        let want =
            Want { ticket: 0, card: card.index, bytes, since, retries: refuse_early, patient, can_park };
        let mut deadline = Deadline::new(pacing, since);
        let possible = self.books().charge(card.index) + bytes <= self.pod.limits.on(card.index);
        match if possible { self.queue_for(card, want, &mut deadline) } else { Answer::Refusal } {
            Answer::Park => return Ok(None),
            Answer::Room(reservation) => {
                ledger.count_wait_granted(now().saturating_sub(since));
                self.books().accounts.on(card.index, |account| account.reports.note_wait(bytes));
                if asker.retries && !refuse_early {
                    // One tensor can take many calls, and each must be treated as part of the retry.
                    retrying().set((Bytes::ZERO, now() + RETRY_WINDOW));
                }
                return Ok(Some(reservation));
            }
            Answer::Refusal if refuse_early => retrying().set((bytes, now() + RETRY_WINDOW)),
            Answer::Refusal => {
                retrying().take();
                self.refuse(card, bytes, asker.backs_off);
            }
        }
        if deadline.has_passed() {
            *lock(&self.queue.ran_out) = Some(now());
        }
        Err(Failure::OUT_OF_MEMORY)
    }

    fn queue_for<'a>(&'a self, card: &'a Card, want: Want, deadline: &mut Deadline) -> Answer<'a> {
        let (ledger, mut last_served) = (self.pod.ledger, self.pod.ledger.last_served());
        // Progress is an earlier want being served, or memory being on its way.
        let mut look = |deadline: &mut Deadline, ticket: u64| {
            let served = ledger.last_served();
            let moved = std::mem::replace(&mut last_served, served) != served && served < ticket;
            deadline.advance(now(), moved || self.seat.another_is_moving());
        };
        let _turn = loop {
            if let Ok(turn) = self.queue.turn.try_lock() {
                break turn;
            }
            let is_courteous = now() < want.since + COURTESY;
            let spare = if is_courteous { ledger.wanted_before(card.index, None) } else { Bytes::ZERO };
            look(deadline, u64::MAX);
            match self.take_room(card, want.bytes, spare) {
                Some(reservation) => return Answer::Room(reservation),
                None if deadline.has_passed() => return Answer::Refusal,
                None => std::thread::sleep(Duration::from_millis(1)),
            }
        };
        loop {
            let ticket = self.seat.begin_want(want);
            let answer = self.seat.await_want(ticket, POLL, |verdict| {
                look(deadline, ticket);
                self.attempt(card, Want { ticket, ..want }, verdict, deadline)
            });
            // A refusal of just now may have taken the rest of a job that was stopped to be stopped still.
            if !matches!(answer, Answer::Refusal)
                || want.retries
                || deadline.has_passed()
                || !deadline.is_recovering()
            {
                return answer;
            }
            std::thread::sleep(POLL);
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
        let ledger = self.pod.ledger;
        let dying = ledger.reap();
        let ladder = ledger.pacing().reclaim != Reclaim::Off && ledger.sidecar_is_expected();
        let fits_alone = ledger.used(card.index) + want.bytes <= self.pod.limits.on(card.index);
        let over =
            verdict == Some(Verdict::Refuse) || deadline.has_passed() || !(ladder || dying || fits_alone);
        // Nobody is refused while there is room, even if it is being saved up for an earlier want.
        let in_turn = !over && matches!(verdict, None | Some(Verdict::Park));
        let spare = if in_turn { ledger.wanted_before(card.index, Some(want.ticket)) } else { Bytes::ZERO };
        if let Some(reservation) = self.take_room(card, want.bytes, spare) {
            self.seat.note_served(want.ticket);
            return Some(Answer::Room(reservation));
        }
        if over { Some(Answer::Refusal) } else { (verdict == Some(Verdict::Park)).then_some(Answer::Park) }
    }
}
