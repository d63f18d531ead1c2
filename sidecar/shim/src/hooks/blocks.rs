//! Plain, pitched and managed memory.

use gpuslice_api::Bytes;
use gpuslice_ledger::Kind;

use super::call::{Call, Pointer};
use super::taking;
use crate::accounting::books::{Block, PAGE};
use crate::accounting::{self, Accounting};
use crate::backing::plain::{self, Freed};
use crate::driver::cuda::Relaxed;
use crate::driver::mapping::Recipe;
use crate::driver::status::Result;
use crate::residency::{Purpose, swap};
use crate::{backing, residency};

/// The driver's pitch is a multiple of this.
const PITCH: Bytes = Bytes::new(512);
/// Wider rows may be more than a device takes, which only the driver knows.
const WIDEST: Bytes = Bytes::mib(1024);

/// Reserves for `expected` bytes, and charges the `actual` size that is known after the call.
#[inline]
fn take(
    call: &Call,
    out: &Pointer<u64>,
    kind: Kind,
    expected: Bytes,
    actual: impl FnOnce() -> Bytes,
) -> Result {
    let accounting = taking()?;
    let (card, context) = accounting.cards.here()?;
    if kind == Kind::Managed {
        accounting.admit_managed(card, expected)?;
    }
    let reservation = residency::reserve(accounting, card, expected.round_up(PAGE), Purpose::Block)?;
    call.forward()?;
    if let Some(address) = out.read().filter(|address| *address != 0) {
        let block = Block { bytes: actual(), card: card.index, kind, context };
        reservation.commit_data(kind, |books| books.add_block(address, block));
    }
    Ok(())
}

pub fn allocate(call: &Call, out: Pointer<u64>, bytes: Bytes) -> Result {
    map(&out, bytes).unwrap_or_else(|| take(call, &out, Kind::Allocated, bytes, || bytes))
}

/// Takes memory that can be swapped. `None` leaves the call to the driver.
#[inline]
fn map(out: &Pointer<u64>, bytes: Bytes) -> Option<Result> {
    let accounting = accounting::get().filter(|each| bytes >= plain::SMALLEST && each.pod.ledger.swaps())?;
    // During a capture the driver refuses plain memory, except to a thread that has asked it not to.
    let is_capturing = !accounting.books().captures.is_empty();
    let (card, context) = accounting.cards.here().ok()?;
    let recipe = Recipe::plain(card.device)
        .filter(|_| !out.is_null() && (!is_capturing || Relaxed::new().already()))?;
    Some(taking().and_then(|accounting| {
        let block = Block { bytes: bytes.round_up(PAGE), card: card.index, kind: Kind::Allocated, context };
        let reservation = residency::reserve(accounting, card, block.bytes, Purpose::SwappableBlock)?;
        let address = plain::allocate(recipe, context, bytes)?;
        reservation.commit(|books| books.add_block(address, block));
        swap::note_movable(accounting);
        out.write(address);
        Ok(())
    }))
}

pub fn allocate_pitched(
    call: &Call,
    out: Pointer<u64>,
    pitch: Pointer<u64>,
    width: Bytes,
    height: u64,
) -> Result {
    let expected = width.round_up(PITCH).times(height);
    let is_valid = !pitch.is_null() && matches!(call.word(4) as u32, 4 | 8 | 16) && width <= WIDEST;
    if let Some(result) = is_valid.then(|| map(&out, expected)).flatten() {
        return result.map(|()| pitch.write(width.round_up(PITCH).get()));
    }
    take(call, &out, Kind::Allocated, expected, || {
        pitch.read().map_or(expected, |pitch| Bytes::new(pitch).times(height))
    })
}

/// Its pages may all move to the card at any time, so all of it is charged.
pub fn allocate_managed(call: &Call, out: Pointer<u64>, bytes: Bytes) -> Result {
    take(call, &out, Kind::Managed, bytes, || bytes)
}

pub fn free(call: &Call, address: u64) -> Result {
    accounting::get().map_or_else(|| call.forward(), |accounting| give(accounting, call, address, false))
}

/// `cuMemFreeAsync` also takes plain memory, which then goes when the stream gets that far.
pub fn free_in_stream(call: &Call, address: u64) -> Result {
    accounting::get().map_or_else(|| call.forward(), |accounting| give(accounting, call, address, true))
}

#[inline]
fn give(accounting: &Accounting, call: &Call, address: u64, later: bool) -> Result {
    let (block, exported) = {
        let mut books = accounting.books();
        let block = books.blocks.take(address);
        block.inspect(|block| books.accounts.on(block.card, |account| account.begin_leaving(block.span())));
        (block, !books.exported.is_empty() && books.exported.contains(&address))
    };
    let mapped = backing::is_in_use().then(|| plain::free(accounting, address, !later)).flatten();
    // A failure there comes from queued work. The range is off its list all the same, and goes when it can.
    let (result, is_gone, later) = match mapped {
        Some(freed) => (freed.map(|_| ()), true, freed != Ok(Freed::Now)),
        None => {
            let result = call.forward();
            (result, result.is_ok(), later)
        }
    };
    let silent_since = if exported && mapped.is_none() { accounting.slot.await_importers() } else { None };
    if let Some(block) = block {
        accounting.enter_data(block.card, block.kind, |books| {
            books.accounts.on(block.card, |account| account.end_leaving(block.span()));
            if !is_gone {
                return books.blocks.put_back(address, block);
            }
            let freed = books.release_block(address, block);
            books.hand_over(block.card, freed, silent_since);
            if later && block.kind == Kind::Allocated {
                books.accounts.on(block.card, |account| account.presume(freed));
            }
        });
    }
    if mapped.is_some() {
        swap::note_sharing(accounting);
        swap::note_movable(accounting);
    }
    result
}
