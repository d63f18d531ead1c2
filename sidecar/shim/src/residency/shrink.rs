//! Giving back the stacks that a context reserves for every thread of its card.
//!
//! A stray context, on a card where the process has no data, is shrunk even while the process works on
//! another card, and stays so until it is used.

use gpuslice_api::Bytes;
use gpuslice_ledger::Outcome;

use super::quiet::{has_queued_work, while_closed, while_quiet};
use crate::accounting::books::{Event, Stacks};
use crate::accounting::{Accounting, Card, Reservation};
use crate::driver::cuda::{self, Context};
use crate::driver::status::Result;
use crate::driver::table::Lane;

/// Shrinks every context, if the process is idle.
pub fn all(accounting: &Accounting, still_idle: impl Fn() -> bool) -> Outcome {
    while_quiet(accounting, Lane::ACTIVE, still_idle, || shrink(accounting, accounting.cards.iter()))
}

/// Shrinks the stray contexts, between two launches.
pub fn strays(accounting: &Accounting) -> Outcome {
    let strays = || accounting.cards.iter().filter(|card| accounting.books().accounts.is_stray(card.index));
    if strays().next().is_none() {
        return Outcome::Busy;
    }
    let is_quiet = |card: &&Card| {
        let contexts = contexts_on(accounting, card);
        !has_queued_work(accounting, |context| contexts.contains(&context))
    };
    while_closed(accounting, Lane::NEEDING_STACKS, || shrink(accounting, strays().filter(is_quiet)))
}

fn contexts_on(accounting: &Accounting, card: &Card) -> Vec<Context> {
    accounting.books().contexts_on(card.index).map(|entry| entry.context).collect()
}

fn shrink<'a>(accounting: &Accounting, cards: impl Iterator<Item = &'a Card>) -> Outcome {
    let mut outcome = Outcome::Done;
    for card in cards {
        for context in contexts_on(accounting, card) {
            let is_shrunk = accounting.books().residency.is_shrunk(context);
            if !is_shrunk && shrink_one(accounting, card, context).is_err() {
                outcome = Outcome::Failed;
            }
        }
    }
    outcome
}

fn shrink_one(accounting: &Accounting, card: &Card, context: Context) -> Result {
    let measured = || {
        accounting.measure(card);
        accounting.books().accounts.on(card.index, |account| account.resident())
    };
    let (before, limit) = (measured(), context.with(cuda::stack_limit)?);
    set_stack(accounting, context, Bytes::ZERO)?;
    let stacks = Stacks { context, card: card.index, limit, bytes: before - measured() };
    accounting.transition(Event::Shrank(stacks), |_| ());
    Ok(())
}

/// Whether a call of this thread's needs the stacks that were given back on `card`.
pub(super) fn is_needed_back(accounting: &Accounting, card: &Card) -> bool {
    let books = accounting.books();
    let (shrunk, stray) =
        (books.residency.shrunk_on(card.index).count() > 0, books.accounts.is_stray(card.index));
    drop(books);
    shrunk && (!stray || cuda::Device::current() == Ok(card.device))
}

/// Puts back the stacks on the card of `room`.
pub(super) fn undo(accounting: &Accounting, room: &mut Reservation) -> Result {
    let shrunk: Vec<Stacks> = accounting.books().residency.shrunk_on(room.card.index).collect();
    for Stacks { context, card, limit, bytes } in shrunk {
        set_stack(accounting, context, limit)?;
        accounting.transition(Event::Unshrank(context), |books| {
            room.release_in(books, bytes);
            books.accounts.on(card, |account| account.presume(bytes));
        });
    }
    Ok(())
}

fn set_stack(accounting: &Accounting, context: Context, limit: Bytes) -> Result {
    context.with(|| cuda::set_stack_limit(limit))?;
    if let Some(entry) = accounting.books().context_mut(context) {
        entry.stack = limit;
    }
    Ok(())
}
