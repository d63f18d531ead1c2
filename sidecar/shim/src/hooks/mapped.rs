//! `cuMemCreate`, with its handles and mappings.

use gpuslice_api::Bytes;
use gpuslice_ledger::Kind;

use super::call::{Call, Pointer};
use super::pointers::refuse_plain;
use super::sharing::noting;
use super::taking;
use crate::accounting::books::{Books, Id};
use crate::accounting::{self, Accounting};
use crate::backing::own;
use crate::driver::cuda::{Handle, Properties};
use crate::driver::mapping::{Access, Recipe};
use crate::driver::status::Result;
use crate::residency::{Purpose, swap};
use crate::{backing, residency};

pub fn create(call: &Call, out: Pointer<Handle>, bytes: Bytes, properties: Pointer<Properties>) -> Result {
    let Some(device) = properties.read().and_then(|properties| properties.location.device()) else {
        return call.forward().map(|()| name(&out, bytes, None));
    };
    let accounting = taking()?;
    let card = accounting.cards.get(device)?;
    let recipe: Option<Recipe> = accounting.pod.ledger.swaps().then(|| properties.cast().read()).flatten();
    let purpose = if recipe.is_some_and(Recipe::can_move) { Purpose::SwappableBlock } else { Purpose::Block };
    let reservation = residency::reserve(accounting, card, bytes, purpose)?;
    call.forward()?;
    name(&out, bytes, recipe);
    reservation.commit(|books| {
        books.mapped.create(out.read().unwrap_or_default(), Some((card.index, bytes)));
        books.accounts.on(card.index, |account| account.add(Kind::Mapped, bytes));
    });
    Ok(())
}

/// Once any piece can move, every new handle is listed, since it may equal the name of one that has.
fn name(out: &Pointer<Handle>, bytes: Bytes, recipe: Option<Recipe>) {
    if let Some(handle) = out.read().filter(|_| recipe.is_some() || backing::is_in_use()) {
        out.write(own::adopt(handle, bytes, recipe));
    }
}

/// Makes a call whose argument `at` is a handle.
fn forward_handle(call: &Call, at: usize, fix: bool) -> Result {
    let result = call.forward_with(at, own::translate(Handle(call.word(at)), fix)?.0);
    accounting::get().into_iter().for_each(swap::note_movable);
    result
}

pub fn import(call: &Call, out: Pointer<Handle>) -> Result {
    let import = || call.forward().map(|()| name(&out, Bytes::ZERO, None));
    noting(import, |books| books.mapped.create(out.read().unwrap_or_default(), None))
}

/// What goes out as a file descriptor lives for as long as any copy of that does.
pub fn export(call: &Call) -> Result {
    let note = |books: &mut Books| {
        books.exported_for_good = true;
        books.mapped.export(Handle(call.word(1)));
    };
    noting(|| forward_handle(call, 1, true), note)
}

pub fn properties(call: &Call) -> Result {
    forward_handle(call, 1, false)
}

pub fn retain(call: &Call, out: Pointer<Handle>, address: u64) -> Result {
    refuse_plain(address)?;
    let retain = || {
        let listed = (!out.is_null()).then(|| own::retain(address)).flatten();
        listed.inspect(|name| out.write(*name)).map_or_else(|| call.forward(), |_| Ok(()))
    };
    noting(retain, |books| books.mapped.retain(out.read().unwrap_or_default(), address))
}

pub fn map(call: &Call, address: u64, bytes: Bytes, offset: Bytes, handle: Handle) -> Result {
    let map = || forward_handle(call, 3, false).map(|()| own::note_mapping(handle, address, bytes, offset));
    noting(map, |books| books.mapped.map(address, handle))
}

pub fn set_access(call: &Call, address: u64, bytes: Bytes, accesses: Pointer<Access>, count: u64) -> Result {
    refuse_plain(address).and_then(|()| call.forward())?;
    let accesses = (0..count as usize).filter_map(|at| accesses.item(at).read());
    accesses.for_each(|access| own::note_access(address, bytes, access));
    accounting::get().into_iter().for_each(swap::note_movable);
    Ok(())
}

pub fn release(call: &Call, handle: Handle) -> Result {
    let found = accounting::get()
        .and_then(|accounting| Some((accounting, accounting.books().mapped.take_handle(handle)?)));
    let release = || own::release(handle).unwrap_or_else(|| call.forward());
    let Some((accounting, id)) = found else { return release() };
    let_go(accounting, release, &[id]).inspect_err(|_| accounting.books().mapped.put_back_handle(handle, id))
}

pub fn unmap(call: &Call, address: u64, bytes: Bytes) -> Result {
    let Some(accounting) = accounting::get() else { return call.forward() };
    refuse_plain(address)?;
    let mappings = accounting.books().mapped.take_mappings(address, bytes);
    let ids: Vec<Id> = mappings.iter().map(|(_, id)| *id).collect();
    let unmap = || own::unmap(address, bytes, || call.forward()).map(|()| swap::note_movable(accounting));
    let_go(accounting, unmap, &ids).inspect_err(|_| accounting.books().mapped.put_back_mappings(mappings))
}

/// Makes a call that drops one reference to each of `ids`, and credits those that had no other.
fn let_go(accounting: &Accounting, call: impl FnOnce() -> Result, ids: &[Id]) -> Result {
    let charges = |books: &Books| ids.iter().filter_map(|id| books.mapped.charge(*id)).collect::<Vec<_>>();
    let at_stake = {
        let mut books = accounting.books();
        let at_stake = charges(&books);
        at_stake
            .iter()
            .for_each(|(card, bytes)| books.accounts.on(*card, |account| account.begin_leaving(*bytes)));
        at_stake
    };
    let result = call();
    let may_be_imported = ids.iter().any(|id| accounting.books().mapped.is_exported(*id));
    let silent_since = if may_be_imported { accounting.slot.await_importers() } else { None };
    let mut books = accounting.books();
    at_stake.iter().for_each(|(card, bytes)| books.accounts.on(*card, |account| account.end_leaving(*bytes)));
    for id in ids.iter().filter(|_| result.is_ok()) {
        let silent_since = silent_since.filter(|_| books.mapped.is_exported(*id));
        if let Some((card, bytes)) = books.mapped.drop_reference(*id) {
            books.accounts.on(card, |account| account.remove(Kind::Mapped, bytes));
            books.hand_over(card, bytes, silent_since);
            accounting.publish(&books, card);
        }
    }
    result
}
