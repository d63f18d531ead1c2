//! `cuCtxSetLimit`. Three of a context's limits take card memory in proportion to their value.

use gpuslice_api::Bytes;

use super::call::Call;
use crate::accounting::books::PAGE;
use crate::agent;
use crate::driver::cuda::{self, HEAP_LIMIT, PENDING_LAUNCH_LIMIT, STACK_LIMIT};
use crate::driver::status::Result;
use crate::residency::{self, Purpose};

/// The driver refuses a larger stack as an invalid value.
const MAX_STACK: u64 = 512 << 10;
/// What an H200 with driver 580 keeps for each launch that a kernel may have pending.
const PENDING_LAUNCH: Bytes = Bytes::new(9376);

pub fn set(call: &Call, limit: u32, value: u64) -> Result {
    match limit {
        STACK_LIMIT if value <= MAX_STACK => set_stack(call, Bytes::new(value)),
        HEAP_LIMIT => set_for_later(call, limit, value, Bytes::new(1)),
        PENDING_LAUNCH_LIMIT => set_for_later(call, limit, value, PENDING_LAUNCH),
        // The buffer for `printf` is in host memory, and the other limits take none.
        _ => call.forward(),
    }
}

/// A larger stack is taken at once, for every thread that the card can run.
fn set_stack(call: &Call, value: Bytes) -> Result {
    let accounting = agent::attached()?;
    let (card, context) = accounting.cards.here()?;
    let growth = (value - cuda::stack_limit()?).times(card.threads).round_up(PAGE);
    let reservation = residency::reserve(accounting, card, growth, Purpose::Other)?;
    call.forward()?;
    reservation.commit(|books| {
        books.accounts.on(card.index, |account| account.presume(growth));
        if let Some(entry) = books.context_mut(context) {
            entry.stack = value;
        }
    });
    accounting.measure(card);
    Ok(())
}

/// The driver takes this memory when a kernel first needs it, in a call that could not be refused for it. So
/// it is charged from now on.
fn set_for_later(call: &Call, limit: u32, value: u64, unit: Bytes) -> Result {
    let accounting = agent::attached()?;
    let (card, _) = accounting.cards.here()?;
    let (before, after) = (unit.times(cuda::limit(limit)?), unit.times(value));
    let reservation = residency::reserve(accounting, card, (after - before).round_up(PAGE), Purpose::Other)?;
    accounting.measure(card);
    call.forward()?;
    reservation.commit(|books| books.accounts.on(card.index, |account| account.expect(before, after)));
    accounting.measure(card);
    Ok(())
}
