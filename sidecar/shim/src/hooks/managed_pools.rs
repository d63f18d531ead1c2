//! Pools of managed memory, which NVML does not count.
//!
//! The card keeps the pages of such a pool even after a trim. So it is charged the most that it has ever
//! reserved, until it is destroyed.

use gpuslice_api::Bytes;
use gpuslice_ledger::Kind;

use super::call::Call;
use crate::accounting::{Accounting, Card};
use crate::driver::cuda::{self, Handle, POOL_CHUNK, Relaxed, Stream};
use crate::driver::status::Result;
use crate::{os, residency};

/// The steps in which an H100 or H200 with driver 580 gives room to managed memory.
const STEP: Bytes = Bytes::mib(128);

/// Its pages may move to any card that touches them. They are charged to the one that allocates.
pub fn allocate(
    accounting: &'static Accounting,
    card: &Card,
    call: &Call,
    bytes: Bytes,
    pool: Handle,
    stream: Stream,
) -> Result {
    let reserved = || {
        let _relaxed = Relaxed::new();
        cuda::pool_reserved(pool)
    };
    let charged = || accounting.books().managed_pools.get(&pool)?.get(&card.index).copied();
    let at_most = || reserved().map(|reserved| (reserved + bytes.round_up(POOL_CHUNK)).round_up(STEP));
    let growth = || at_most().map(|at_most| at_most - charged().unwrap_or_default());
    accounting.admit_managed(card, growth()?)?;
    let mut reservation = accounting.try_reserve(card, growth()?);
    if reservation.is_none() {
        // The pool would use again what has been freed, and only a trim shows how much that is.
        let _relaxed = Relaxed::new();
        os::within(accounting.pod.ledger.pacing().max_wait, || {
            let busy = stream.is_busy();
            let _ = cuda::trim_pool(pool);
            reservation = growth().ok().and_then(|growth| accounting.try_reserve(card, growth));
            let slack = || Some(reserved().ok()? - cuda::pool_used(pool).ok()?);
            reservation.is_some() || !busy || slack() < Some(POOL_CHUNK)
        });
    }
    let reservation = reservation
        .map_or_else(|| residency::reserve(accounting, card, growth()?, residency::Purpose::Other), Ok)?;
    let at_most = at_most()?;
    call.forward()?;
    let now = reserved().map_or(at_most, |reserved| reserved.round_up(STEP));
    reservation.commit(|books| {
        let charged = books.managed_pools.entry(pool).or_default().entry(card.index).or_default();
        let growth = now - *charged;
        *charged += growth;
        books.accounts.on(card.index, |account| account.add(Kind::Managed, growth));
    });
    Ok(())
}

/// A pool that is still in use lives on, unseen, and stays charged until the process ends.
pub fn destroy(accounting: &Accounting, call: &Call, pool: Handle) -> Result {
    let is_empty = {
        let _relaxed = Relaxed::new();
        cuda::pool_used(pool) == Ok(Bytes::ZERO)
    };
    call.forward()?;
    let charges = accounting.books().managed_pools.remove(&pool).filter(|_| is_empty);
    for (card, bytes) in charges.unwrap_or_default() {
        accounting
            .enter(card, |books| books.accounts.on(card, |account| account.remove(Kind::Managed, bytes)));
    }
    Ok(())
}
