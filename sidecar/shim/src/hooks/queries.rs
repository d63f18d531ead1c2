//! CUDA's memory queries, which describe the slice.
//!
//! The total is the budget less one bare context, as a real card's leaves out what the driver keeps. So a
//! new process finds nearly all of it free, which vLLM insists on. What idle processes would give
//! back counts as free, since an allocation would get it.

use gpuslice_api::Bytes;

use super::call::{Call, Pointer};
use crate::agent;
use crate::driver::cuda::Device;
use crate::driver::status::Result;

/// An integer that sizes are reported in. The functions from before CUDA 3.2 have 32 bits.
pub trait Count: Copy + TryFrom<u64> {
    const MAX: Self;

    fn of(bytes: Bytes) -> Self {
        bytes.get().try_into().unwrap_or(Self::MAX)
    }
}

impl Count for u32 {
    const MAX: Self = Self::MAX;
}

impl Count for u64 {
    const MAX: Self = Self::MAX;
}

/// What is free, and the total. A card that is not granted has none.
fn slice(device: Device, up_to_date: bool) -> Result<(Bytes, Bytes)> {
    let accounting = agent::attached()?;
    let Ok(card) = accounting.cards.find(device)? else { return Ok(Default::default()) };
    if up_to_date && accounting.meter.is_due(card.index, || false) {
        accounting.measure(card);
    } else if up_to_date {
        accounting.measure_pools(card, |_| ());
    }
    let (budget, free) = accounting.pod.limit_and_free(card.index);
    let total = budget - card.bare_context();
    if !up_to_date {
        return Ok((free.min(total), total));
    }
    let (used, own) = (accounting.pod.ledger.used(card.index), accounting.books().charge(card.index));
    let idle = if used > own { accounting.slot.reclaimable(card.index) } else { Bytes::ZERO };
    let free = (budget - (used - idle)).min(total);
    Ok((accounting.books().accounts.on(card.index, |account| account.reports.report(free)), total))
}

pub fn total<T: Count>(call: &Call, out: Pointer<T>, device: Device) -> Result {
    call.forward()?;
    slice(device, false).map(|(_, total)| out.write(T::of(total)))
}

pub fn free_and_total<T: Count>(call: &Call, free_out: Pointer<T>, total_out: Pointer<T>) -> Result {
    call.forward()?;
    let (free, total) = slice(Device::current()?, true)?;
    free_out.write(T::of(free));
    total_out.write(T::of(total));
    Ok(())
}
