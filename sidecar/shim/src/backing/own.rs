//! The mappings that the program makes itself.
//!
//! A piece has another handle after each swap, so the program's handle is only a name for it. The name is the
//! first handle where that is free, so that a function which we do not know works until the piece has moved.

use gpuslice_api::Bytes;
use gpuslice_ledger::Kind;

use super::table::{self, Piece, PieceId, Table};
use crate::driver::cuda::{Handle, Location};
use crate::driver::mapping::{self, Access, Recipe};
use crate::driver::status::{Failure, Result};

/// No handle of the driver's has these bits.
const MADE_UP: usize = 0x6770 << 48;

/// Lists what the driver has just made or imported, and gives its name. Only a `recipe` lets it move.
pub fn adopt(handle: Handle, bytes: Bytes, recipe: Option<Recipe>) -> Handle {
    let mut table = table::open();
    let location = recipe.map_or_else(Location::default, |recipe| recipe.location);
    let movable = recipe.filter(|recipe| recipe.can_move()).map(|recipe| (recipe, Kind::Mapped));
    let id = table.add(Piece {
        bytes,
        handle: Some(handle),
        copy: None,
        movable,
        location,
        places: Vec::new(),
        name: None,
    });
    let name = if table.names.contains_key(&handle) { Handle(MADE_UP | id as usize) } else { handle };
    table.names.insert(name, id);
    table.change(id, |piece| piece.name = Some((name, 1)));
    name
}

/// The driver's handle for one of the program's. With `fix`, the piece stays on the card from now on.
pub fn translate(name: Handle, fix: bool) -> Result<Handle> {
    let Some((mut table, id)) = find(name) else { return Ok(name) };
    let held = table.pieces.get(&id).filter(|piece| piece.name.is_some_and(|(_, held)| held > 0));
    let handle = held.and_then(|piece| piece.handle).ok_or(Failure::INVALID_VALUE)?;
    if fix {
        table.fix(&[id]);
    }
    Ok(handle)
}

fn find(name: Handle) -> Option<(std::sync::MutexGuard<'static, Table>, PieceId)> {
    let table = table::get()?;
    let id = *table.names.get(&name)?;
    Some((table, id))
}

pub fn note_mapping(name: Handle, address: u64, bytes: Bytes, offset: Bytes) {
    let Some((mut table, id)) = find(name) else { return };
    table.mappings.insert(address, id);
    table.change(id, |piece| {
        piece.places.push((address, 0));
        piece.movable = piece.movable.filter(|_| offset.is_zero() && bytes == piece.bytes);
        piece.bytes = piece.bytes.max(bytes);
    });
}

pub fn note_access(address: u64, bytes: Bytes, access: Access) {
    let Some(mut table) = table::get() else { return };
    let mappings = table.mappings.range(address..address.saturating_add(bytes.get()));
    for (start, id) in mappings.map(|(start, id)| (*start, *id)).collect::<Vec<_>>() {
        table.change(id, |piece| {
            if access.location.device() == piece.location.device() {
                piece
                    .places
                    .iter_mut()
                    .filter(|(at, _)| *at == start)
                    .for_each(|(_, flags)| *flags = access.flags);
            } else {
                piece.movable = None;
            }
        });
    }
}

/// `unmap` is the program's call. The mappings go off the list first, as another thread may map there at once.
pub fn unmap(address: u64, bytes: Bytes, unmap: impl FnOnce() -> Result) -> Result {
    let Some(mut table) = table::get() else { return unmap() };
    let ended: Vec<_> =
        table.mappings.extract_if(address..address.saturating_add(bytes.get()), |_, _| true).collect();
    drop(table);
    let result = unmap();
    let mut table = table::open();
    for (start, id) in ended {
        if result.is_err() {
            table.mappings.insert(start, id);
            continue;
        }
        table.change(id, |piece| {
            let first = piece.places.iter().position(|(at, _)| *at == start);
            first.map(|first| piece.places.remove(first))
        });
        table.release_if_unused(id);
    }
    result
}

/// `None` if the name is not one of ours.
pub fn release(name: Handle) -> Option<Result> {
    let (mut table, id) = find(name)?;
    let fewer =
        |piece: &mut Piece| piece.name.as_mut().filter(|(_, held)| *held > 0).map(|(_, held)| *held -= 1);
    let released = table.change(id, fewer).flatten().ok_or(Failure::INVALID_VALUE);
    table.release_if_unused(id);
    Some(released)
}

/// The name of what is mapped at `address`, which the program now holds once more.
pub fn retain(address: u64) -> Option<Handle> {
    let mut table = table::get()?;
    let (start, id) = table.mappings.range(..=address).next_back().map(|(start, id)| (*start, *id))?;
    table.change(id, |piece| {
        let (name, held) = piece.name.as_mut().filter(|_| address - start < piece.bytes.get())?;
        *held += 1;
        Some(*name)
    })?
}

impl Table {
    fn release_if_unused(&mut self, id: PieceId) {
        let unused = self.pieces.get(&id).filter(|piece| piece.places.is_empty());
        if let Some((name, 0)) = unused.and_then(|piece| piece.name) {
            self.names.remove(&name);
            self.remove(id).and_then(|piece| piece.handle).inspect(|handle| _ = mapping::release(*handle));
        }
    }
}
