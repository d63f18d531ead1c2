//! What the program takes for plain memory.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicUsize, fence};
use std::time::Duration;

use gpuslice_api::Bytes;
use gpuslice_ledger::Kind;

use super::table::{self, GAP, Piece, PieceId, Range, Sharing, Table};
use crate::accounting::Accounting;
use crate::accounting::books::PAGE;
use crate::driver::cuda::{Context, Handle, Location};
use crate::driver::mapping::{self, READ_WRITE, Recipe};
use crate::driver::status::{Failure, Result};
use crate::os;
use crate::os::sockets::MOST_DESCRIPTORS;

/// Smaller allocations are left to the driver, which packs them into pages.
pub const SMALLEST: Bytes = PAGE;
/// A range moves in pieces of this size. Smaller ones take longer to map.
const PIECE: Bytes = Bytes::mib(512);

/// How many threads are about to wait for the card, which would break a capture that began meanwhile.
static WAITING: AtomicUsize = AtomicUsize::new(0);

/// Whether a free has given the memory back.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Freed {
    Now,
    Later,
}

/// The sizes of the pieces of a range. One message can pass a descriptor for each.
pub(super) fn pieces_of(reserved: Bytes) -> impl Iterator<Item = Bytes> {
    let size = Bytes::new(reserved.get().div_ceil(MOST_DESCRIPTORS as u64)).round_up(PAGE).max(PIECE);
    (0..reserved.get().div_ceil(size.get())).map(move |number| size.min(reserved - size.times(number)))
}

/// Reserves addresses, and maps there the handle that `make` gives for each piece.
pub(super) fn add_range(
    mut range: Range,
    location: Location,
    movable: Option<(Recipe, Kind)>,
    mut make: impl FnMut(Bytes) -> Result<Handle>,
) -> Result<u64> {
    let spare = table::open().take_spare(range.reserved);
    let start = spare.map_or_else(|| mapping::reserve_addresses(range.reserved + GAP), Ok)?;
    let (mut address, mut pieces) = (start, Vec::new());
    let made = pieces_of(range.reserved).try_for_each(|bytes| {
        let places = vec![(address, READ_WRITE)];
        let mut piece = Piece { bytes, handle: None, copy: None, movable, location, places, name: None };
        address += bytes.get();
        piece.arrive(make(bytes)?).map(|()| pieces.push(piece))
    });
    let mut table = table::open();
    range.pieces = pieces.into_iter().map(|piece| table.add(piece)).collect();
    made.inspect_err(|_| table.dispose(start, &range))?;
    table.ranges.insert(start, range);
    Ok(start)
}

impl Range {
    pub(super) fn new(bytes: Bytes, context: Context, sharing: Sharing) -> Self {
        Self {
            bytes,
            reserved: bytes.round_up(PAGE),
            context,
            pieces: Vec::new(),
            remembered: Vec::new(),
            sharing,
        }
    }
}

pub fn allocate(recipe: Recipe, context: Context, bytes: Bytes) -> Result<u64> {
    let range = Range::new(bytes, context, Sharing::Private);
    add_range(range, recipe.location, Some((recipe, Kind::Allocated)), |bytes| recipe.create(bytes))
}

/// Frees the allocation that begins at `address`, or gives `None` if there is none. Like the driver, it first waits
/// for queued work. If it may not `wait`, the memory goes once that is known to have ended.
pub fn free(accounting: &Accounting, address: u64, wait: bool) -> Option<Result<Freed>> {
    let mut table = table::get()?;
    if table.spare_around(address).is_some() {
        return Some(Err(Failure::INVALID_VALUE));
    }
    let range =
        table.ranges.get(&address).filter(|range| !matches!(range.sharing, Sharing::Imported { .. }))?;
    let pieces = range.pieces.clone();
    table.fix(&pieces);
    let range = table.ranges.remove(&address)?;
    drop(table);
    Some(retire(accounting, address, range, wait))
}

pub(super) fn retire(accounting: &Accounting, address: u64, range: Range, wait: bool) -> Result<Freed> {
    let mut freed = std::mem::take(&mut table::open().freed);
    let is_quiet = if wait { wait_for_work(accounting) } else { Ok(false) };
    freed.push((address, range));
    // The last of them is this one.
    let freed = table::open().finish_with(freed, is_quiet == Ok(true));
    is_quiet.map(|_| freed)
}

/// Waits for all queued work, and returns true. During a capture it cannot.
pub fn wait_for_work(accounting: &Accounting) -> Result<bool> {
    WAITING.fetch_add(1, SeqCst);
    fence(SeqCst);
    let contexts: Option<Vec<Context>> = {
        let books = accounting.books();
        books.captures.is_empty().then(|| books.contexts.iter().map(|entry| entry.context).collect())
    };
    let waited = contexts.iter().flatten().try_for_each(|context| match context.with(mapping::synchronize) {
        // Another thread may have ended it, and its work with it.
        Err(Failure::INVALID_CONTEXT | Failure::CONTEXT_IS_DESTROYED) => Ok(()),
        result => result,
    });
    WAITING.fetch_sub(1, SeqCst);
    waited.map(|()| contexts.is_some())
}

