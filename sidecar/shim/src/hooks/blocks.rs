//! Plain, pitched and managed memory.

use gpuslice_api::Bytes;
use gpuslice_ledger::Kind;

use super::call::{Call, Pointer};
use super::taking;
use crate::accounting::books::{Block, PAGE};
use crate::accounting::{self, Accounting};
use crate::driver::status::Result;
use crate::residency;

/// The driver's pitch is a multiple of this.
const PITCH: Bytes = Bytes::new(512);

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
    let reservation = residency::reserve(accounting, card, expected.round_up(PAGE), true)?;
    call.forward()?;
    if let Some(address) = out.read().filter(|address| *address != 0) {
        let block = Block { bytes: actual(), card: card.index, kind, context };
        reservation.commit_data(kind, |books| books.add_block(address, block));
    }
    Ok(())
}

pub fn allocate(call: &Call, out: Pointer<u64>, bytes: Bytes) -> Result {
    take(call, &out, Kind::Allocated, bytes, || bytes)
}

pub fn allocate_pitched(
    call: &Call,
    out: Pointer<u64>,
    pitch: Pointer<u64>,
    width: Bytes,
    height: u64,
) -> Result {
    let expected = width.round_up(PITCH).times(height);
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
    let result = call.forward();
    if exported {
        accounting.seat.await_importers();
    }
    if let Some(block) = block {
        accounting.enter_data(block.card, block.kind, |books| {
            books.accounts.on(block.card, |account| account.end_leaving(block.span()));
            if result.is_err() {
                return books.blocks.put_back(address, block);
            }
            let freed = books.release_block(address, block);
            if later && block.kind == Kind::Allocated {
                books.accounts.on(block.card, |account| account.presume(freed));
            }
        });
    }
    result
}
