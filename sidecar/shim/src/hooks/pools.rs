//! Stream-ordered memory. A pool is charged what it has reserved, used or not.

use gpuslice_api::Bytes;
use gpuslice_ledger::Kind;

use super::call::{Call, Pointer};
use super::{managed_pools, taking};
use crate::accounting::Pool;
use crate::accounting::Reservation;
use crate::accounting::{self, Accounting, Card};
use crate::agent;
use crate::driver::cuda::{
    self, Context, Device, Handle, Location, MANAGED_ALLOCATION, POOL_CHUNK, Properties, Relaxed, Stream,
};
use crate::driver::status::Result;
use crate::os::{self, lock};
use crate::residency;

/// Whether `stream` is recording a graph, which takes nothing until it is launched.
fn is_recording(accounting: &Accounting, stream: Stream) -> bool {
    let any = !accounting.books().captures.is_empty();
    any && stream.is_capturing()
}

fn card_of(accounting: &Accounting, stream: Stream) -> Result<&Card> {
    let context = stream.context()?;
    let device =
        if Some(context) == Context::current() { Device::current() } else { context.with(Device::current) }?;
    accounting.cards.get(device)
}

pub fn allocate(call: &Call, _out: Pointer<u64>, bytes: Bytes, stream: Stream) -> Result {
    let accounting = taking()?;
    if is_recording(accounting, stream) {
        return call.forward();
    }
    let card = card_of(accounting, stream)?;
    let pool = card.device.current_pool()?;
    watch(accounting, card, pool);
    grow(accounting, card, call, bytes, stream)
}

pub fn allocate_from(call: &Call, _out: Pointer<u64>, bytes: Bytes, pool: Handle, stream: Stream) -> Result {
    let accounting = taking()?;
    if is_recording(accounting, stream) {
        return call.forward();
    }
    if accounting.books().managed_pools.contains_key(&pool) {
        return managed_pools::allocate(accounting, card_of(accounting, stream)?, call, bytes, pool, stream);
    }
    let watched =
        lock(&accounting.meter.pools).iter().find(|watched| watched.handle == pool).map(|pool| pool.card);
    if let Some(card) = accounting.cards.iter().find(|card| Some(card.index) == watched) {
        return grow(accounting, card, call, bytes, stream);
    }
    // A pool that is neither watched nor a device's default holds host memory.
    let Some(device) = Device::all().find(|device| device.default_pool() == Ok(pool)) else {
        return call.forward();
    };
    let card = accounting.cards.get(device)?;
    watch(accounting, card, pool);
    grow(accounting, card, call, bytes, stream)
}

fn watch(accounting: &Accounting, card: &Card, handle: Handle) {
    let mut pools = lock(&accounting.meter.pools);
    if pools.iter().all(|pool| pool.handle != handle) {
        pools.push(Pool { handle, card: card.index });
    }
}

/// Whether the pool will find the room inside itself cannot be asked, so room is reserved for all of it.
fn grow(accounting: &'static Accounting, card: &Card, call: &Call, bytes: Bytes, stream: Stream) -> Result {
    let bytes = bytes.round_up(POOL_CHUNK);
    let wait = || residency::reserve(accounting, card, bytes, residency::Purpose::Other);
    let reservation = try_after_trim(accounting, card, bytes, stream).map_or_else(wait, Ok)?;
    call.forward()?;
    reservation.commit_to_pools();
    Ok(())
}

/// Reserves room for a pool or a graph. If there is none, what the stream has already freed is waited for
/// and trimmed first: the driver would have used that again.
pub fn try_after_trim<'a>(
    accounting: &'a Accounting,
    card: &'a Card,
    bytes: Bytes,
    stream: Stream,
) -> Option<Reservation<'a>> {
    let mut reservation = accounting.try_reserve(card, bytes);
    if reservation.is_none() && bytes <= accounting.pod.limits.most(card.index) {
        let _relaxed = Relaxed::new();
        os::within(accounting.pod.ledger.pacing().max_wait, || {
            let busy = stream.is_busy();
            accounting.trim_pools(card);
            reservation = accounting.try_reserve(card, bytes);
            reservation.is_some() || !busy || !has_slack(accounting, card)
        });
    }
    reservation
}

/// Whether a trim could give something back once the card is idle.
fn has_slack(accounting: &Accounting, card: &Card) -> bool {
    let slack =
        |pool: &Pool| Some(cuda::pool_reserved(pool.handle).ok()? - cuda::pool_used(pool.handle).ok()?);
    lock(&accounting.meter.pools)
        .iter()
        .any(|pool| pool.card == card.index && slack(pool) >= Some(POOL_CHUNK))
        || accounting.books().accounts.on(card.index, |account| !account.of(Kind::Graphs).is_zero())
}

pub fn create(call: &Call, out: Pointer<Handle>, properties: Pointer<Properties>) -> Result {
    let Some(properties) = properties.read() else { return call.forward() };
    found(call, &out, properties.location, properties.allocation_type)
}

/// `cuMemGetDefaultMemPool` and `cuMemGetMemPool`.
pub fn get(call: &Call, out: Pointer<Handle>, location: Pointer<Location>, allocation_type: u32) -> Result {
    found(call, &out, location.read().unwrap_or_default(), allocation_type)
}

fn found(call: &Call, out: &Pointer<Handle>, location: Location, allocation_type: u32) -> Result {
    let accounting = agent::attached()?;
    if allocation_type == MANAGED_ALLOCATION {
        call.forward()?;
        accounting.books().managed_pools.entry(out.read().unwrap_or_default()).or_default();
        return Ok(());
    }
    let card = location.device().map(|device| accounting.cards.get(device)).transpose()?;
    call.forward()?;
    if let (Some(card), Some(pool)) = (card, out.read()) {
        watch(accounting, card, pool);
    }
    Ok(())
}

pub fn destroy(call: &Call, handle: Handle) -> Result {
    let Some(accounting) = accounting::get() else { return call.forward() };
    if accounting.books().managed_pools.contains_key(&handle) {
        return managed_pools::destroy(accounting, call, handle);
    }
    let mut pools = lock(&accounting.meter.pools);
    let Some(at) = pools.iter().position(|pool| pool.handle == handle) else { return call.forward() };
    let (reserved, in_use) = {
        let _relaxed = Relaxed::new();
        (cuda::pool_reserved(handle).unwrap_or_default(), cuda::pool_used(handle) != Ok(Bytes::ZERO))
    };
    call.forward()?;
    let card = pools.swap_remove(at).card;
    // Its memory stays until its last allocation is freed, and from now on only NVML can tell when.
    // Where NVML will not, it stays charged for good.
    let for_good = in_use && !accounting.meter.is_trusted(card);
    accounting.enter(card, |books| {
        books.accounts.on(card, |account| {
            account.remove(Kind::Pools, reserved);
            if for_good { account.add(Kind::Allocated, reserved) } else { account.presume(reserved) }
        });
    });
    drop(pools);
    accounting.measure_all();
    Ok(())
}

/// `cuMemPoolTrimTo` and `cuDeviceGraphMemTrim`.
pub fn trim(call: &Call) -> Result {
    call.forward()?;
    if let Some(accounting) = accounting::get() {
        accounting.cards.iter().for_each(|card| accounting.measure_pools(card, |_| ()));
    }
    Ok(())
}
