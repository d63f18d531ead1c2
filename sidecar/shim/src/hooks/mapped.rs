//! `cuMemCreate`, with its handles and mappings.

use gpuslice_api::Bytes;
use gpuslice_ledger::Kind;

use super::call::{Call, Pointer};
use super::sharing::noting;
use super::taking;
use crate::accounting::books::{Books, Id};
use crate::accounting::{self, Accounting};
use crate::driver::cuda::{Handle, Properties};
use crate::driver::status::Result;
use crate::residency;

pub fn create(call: &Call, out: Pointer<Handle>, bytes: Bytes, properties: Pointer<Properties>) -> Result {
    let Some(device) = properties.read().and_then(|properties| properties.location.device()) else {
        return call.forward();
    };
    let accounting = taking()?;
    let card = accounting.cards.get(device)?;
    let reservation = residency::reserve(accounting, card, bytes, true)?;
    call.forward()?;
    reservation.commit(|books| {
        books.mapped.create(out.read().unwrap_or_default(), Some((card.index, bytes)));
        books.accounts.on(card.index, |account| account.add(Kind::Mapped, bytes));
    });
    Ok(())
}

pub fn import(call: &Call, out: Pointer<Handle>) -> Result {
    noting(call, |books| books.mapped.create(out.read().unwrap_or_default(), None))
}

pub fn retain(call: &Call, out: Pointer<Handle>, address: u64) -> Result {
    noting(call, |books| books.mapped.retain(out.read().unwrap_or_default(), address))
}

pub fn map(call: &Call, address: u64, _bytes: Bytes, _offset: Bytes, handle: Handle) -> Result {
    noting(call, |books| books.mapped.map(address, handle))
}

pub fn release(call: &Call, handle: Handle) -> Result {
    let found = accounting::get()
        .and_then(|accounting| Some((accounting, accounting.books().mapped.take_handle(handle)?)));
    let Some((accounting, id)) = found else { return call.forward() };
    let_go(accounting, call, &[id]).inspect_err(|_| accounting.books().mapped.put_back_handle(handle, id))
}

pub fn unmap(call: &Call, address: u64, bytes: Bytes) -> Result {
    let Some(accounting) = accounting::get() else { return call.forward() };
    let mappings = accounting.books().mapped.take_mappings(address, bytes);
    let ids: Vec<Id> = mappings.iter().map(|(_, id)| *id).collect();
    let_go(accounting, call, &ids).inspect_err(|_| accounting.books().mapped.put_back_mappings(mappings))
}

/// Makes a call that drops one reference to each of `ids`, and credits those that had no other.
fn let_go(accounting: &Accounting, call: &Call, ids: &[Id]) -> Result {
    let charges = |books: &Books| ids.iter().filter_map(|id| books.mapped.charge(*id)).collect::<Vec<_>>();
    let at_stake = {
        let mut books = accounting.books();
        let at_stake = charges(&books);
        at_stake
            .iter()
            .for_each(|(card, bytes)| books.accounts.on(*card, |account| account.begin_leaving(*bytes)));
        at_stake
    };
    let result = call.forward();
    if !at_stake.is_empty() && accounting.books().exported_for_good {
        accounting.seat.await_importers();
    }
    let mut books = accounting.books();
    at_stake.iter().for_each(|(card, bytes)| books.accounts.on(*card, |account| account.end_leaving(*bytes)));
    for id in ids.iter().filter(|_| result.is_ok()) {
        if let Some((card, bytes)) = books.mapped.drop_reference(*id) {
            books.accounts.on(card, |account| account.remove(Kind::Mapped, bytes));
            accounting.publish(&books, card);
        }
    }
    result
}
