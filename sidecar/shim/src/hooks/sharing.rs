//! Memory and events that cross to other processes. They are charged to their owner alone, and while any
//! is live neither side may be parked: the driver's restore would fail for good.

use super::call::{Call, Pointer};
use crate::accounting;
use crate::accounting::books::Books;
use crate::agent;
use crate::driver::status::Result;

/// Makes the call and, if it succeeds, notes it and tells the other processes at once.
pub fn noting(call: &Call, note: impl FnOnce(&mut Books)) -> Result {
    let accounting = agent::attached()?;
    call.forward()?;
    note(&mut accounting.books());
    accounting.publish_blockers();
    Ok(())
}

pub fn export_block(call: &Call, _handle: Pointer<u8>, address: u64) -> Result {
    noting(call, |books| {
        if books.blocks.contains(address) {
            books.exported.insert(address);
        } else {
            books.exported_for_good = true;
        }
    })
}

pub fn export_event(call: &Call, _handle: Pointer<u8>, event: u64) -> Result {
    noting(call, |books| {
        books.exported.insert(event);
    })
}

/// `cuIpcOpenMemHandle` and `cuIpcOpenEventHandle`.
pub fn open(call: &Call, out: Pointer<u64>) -> Result {
    noting(call, |books| *books.imported.entry(out.read().unwrap_or_default()).or_default() += 1)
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

/// What goes out as a file descriptor lives for as long as any copy of that does.
pub fn export_for_good(call: &Call) -> Result {
    noting(call, |books| books.exported_for_good = true)
}

pub fn import_for_good(call: &Call) -> Result {
    noting(call, |books| books.imported_for_good = true)
}
