//! Questions about an address. Where plain memory is mapped by us, they get the answers of plain memory.

use gpuslice_api::Bytes;

use super::call::{Call, Pointer};
use crate::accounting;
use crate::backing::plain::{self, Extent};
use crate::driver::status::{Failure, Result};
use crate::residency::swap;

/// No allocation is here, so the driver gives its answers for an unknown address.
const NOWHERE: usize = 1 << 12;

const CONTEXT: u32 = 1;
const HOST_POINTER: u32 = 4;
const SYNC_MEMOPS: u32 = 6;
const BUFFER_ID: u32 = 7;
const IS_LEGACY_IPC_CAPABLE: u32 = 10;
const RANGE_START: u32 = 11;
const RANGE_SIZE: u32 = 12;
const ALLOWED_HANDLE_TYPES: u32 = 14;
const MAPPING_SIZE: u32 = 18;
const MAPPING_START: u32 = 19;
const BLOCK_ID: u32 = 20;
const CAN_DECOMPRESS: u32 = 21;

/// Corrects what the driver has written for one attribute.
fn correct(extent: Extent, attribute: u32, out: &Pointer<u64>) {
    let remembered = |value| plain::remember(extent.start, attribute, value, false);
    match attribute {
        CONTEXT => out.write(extent.context.0 as u64),
        SYNC_MEMOPS => out.cast().write(remembered(1) as u32),
        BUFFER_ID | BLOCK_ID => out.write(remembered(out.read().unwrap_or(0))),
        IS_LEGACY_IPC_CAPABLE => out.cast().write(1u32),
        RANGE_START | MAPPING_START => out.write(extent.start),
        RANGE_SIZE => out.write(extent.bytes.get()),
        ALLOWED_HANDLE_TYPES => out.cast().write(0u32),
        MAPPING_SIZE => out.write(extent.reserved.get()),
        CAN_DECOMPRESS if lacks_decompression() => out.cast().write(1u32),
        _ => {}
    }
}

/// The driver calls plain memory fit for a decompression engine, even on a card that has none. Where there is
/// one, the mapping's own answer stands.
fn lacks_decompression() -> bool {
    const ALGORITHMS: usize = 136;
    let card = accounting::get().and_then(|accounting| accounting.cards.sole());
    card.is_some_and(|card| card.device.attribute(ALGORITHMS) == Ok(0))
}

/// Makes a call whose argument `at` is an `address`. To the program, the rest of an allocation's last page is nowhere.
fn forward_address(call: &Call, at: usize, address: u64) -> Result {
    let is_padding = plain::around(address).is_some_and(|extent| !extent.contains(address));
    if is_padding { call.forward_with(at, NOWHERE) } else { call.forward() }
}

pub fn attribute(call: &Call, out: Pointer<u64>, attribute: u32, address: u64) -> Result {
    forward_address(call, 2, address)?;
    if let Some(extent) = plain::containing(address) {
        correct(extent, attribute, &out);
    }
    Ok(())
}

pub fn attributes(
    call: &Call,
    count: u32,
    which: Pointer<u32>,
    outs: Pointer<Pointer<u64>>,
    address: u64,
) -> Result {
    forward_address(call, 3, address)?;
    let Some(extent) = plain::around(address) else { return Ok(()) };
    let pairs = (0..count as usize).filter_map(|at| which.item(at).read().zip(outs.item(at).read()));
    for (attribute, out) in pairs {
        if extent.contains(address) {
            correct(extent, attribute, &out);
        } else if attribute == HOST_POINTER && out.read() == Some(NOWHERE as u64) {
            // The driver takes an unknown address for the host's, and repeats it.
            out.write(address);
        }
    }
    Ok(())
}

/// Only those who hand memory to another device ask for synchronous copies, so it then stays on the card.
pub fn set_attribute(call: &Call, value: Pointer<u32>, attribute: u32, address: u64) -> Result {
    let Some(extent) = plain::containing(address) else {
        return forward_address(call, 2, address);
    };
    let value = value.read().filter(|_| attribute == SYNC_MEMOPS).ok_or(Failure::INVALID_VALUE)?;
    plain::remember(address, attribute, u64::from(value != 0), true);
    keep_on_card(extent.start, extent.bytes);
    Ok(())
}

pub fn keep_on_card(address: u64, bytes: Bytes) {
    plain::keep_on_card(address, bytes);
    accounting::get().into_iter().for_each(swap::note_movable);
}

pub fn range(call: &Call, start: Pointer<u64>, bytes: Pointer<u64>, address: u64) -> Result {
    forward_address(call, 2, address)?;
    if let Some(extent) = plain::containing(address) {
        start.write(extent.start);
        bytes.write(extent.bytes.get());
    }
    Ok(())
}

/// For the calls that take only what the program has mapped itself.
pub fn refuse_plain(address: u64) -> Result {
    plain::around(address).map_or(Ok(()), |_| Err(Failure::INVALID_VALUE))
}

/// `cuMemAddressFree`.
pub fn free_addresses(call: &Call, address: u64) -> Result {
    refuse_plain(address).and_then(|()| call.forward())
}

/// `cuMemHostGetFlags`.
pub fn host_flags(call: &Call, _flags: u64, address: u64) -> Result {
    refuse_plain(address).and_then(|()| call.forward())
}

/// `cuMemGetAccess`.
pub fn access(call: &Call, _flags: u64, _location: u64, address: u64) -> Result {
    forward_address(call, 2, address)
}
