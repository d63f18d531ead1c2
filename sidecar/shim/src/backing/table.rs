//! What is mapped where, and what it takes to map it again.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};

use gpuslice_api::Bytes;
use gpuslice_ledger::Kind;
use rustc_hash::FxHashMap;

use super::stash::Stash;
use crate::accounting::books::PAGE;
use crate::driver::cuda::{Context, Handle, Location};
use crate::driver::mapping::{self, READ_WRITE, Recipe};
use crate::driver::status::Result;
use crate::os::sockets::Secret;
use crate::os::{Leaked, lock};

static TABLE: Leaked<Mutex<Table>> = Leaked::new();

/// Unmapped addresses after each range, so that a copy which overruns one fails and does not reach the next.
pub const GAP: Bytes = PAGE;

/// How many empty ranges are kept, and up to what size. That saves a twentieth of an allocation and its free.
const SPARES: usize = 8;
const LARGEST_SPARE: Bytes = Bytes::mib(512);

pub type PieceId = u64;

/// One physical allocation. We hold one handle to it for as long as it is on the card.
pub struct Piece {
    pub bytes: Bytes,
    pub handle: Option<Handle>,
    /// Its contents, while it is not on the card.
    pub copy: Option<Arc<Stash>>,
    /// How to make it again, and what it is charged as. `None` if it must stay where it is.
    pub movable: Option<(Recipe, Kind)>,
    pub location: Location,
    /// The address of each mapping, and what the device may do through it.
    pub places: Vec<(u64, u32)>,
    /// What the program calls it, if it made it, and how many times it holds that name.
    pub name: Option<(Handle, u32)>,
}

/// What the program takes for one plain allocation.
pub struct Range {
    /// As it was asked for, and as it is reserved.
    pub bytes: Bytes,
    pub reserved: Bytes,
    pub context: Context,
    pub pieces: Vec<PieceId>,
    /// Answers to pointer queries that must outlast a swap, by attribute.
    pub remembered: Vec<(u32, u64)>,
    pub sharing: Sharing,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sharing {
    Private,
    Exported { token: Secret },
    Imported { exporter: Secret, token: Secret, opened: u32 },
}

#[derive(Default)]
pub struct Table {
    pub pieces: BTreeMap<PieceId, Piece>,
    last_piece: PieceId,
    /// What of the pieces could be moved now.
    movable: Bytes,
    /// By their first address.
    pub ranges: BTreeMap<u64, Range>,
    /// Freed, but perhaps still in use by queued work.
    pub freed: Vec<(u64, Range)>,
    /// Freed, but still open in another process.
    pub still_imported: Vec<(u64, Range)>,
    /// Empty, and kept for the next range of that size. The latest is last.
    pub spares: Vec<(u64, Bytes)>,
    /// For each export, how many processes have it open.
    pub importers: FxHashMap<Secret, usize>,
    /// The program's own mappings and handles.
    pub mappings: BTreeMap<u64, PieceId>,
    pub names: FxHashMap<Handle, PieceId>,
}

pub fn is_in_use() -> bool {
    TABLE.get().is_some()
}

pub fn get() -> Option<MutexGuard<'static, Table>> {
    TABLE.get().map(lock)
}

pub fn open() -> MutexGuard<'static, Table> {
    lock(TABLE.get_or_default())
}

pub fn forget() {
    TABLE.forget();
}

/// What a swap could take off the card.
pub fn movable() -> Bytes {
    get().map_or(Bytes::ZERO, |table| table.movable)
}

impl Piece {
    /// An address through which it can be copied.
    pub fn window(&self) -> Option<u64> {
        self.places.iter().find(|(_, flags)| *flags == READ_WRITE).map(|(address, _)| *address)
    }

    pub fn can_move(&self) -> bool {
        self.movable.is_some() && self.handle.is_some() && self.window().is_some()
    }

    fn weight(&self) -> Bytes {
        if self.can_move() { self.bytes } else { Bytes::ZERO }
    }

    /// Maps `handle` at all of its places. If that fails, the handle is released.
    pub fn arrive(&mut self, handle: Handle) -> Result {
        for (done, (address, flags)) in self.places.iter().enumerate() {
            if let Err(failure) = mapping::map(*address, self.bytes, handle, self.location, *flags) {
                self.places
                    .iter()
                    .take(done)
                    .for_each(|(address, _)| _ = mapping::unmap(*address, self.bytes));
                let _ = mapping::release(handle);
                return Err(failure);
            }
        }
        self.handle = Some(handle);
        Ok(())
    }

    /// Unmaps and releases it. If the driver refuses the first step, it stays as it was.
    pub fn leave(&mut self) -> Result {
        let Some(handle) = self.handle else { return Ok(()) };
        for (done, (address, _)) in self.places.iter().enumerate() {
            mapping::unmap(*address, self.bytes)
                .or_else(|failure| if done == 0 { Err(failure) } else { Ok(()) })?;
        }
        self.handle = None;
        let _ = mapping::release(handle);
        Ok(())
    }
}

impl Table {
    pub fn add(&mut self, piece: Piece) -> PieceId {
        self.last_piece += 1;
        self.movable += piece.weight();
        self.pieces.insert(self.last_piece, piece);
        self.last_piece
    }

    /// Every change to a piece goes through here, so that the sum of the movable ones follows it.
    pub fn change<T>(&mut self, id: PieceId, change: impl FnOnce(&mut Piece) -> T) -> Option<T> {
        let piece = self.pieces.get_mut(&id)?;
        self.movable -= piece.weight();
        let result = change(piece);
        self.movable += piece.weight();
        Some(result)
    }

    pub fn remove(&mut self, id: PieceId) -> Option<Piece> {
        self.pieces.remove(&id).inspect(|piece| self.movable -= piece.weight())
    }

    /// From now on these stay on the card.
    pub fn fix(&mut self, pieces: &[PieceId]) {
        pieces.iter().for_each(|id| _ = self.change(*id, |piece| piece.movable = None));
    }

    /// The range whose reserved addresses include `address`, and where it begins.
    pub fn range_around(&mut self, address: u64) -> Option<(u64, &mut Range)> {
        let (start, range) = self.ranges.range_mut(..=address).next_back()?;
        (address - start < range.reserved.get()).then_some((*start, range))
    }

    /// Gives the driver back the memory of a range that is on no list any more.
    pub fn dispose(&mut self, address: u64, range: &Range) {
        range.pieces.iter().filter_map(|id| self.remove(*id)).for_each(|mut piece| _ = piece.leave());
        if range.reserved > LARGEST_SPARE {
            let _ = mapping::free_addresses(address, range.reserved + GAP);
        } else {
            self.spares.push((address, range.reserved));
            self.keep_spares(SPARES);
        }
    }

    pub fn keep_spares(&mut self, count: usize) {
        for (address, reserved) in self.spares.drain(..self.spares.len().saturating_sub(count)) {
            let _ = mapping::free_addresses(address, reserved + GAP);
        }
    }

    pub fn take_spare(&mut self, reserved: Bytes) -> Option<u64> {
        let at = self.spares.iter().rposition(|(_, size)| *size == reserved)?;
        Some(self.spares.remove(at).0)
    }

    pub fn spare_around(&self, address: u64) -> Option<(u64, Bytes)> {
        self.spares.iter().copied().find(|(start, size)| address.wrapping_sub(*start) < size.get())
    }
}
