//! Memory and events that cross to other processes. They are charged to their owner alone, and while any
//! is live neither side may be parked: the driver's restore would fail for good.

use gpuslice_api::Bytes;

use super::call::{Call, Pointer};
use super::pointers::keep_on_card;
use crate::accounting;
use crate::accounting::books::Books;
use crate::agent;
use crate::backing::exports::{self, Ticket};
use crate::backing::{imports, plain};
use crate::driver::status::{Failure, Result};
use crate::residency::swap;

/// Makes the call and, if it succeeds, notes it and tells the other processes at once.
pub fn noting(call: impl FnOnce() -> Result, note: impl FnOnce(&mut Books)) -> Result {
    let accounting = agent::attached()?;
    call()?;
    note(&mut accounting.books());
    accounting.publish_blockers();
    Ok(())
}

pub fn export_block(call: &Call, out: Pointer<Ticket>, address: u64) -> Result {
    if let Some(extent) = plain::containing(address).filter(|_| !out.is_null()) {
        let accounting = agent::attached()?;
        accounting.cards.here()?;
        let export = || exports::export(address).map(|ticket| out.write(ticket));
        return noting(export, |books| _ = books.exported.insert(extent.start))
            .map(|()| swap::note_movable(accounting));
    }
    noting(
        || call.forward(),
        |books| {
            if books.blocks.get(address).is_some() {
                books.exported.insert(address);
            } else {
                books.exported_for_good = true;
            }
        },
    )
}

pub fn export_event(call: &Call, _handle: Pointer<u8>, event: u64) -> Result {
    noting(
        || call.forward(),
        |books| {
            books.exported.insert(event);
        },
    )
}

/// An import of memory that its owner has mapped is no reason against parking: we can map it again.
pub fn open_block(call: &Call, out: Pointer<u64>, flags: u32) -> Result {
    // SAFETY: the handle is the one argument that is passed by value.
    let ticket: Ticket = unsafe { call.by_value() };
    if !ticket.is_ours() {
        return open(call, out);
    }
    let accounting = agent::attached()?;
    let (card, context) = accounting.cards.here()?;
    if out.is_null() || flags > 1 {
        return Err(Failure::INVALID_VALUE);
    }
    imports::open(accounting, card, context, ticket).map(|address| out.write(address))
}

pub fn close_block(call: &Call, address: u64) -> Result {
    let Some(accounting) = accounting::get() else { return call.forward() };
    let Some(result) = imports::close(accounting, address) else { return close(call, address) };
    accounting.books().imported.remove(&address);
    result
}

/// `cuMemGetHandleForAddressRange`, which gives a device other than the card a way to the memory.
pub fn export_range(call: &Call, _handle: u64, address: u64, bytes: Bytes) -> Result {
    export_for_good(call).map(|()| keep_on_card(address, bytes))
}

/// `cuIpcOpenEventHandle`, and `cuIpcOpenMemHandle` with a handle of the driver's.
pub fn open(call: &Call, out: Pointer<u64>) -> Result {
    noting(|| call.forward(), |books| *books.imported.entry(out.read().unwrap_or_default()).or_default() += 1)
}

/// `cuIpcCloseMemHandle` and `cuEventDestroy`. The books go first, since another thread may open something
/// at the same address at once. Nothing is parked until this call has left the gate.
pub fn close(call: &Call, address: u64) -> Result {
    let Some(accounting) = accounting::get() else { return call.forward() };
    let (exported, imported) = {
        let mut books = accounting.books();
        let open = books.imported.remove(&address);
        if let Some(open @ 2..) = open {
            books.imported.insert(address, open - 1);
        }
        (books.exported.remove(&address), open.is_some())
    };
    let result = call.forward();
    if result.is_err() {
        let mut books = accounting.books();
        books.exported_for_good |= exported;
        books.imported_for_good |= imported;
    }
    result
}

/// What goes out in a way whose end we cannot see.
pub fn export_for_good(call: &Call) -> Result {
    noting(|| call.forward(), |books| books.exported_for_good = true)
}

pub fn import_for_good(call: &Call) -> Result {
    noting(|| call.forward(), |books| books.imported_for_good = true)
}
