//! What this process is charged: its `books`, its slot in the `pod`'s ledger, and keeping the two the same.
//!
//! `room` reserves under the `limit` before the driver is called, `queue` waits when there is none, and
//! `measure` checks the books against the driver. `loan` says what the pod may borrow and must give back.

pub mod books;
mod cards;
mod deadline;
mod limit;
mod loan;
mod measure;
pub mod pod;
mod queue;
mod refusal;
mod room;

use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use gpuslice_api::Bytes;
use gpuslice_ledger::{Blocker, Kind, OwnSlot};
use spin::mutex::{SpinMutex, SpinMutexGuard};

use self::books::{Accounts, Books, CardIndex, Event};
pub use self::cards::{Card, DEFAULT_STACK};
pub use self::deadline::Deadline;
pub use self::loan::Bar;
pub use self::measure::Pool;
use self::pod::Pod;
pub use self::queue::{Asker, FillPart, TakePart, Waited};
pub use self::refusal::BACK_OFF;
pub use self::room::Reservation;
use crate::driver::NCCL_IN_USE;
use crate::gate::{self, Reason};
use crate::os::Leaked;

static ACCOUNTING: Leaked<Accounting> = Leaked::new();

/// Locks are taken in this order: residency's, a card's `contexts`, `handles`, the waiting turn, the meter's, `books`.
/// `books` is never held across a driver call.
pub struct Accounting {
    pub pod: &'static Pod,
    pub slot: OwnSlot,
    pub cards: cards::Cards,
    books: SpinMutex<Books>,
    pub meter: measure::Meter,
    queue: queue::Queue,
    refusals: refusal::Refusals,
    /// Held while a stream or a context may be ending, and while their handles are asked about.
    pub handles: Mutex<()>,
}

/// The process's accounting, if it has a slot.
#[inline]
pub fn get() -> Option<&'static Accounting> {
    ACCOUNTING.get()
}

/// Opens empty books for `slot`.
pub fn begin(pod: &'static Pod, slot: OwnSlot) -> &'static Accounting {
    let cards = pod.uuids().count();
    ACCOUNTING.set(Accounting {
        pod,
        slot,
        cards: cards::Cards::of(pod),
        books: SpinMutex::new(Books { accounts: Accounts::new(cards), ..Books::default() }),
        meter: measure::Meter::new(cards),
        queue: queue::Queue::default(),
        refusals: refusal::Refusals::default(),
        handles: Mutex::new(()),
    })
}

/// The slot is no longer this process's.
pub fn forget() {
    ACCOUNTING.forget();
}

impl Accounting {
    /// The books, for reading or for a change that alters no charge.
    #[inline(always)]
    pub fn books(&self) -> SpinMutexGuard<'_, Books> {
        self.books.try_lock().unwrap_or_else(|| self.await_books())
    }

    /// The books are held for nanoseconds, four times an allocation, and a lock that can wake a sleeper
    /// costs twice as much to pass. So waiters spin, then yield, and then sleep, in case the holder needs
    /// their core.
    #[cold]
    fn await_books(&self) -> SpinMutexGuard<'_, Books> {
        let mut tries = 0u32;
        loop {
            match tries {
                0..8 => (0..1 << tries).for_each(|_| std::hint::spin_loop()),
                8..32 => std::thread::yield_now(),
                _ => std::thread::sleep(Duration::from_micros(50)),
            }
            tries = tries.saturating_add(1);
            if let Some(books) = (!self.books.is_locked()).then(|| self.books.try_lock()).flatten() {
                return books;
            }
        }
    }

    /// Changes the books, and publishes a card's charge.
    #[inline]
    pub fn enter<T>(&self, card: CardIndex, change: impl FnOnce(&mut Books) -> T) -> T {
        let mut books = self.books();
        let result = change(&mut books);
        self.publish(&books, card);
        result
    }

    /// The same in fewer steps, for a change to one kind of data alone.
    #[inline(always)]
    pub fn enter_data(&self, card: CardIndex, kind: Kind, change: impl FnOnce(&mut Books)) {
        let mut books = self.books();
        change(&mut books);
        if let Some(account) = books.accounts.get(card) {
            self.slot.describe_kind(card, kind, account.of(kind));
            self.slot.set_charge(card, books.charge(card));
        }
    }

    pub fn publish(&self, books: &Books, card: CardIndex) {
        let holding = books.holding(card);
        self.slot.describe(card, &holding);
        self.slot.set_charge(card, holding.total);
    }

    /// This process's charges on all cards.
    pub fn charged(&self) -> Bytes {
        let books = self.books();
        books.accounts.iter().map(|account| account.total(books.residency.is_on_card())).sum()
    }

    /// Moves the process's memory on paper, together with whatever `change` enters, and has the ledger and
    /// the gate follow.
    pub fn transition(&self, event: Event, change: impl FnOnce(&mut Books)) {
        let mut books = self.books();
        if books.residency.apply(event) {
            change(&mut books);
            self.publish_residency(&books);
        }
    }

    pub fn publish_residency(&self, books: &Books) {
        self.pod.uuids().enumerate().for_each(|(card, _)| self.publish(books, card));
        self.slot.set_restless(books.residency.restless());
        self.slot.set_state(books.residency.state(books.contexts.len()));
        gate::set(Reason::Residency, books.residency.closed_lanes());
    }

    /// Publishes the reasons against parking that the books know of.
    pub fn publish_blockers(&self) {
        let books = self.books();
        let managed = !books.managed_pools.is_empty()
            || books.accounts.iter().any(|account| !account.of(Kind::Managed).is_zero());
        for (blocker, applies) in [
            (Blocker::Capture, !books.captures.is_empty()),
            (
                Blocker::Exported,
                books.exported_for_good || !books.exported.is_empty() || !books.still_imported.is_zero(),
            ),
            (
                Blocker::Imported,
                books.imported_for_good || !books.imported.is_empty() || books.mapped.has_imports(),
            ),
            (Blocker::Managed, managed),
        ] {
            self.slot.set_blocker(blocker, applies);
        }
        if NCCL_IN_USE.load(Relaxed) {
            self.slot.set_blocker(Blocker::Collectives, true);
        }
    }
}