/// Gives back what was freed in a stream. Unless the process `is_quiet`, it first waits for queued work.
pub fn settle(accounting: &Accounting, is_quiet: bool) {
    let freed = table::get().map(|mut table| std::mem::take(&mut table.freed)).unwrap_or_default();
    if !freed.is_empty() {
        let is_quiet = is_quiet || wait_for_work(accounting) == Ok(true);
        table::open().finish_with(freed, is_quiet);
    }
}

pub fn has_unsettled() -> bool {
    table::get().is_some_and(|table| !table.freed.is_empty())
}

/// The caller has counted its capture, so no other thread will begin to wait.
pub fn make_way_for_capture() {
    fence(SeqCst);
    os::within(Duration::from_millis(100), || WAITING.load(SeqCst) == 0);
}

/// Frees what belonged to contexts that have ended, as the driver does.
pub fn end_with(has_ended: impl Fn(Context) -> bool) {
    let Some(mut table) = table::get() else { return };
    let ended: Vec<_> = table.ranges.extract_if(.., |_, range| has_ended(range.context)).collect();
    ended.iter().for_each(|(_, range)| table.fix(&range.pieces));
    table.finish_with(ended, true);
    table.keep_spares(0);
}

impl Table {
    /// Takes ranges that the program has finished with, and says what became of the last. If the process
    /// `is_quiet`, no work of its own uses them any more.
    fn finish_with(&mut self, ranges: Vec<(u64, Range)>, is_quiet: bool) -> Freed {
        let mut last = Freed::Now;
        for (address, range) in ranges {
            last = Freed::Later;
            match range.sharing {
                _ if !is_quiet => self.freed.push((address, range)),
                Sharing::Exported { token } if self.importers.contains_key(&token) => {
                    self.still_imported.push((address, range))
                }
                _ => {
                    self.dispose(address, &range);
                    last = Freed::Now;
                }
            }
        }
        last
    }
}

/// The allocation that an address lies in, as the program knows it.
#[derive(Clone, Copy)]
pub struct Extent {
    pub start: u64,
    pub bytes: Bytes,
    pub reserved: Bytes,
    pub context: Context,
}

impl Extent {
    /// The rest of its last page is no part of it.
    pub fn contains(&self, address: u64) -> bool {
        address - self.start < self.bytes.get()
    }
}

/// A spare range counts as an allocation of no bytes.
pub fn around(address: u64) -> Option<Extent> {
    let mut table = table::get()?;
    if let Some((start, reserved)) = table.spare_around(address) {
        return Some(Extent { start, bytes: Bytes::ZERO, reserved, context: Context(0) });
    }
    let (start, Range { bytes, reserved, context, .. }) = table.range_around(address)?;
    Some(Extent { start, bytes: *bytes, reserved: *reserved, context: *context })
}

pub fn containing(address: u64) -> Option<Extent> {
    around(address).filter(|extent| extent.contains(address))
}

/// The value that an attribute of the allocation around `address` had when first asked for, or was last given.
pub fn remember(address: u64, attribute: u32, value: u64, replace: bool) -> u64 {
    let mut table = table::open();
    let Some((_, range)) = table.range_around(address) else { return value };
    range.remembered.retain(|(known, _)| !replace || *known != attribute);
    let known = range.remembered.iter().find(|(known, _)| *known == attribute).map(|(_, value)| *value);
    known.unwrap_or_else(|| {
        range.remembered.push((attribute, value));
        value
    })
}

/// Something that we cannot see may use these addresses, such as a network card, so their memory stays.
pub fn keep_on_card(address: u64, bytes: Bytes) {
    let Some(mut table) = table::get() else { return };
    let end = address.saturating_add(bytes.get().max(1));
    let touches =
        |piece: &Piece| piece.places.iter().any(|(at, _)| *at < end && address < at + piece.bytes.get());
    let touched: Vec<PieceId> =
        table.pieces.iter().filter(|(_, piece)| touches(piece)).map(|(id, _)| *id).collect();
    table.fix(&touched);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_of_any_size_is_whole_pages_in_few_enough_pieces() {
        for mib in [2, 510, 512, 514, 1024, 65_536, 65_538, 288 << 10] {
            let pieces: Vec<Bytes> = pieces_of(Bytes::mib(mib)).collect();
            assert_eq!(pieces.iter().copied().sum::<Bytes>(), Bytes::mib(mib));
            assert!(
                pieces.len() <= MOST_DESCRIPTORS && pieces.iter().all(|piece| piece.round_up(PAGE) == *piece)
            );
        }
    }
}
