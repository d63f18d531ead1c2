//! Arrays, whose tiling can make them several times the size of their elements.

use gpuslice_api::Bytes;
use gpuslice_ledger::Kind;

use super::call::{Call, Pointer};
use super::taking;
use crate::accounting;
use crate::accounting::books::{Array, PAGE};
use crate::driver::cuda::{ARRAY_DEFERRED_MAPPING, ArrayShape, Handle};
use crate::driver::status::Result;
use crate::residency;

const SPARSE: u32 = 0x40;

/// `CUDA_ARRAY_DESCRIPTOR`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct FlatShape {
    width: u64,
    height: u64,
    format: u32,
    channels: u32,
}

pub fn create_2d(call: &Call, out: Pointer<Handle>, shape: Pointer<FlatShape>) -> Result {
    let deep = |FlatShape { width, height, format, channels }| ArrayShape {
        width,
        height,
        depth: 0,
        format,
        channels,
        flags: 0,
    };
    create(call, &out, shape.read().map(deep), None)
}

pub fn create_3d(call: &Call, out: Pointer<Handle>, shape: Pointer<ArrayShape>) -> Result {
    create(call, &out, shape.read(), None)
}

pub fn create_mipmapped(
    call: &Call,
    out: Pointer<Handle>,
    shape: Pointer<ArrayShape>,
    levels: u32,
) -> Result {
    create(call, &out, shape.read(), Some(levels))
}

fn create(call: &Call, out: &Pointer<Handle>, shape: Option<ArrayShape>, levels: Option<u32>) -> Result {
    // A sparse or deferred array is backed later, with memory from `cuMemCreate`.
    let Some(shape) = shape.filter(|shape| shape.flags & (SPARSE | ARRAY_DEFERRED_MAPPING) == 0) else {
        return call.forward();
    };
    let accounting = taking()?;
    let (card, context) = accounting.cards.here()?;
    let size = card.device.array_size(shape, levels).unwrap_or_else(|_| upper_bound(shape, levels));
    let pages = size.round_up(PAGE);
    let reservation = residency::reserve(accounting, card, pages, residency::Purpose::Other)?;
    call.forward()?;
    // Small arrays share pages, and have no address to say which. NVML tells whether this one opened a page.
    let bytes = if size.times(2) > PAGE { pages } else { size };
    reservation.commit(|books| {
        books.arrays.insert(out.read().unwrap_or_default(), Array { card: card.index, context, bytes });
        books.accounts.on(card.index, |account| {
            account.add(Kind::Allocated, bytes);
            account.presume(pages - bytes);
        });
    });
    accounting.measure(card);
    Ok(())
}

/// For a driver that cannot be asked: the widest elements, padded to the largest tiles.
fn upper_bound(shape: ArrayShape, levels: Option<u32>) -> Bytes {
    let padded = |length: u64, tile: u64| {
        length.max(1).checked_next_multiple_of(length.clamp(1, tile).next_power_of_two()).unwrap_or(u64::MAX)
    };
    let row = Bytes::new(4).times(shape.channels.into()).times(shape.width).round_up(Bytes::new(64));
    let whole = row.times(padded(shape.height.max(8), 128)).times(padded(shape.depth, 32));
    whole.times(if levels.is_some_and(|levels| levels > 1) { 2 } else { 1 })
}

pub fn destroy(call: &Call, handle: Handle) -> Result {
    let found = accounting::get()
        .and_then(|accounting| Some((accounting, accounting.books().arrays.remove(&handle)?)));
    let Some((accounting, array)) = found else { return call.forward() };
    accounting.books().accounts.on(array.card, |account| account.begin_leaving(array.bytes));
    let result = call.forward();
    accounting.enter(array.card, |books| {
        if result.is_err() {
            books.arrays.insert(handle, array);
        }
        books.accounts.on(array.card, |account| {
            account.end_leaving(array.bytes);
            if result.is_ok() {
                account.remove(Kind::Allocated, array.bytes);
                // Whether its page went with it is again for NVML to say.
                account.presume(array.bytes);
            }
        });
    });
    accounting.measure_all();
    result
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The sizes are what an H100 with driver 580 took for arrays of four floats.
    #[test]
    fn the_upper_bound_covers_a_real_drivers_tiling() {
        for (width, height, depth, kib) in [
            (1000, 1000, 0, 16000),
            (4097, 1025, 0, 73856),
            (100, 100, 100, 18240),
            (33, 33, 2000, 45056),
            (100_000, 0, 0, 12544),
        ] {
            let shape = ArrayShape { width, height, depth, format: 0x20, channels: 4, flags: 0 };
            let (bound, real) = (upper_bound(shape, None).round_up(PAGE), Bytes::new(kib << 10));
            assert!(real <= bound && bound <= real.times(2), "{width} x {height} x {depth}: {bound}");
        }
    }
}
