//! Reserving room in the budget before the driver is called, and waiting for it when there is none.

use std::cell::Cell;
use std::fmt::Write;
use std::mem::ManuallyDrop;
use std::sync::Mutex;
use std::time::Duration;

use gpuslice_api::{Bytes, Reclaim};
use gpuslice_ledger::{Kind, Verdict, Want, now};

use super::Accounting;
use super::books::Books;
use super::cards::Card;
use crate::driver::status::{Failure, Result};
use crate::os::arch::per_thread;
use crate::os::caller;
use crate::os::{self, lock};

/// How often a waiter looks, though nobody rang: the dead do not.
const POLL: Duration = Duration::from_millis(10);
/// How long a thread gives way to another of its own process that is waiting.
const COURTESY: Duration = Duration::from_millis(100);
/// The least time between two refusal messages of one process.
const QUIET: Duration = Duration::from_secs(5);
/// What a thread asks for this soon after an early refusal is part of its retry.
const RETRY_WINDOW: Duration = Duration::from_secs(1);
/// How many holders a refusal names.
const NAMED: usize = 4;

// The size that this thread was refused early, and until when its requests are part of the retry.
per_thread!(fn retrying() -> Cell<(Bytes, Duration)> = "gpuslice_retrying");

#[derive(Default)]
pub struct Queue {
    /// A process has one want in the ledger, and its threads take turns at it.
    turn: Mutex<()>,
    times: Mutex<Times>,
}

#[derive(Default)]
struct Times {
    /// When a wait last ran out. For a while after, busy processes are not waited for again, or a program
    /// that tries many sizes would pay the deadline for each.
    ran_out: Option<Duration>,
    told: Option<Duration>,
}

/// Room that is charged to this process for a call in progress. What is not spent is given back.
pub struct Reservation<'a> {
    accounting: &'a Accounting,
    pub card: &'a Card,
    bytes: Bytes,
}

impl Reservation<'_> {
    /// Turns `bytes` of the room into whatever `change` charges, in one step.
    #[inline]
    pub fn spend<T>(&mut self, bytes: Bytes, change: impl FnOnce(&mut Books) -> T) -> T {
        self.accounting.enter(self.card.index, |books| {
            self.release_in(books, bytes);
            change(books)
        })
    }

    /// Turns all of the room into whatever `change` charges.
    #[inline]
    pub fn commit<T>(mut self, change: impl FnOnce(&mut Books) -> T) -> T {
        self.spend(self.bytes, change)
    }

    /// The same, where `change` charges one kind of data alone.
    #[inline(always)]
    pub fn commit_data(self, kind: Kind, change: impl FnOnce(&mut Books)) {
        let Self { accounting, card, bytes } = *ManuallyDrop::new(self);
        accounting.enter_data(card.index, kind, |books| {
            books.accounts.on(card.index, |account| account.unreserve(bytes));
            change(books);
        });
    }

    /// Gives up `bytes` of the room, in books that the caller holds and will publish.
    pub fn release_in(&mut self, books: &mut Books, bytes: Bytes) {
        let bytes = bytes.min(self.bytes);
        self.bytes -= bytes;
        books.accounts.on(self.card.index, |account| account.unreserve(bytes));
    }

    /// Turns all of the room into what the card's pools and graphs now hold.
    pub fn commit_to_pools(mut self) {
        let bytes = std::mem::take(&mut self.bytes);
        self.accounting.measure_pools(self.card, |books| {
            books.accounts.on(self.card.index, |account| account.unreserve(bytes));
        });
    }
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        if !self.bytes.is_zero() {
            self.spend(self.bytes, |_| ());
        }
    }
}

impl Accounting {
    /// Reserves room, waiting if the ladder may yet make some.
    #[inline]
    pub fn reserve<'a>(&'a self, card: &'a Card, bytes: Bytes) -> Result<Reservation<'a>> {
        self.try_reserve(card, bytes).map_or_else(|| self.wait_for_room(card, bytes, false), Ok)
    }

    /// As `reserve`, for the calls that PyTorch's caching allocator makes again after a refusal.
    #[inline]
    pub fn reserve_retriable<'a>(&'a self, card: &'a Card, bytes: Bytes) -> Result<Reservation<'a>> {
        self.try_reserve(card, bytes).map_or_else(|| self.wait_for_room(card, bytes, caller::retries()), Ok)
    }

    /// Reserves room that is free and that nobody waits for.
    #[inline]
    pub fn try_reserve<'a>(&'a self, card: &'a Card, bytes: Bytes) -> Option<Reservation<'a>> {
        self.take_room(card, bytes, self.pod.ledger.wanted_before(card.index, None))
    }

    /// Reserves room if that leaves `spare` for others.
    #[inline]
    fn take_room<'a>(&'a self, card: &'a Card, bytes: Bytes, spare: Bytes) -> Option<Reservation<'a>> {
        let reservation = || Reservation { accounting: self, card, bytes };
        if bytes.is_zero() {
            return Some(reservation());
        }
        let mut books = self.books();
        let new_height = || {
            books
                .accounts
                .get(card.index)
                .is_some_and(|account| books.charge(card.index) + bytes > account.high_water)
        };
        if self.meter.is_due(card.index, new_height) {
            drop(books);
            self.measure(card);
            books = self.books();
        }
        let limit = self.pod.limits.on(card.index) - spare;
        let total = books.charge(card.index) + bytes;
        let reserved = books.accounts.on(card.index, |account| {
            let fits = self.seat.try_charge(card.index, total, limit);
            if fits {
                account.reserve(bytes);
                account.high_water = account.high_water.max(total);
            }
            fits
        });
        reserved.then(reservation)
    }

