//! Step 2 of the ladder: giving back the stacks that a context reserves for every thread of its card.
//!
//! A stray context, on a card where the process has no data, is shrunk even while the process works on
//! another card, and stays so until it is used.

use gpuslice_api::Bytes;
use gpuslice_ledger::Outcome;

use crate::books::ContextEntry;
use crate::cuda::{self, Context};
use crate::gate::{ACTIVE_LANES, Lane};
use crate::process::{Card, Process};
use crate::room::Reservation;
use crate::status::Result;

impl Process {
    /// Shrinks every context, if the process is idle.
    pub fn shrink(&self, still_idle: impl Fn() -> bool) -> Outcome {
        self.while_quiet(ACTIVE_LANES, still_idle, |_| self.shrink_cards(self.cards()))
    }

    /// Shrinks the stray contexts, between two launches.
    pub fn shrink_strays(&self) -> Outcome {
        let is_stray = |card: &&Card| self.books().accounts.is_stray(card.index);
        if !self.cards().any(|card| is_stray(&card)) {
            return Outcome::Busy;
        }
        self.while_closed(&[Lane::Work], |_| {
            let is_quiet = |card: &&Card| {
                !self.contexts_on(card).iter().any(|entry| self.has_queued_work(entry.context))
            };
            self.shrink_cards(self.cards().filter(is_stray).filter(is_quiet))
        })
    }

    fn contexts_on(&self, card: &Card) -> Vec<ContextEntry> {
        self.books().contexts_on(card.index).copied().collect()
    }

    fn shrink_cards<'a>(&self, cards: impl Iterator<Item = &'a Card>) -> Outcome {
        let mut outcome = Outcome::Done;
        for card in cards {
            self.measure(card);
            let resident = || self.books().accounts.on(card.index, |account| account.resident());
            let before = resident();
            for entry in self.contexts_on(card).iter().filter(|entry| entry.shrunk_from.is_none()) {
                let limit = entry.context.with(cuda::stack_limit);
                if limit.and_then(|limit| self.set_stack(entry.context, Bytes::ZERO, Some(limit))).is_err() {
                    outcome = Outcome::Failed;
                }
            }
            self.measure(card);
            let freed = before - resident();
            self.enter(card.index, |books| {
                books.accounts.on(card.index, |account| account.shrunk_by += freed)
            });
        }
        outcome
    }

    /// Whether a call of this thread's needs the stacks that were given back on `card`.
    pub(super) fn needs_stacks_on(&self, card: &Card) -> bool {
        let books = self.books();
        let (shrunk, stray) = (
            books.contexts_on(card.index).any(|entry| entry.shrunk_from.is_some()),
            books.accounts.is_stray(card.index),
        );
        drop(books);
        shrunk && (!stray || cuda::Device::current() == Ok(card.device))
    }

    /// Puts back the stacks on the card of `room`.
    pub(super) fn unshrink(&self, room: Reservation) -> Result {
        let card = room.card;
        for entry in self.contexts_on(card) {
            entry.shrunk_from.map_or(Ok(()), |limit| self.set_stack(entry.context, limit, None))?;
        }
        room.commit(|books| {
            books.accounts.on(card.index, |account| {
                let stacks = std::mem::take(&mut account.shrunk_by);
                account.presume(stacks);
            });
        });
        Ok(())
    }

    fn set_stack(&self, context: Context, limit: Bytes, shrunk_from: Option<Bytes>) -> Result {
        context.with(|| cuda::set_stack_limit(limit))?;
        if let Some(entry) = self.books().context_mut(context) {
            (entry.stack, entry.shrunk_from) = (limit, shrunk_from);
        }
        Ok(())
    }
}
