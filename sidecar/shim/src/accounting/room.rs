//! Reserving room under the limit before the driver is called.

use std::mem::ManuallyDrop;

use gpuslice_api::Bytes;
use gpuslice_ledger::{Kind, now};

use super::Accounting;
use super::books::Books;
use super::cards::Card;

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
    /// Reserves room that is free and that nobody waits for.
    #[inline]
    pub fn try_reserve<'a>(&'a self, card: &'a Card, bytes: Bytes) -> Option<Reservation<'a>> {
        self.take_room(card, bytes, self.pod.ledger.wanted_before(card.index, None))
    }

    /// Reserves room if that leaves `spare` for others.
    #[inline]
    pub fn take_room<'a>(&'a self, card: &'a Card, bytes: Bytes, spare: Bytes) -> Option<Reservation<'a>> {
        self.take_room_under(card, bytes, self.pod.limits.on(card.index) - spare)
    }

    /// Reserves room if the pod's charges then stay within `limit`.
    #[inline]
    pub(super) fn take_room_under<'a>(
        &'a self,
        card: &'a Card,
        bytes: Bytes,
        limit: Bytes,
    ) -> Option<Reservation<'a>> {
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
        let total = books.charge(card.index) + bytes;
        let reserved = books.accounts.on(card.index, |account| {
            let fits = self.slot.try_charge(card.index, total, limit);
            if fits {
                account.reserve(bytes);
                account.high_water = account.high_water.max(total);
            }
            fits
        });
        drop(books);
        // The arbiter lowers an allowance and then reads the charges, so a charge is written before this look.
        let (limits, reservation) = (&self.pod.limits, reserved.then(reservation)?);
        let holds = limits.has_heard(self.pod.ledger.grant_bell()) && limits.on(card.index) >= limit;
        (holds || self.still_fits(card)).then_some(reservation)
    }

    #[cold]
    fn still_fits(&self, card: &Card) -> bool {
        self.pod.limits.catch_up(self.pod.ledger.grant_bell());
        self.pod.ledger.used(card.index) <= self.pod.limits.bounds(card.index).allowed(now())
    }
}