    #[cold]
    fn wait_for_room<'a>(
        &'a self,
        card: &'a Card,
        bytes: Bytes,
        caller_retries: bool,
    ) -> Result<Reservation<'a>> {
        let ledger = self.pod.ledger;
        let (early, since) = (caller_retries && self.may_refuse_early(card, bytes), now());
        let max_wait = ledger.pacing().max_wait;
        let patient =
            lock(&self.queue.times).ran_out.is_none_or(|then| now().saturating_sub(then) > max_wait);
        let want = Want { ticket: 0, card: card.index, bytes, since, retries: early, patient };

        self.pod.limits.follow_grant();
        ledger.reap();
        self.trim_pools(card);
        self.measure(card);
        if let Some(reservation) = self.try_reserve(card, bytes) {
            return Ok(reservation);
        }
        let own = self.books().charge(card.index);
        let possible = own + bytes <= self.pod.limits.on(card.index);
        let deadline = since + max_wait;
        if let Some(reservation) = possible.then(|| self.queue_for(card, want, deadline)).flatten() {
            ledger.count_wait_granted(now().saturating_sub(since));
            if caller_retries && !early {
                // One tensor can take many calls, and each must be treated as part of the retry.
                retrying().set((Bytes::ZERO, now() + RETRY_WINDOW));
            }
            return Ok(reservation);
        }
        if now() >= deadline {
            lock(&self.queue.times).ran_out = Some(now());
        }
        if want.retries {
            retrying().set((bytes, now() + RETRY_WINDOW));
        } else {
            retrying().take();
            ledger.count_refusal();
            self.explain_refusal(card, bytes);
        }
        Err(Failure::OUT_OF_MEMORY)
    }

    /// Whether PyTorch would survive a refusal, and have a cache to empty for it. It retries only once, and
    /// not at all while it fills a graph's private pool, which it also does outside a capture.
    fn may_refuse_early(&self, card: &Card, bytes: Bytes) -> bool {
        let (refused, until) = retrying().get();
        let is_retry = refused == bytes || now() < until;
        let has_data = self.books().accounts.on(card.index, |account| account.has_data());
        !is_retry && has_data && !self.books().has_captured
    }

    fn queue_for<'a>(&'a self, card: &'a Card, want: Want, deadline: Duration) -> Option<Reservation<'a>> {
        let (ledger, began) = (self.pod.ledger, now());
        let out_of_turn = || self.take_room(card, want.bytes, Bytes::ZERO);
        let _turn = loop {
            if let Ok(turn) = self.queue.turn.try_lock() {
                break turn;
            }
            let reservation =
                if now() > began + COURTESY { out_of_turn() } else { self.try_reserve(card, want.bytes) };
            if reservation.is_some() || now() >= deadline {
                return reservation;
            }
            std::thread::sleep(Duration::from_millis(1));
        };
        let ticket = self.seat.begin_want(want);
        self.seat.await_want(ticket, POLL, |verdict| {
            let dying = ledger.reap();
            let ladder = ledger.pacing().reclaim != Reclaim::Off && ledger.sidecar_is_up();
            let fits_alone = ledger.used(card.index) + want.bytes <= self.pod.limits.on(card.index);
            let over =
                verdict == Some(Verdict::Refuse) || now() >= deadline || !(ladder || dying || fits_alone);
            // Nobody is refused while there is room, even if it is being saved up for an earlier want.
            let spare = if over || verdict.is_some() {
                Bytes::ZERO
            } else {
                ledger.wanted_before(card.index, Some(ticket))
            };
            let reservation = self.take_room(card, want.bytes, spare);
            (reservation.is_some() || over).then_some(reservation)
        })
    }

    fn explain_refusal(&self, card: &Card, bytes: Bytes) {
        {
            let mut times = lock(&self.queue.times);
            if times.told.is_some_and(|then| now().saturating_sub(then) < QUIET) {
                return;
            }
            times.told = Some(now());
        }
        let mut holders = self.pod.ledger.snapshot(card.index + 1).processes;
        holders.retain(|holder| !holder.on(card.index).total.is_zero());
        holders.sort_unstable_by_key(|holder| std::cmp::Reverse(holder.on(card.index).total));
        let (named, rest) = holders.split_at(holders.len().min(NAMED));
        let mut text = String::new();
        for holder in named {
            let who = if holder.slot == self.seat.index() { "this process" } else { &holder.command };
            let _ = write!(text, "; {who} (pid {}) holds {}", holder.pid, holder.on(card.index).total);
        }
        if !rest.is_empty() {
            let _ = write!(
                text,
                "; {} others hold {}",
                rest.len(),
                rest.iter().map(|holder| holder.on(card.index).total).sum::<Bytes>()
            );
        }
        let budget = self.pod.limits.on(card.index);
        os::say(format_args!(
            "out of memory: {bytes} more does not fit the budget of {budget} on device {}{text}",
            card.device.0
        ));
    }
}
