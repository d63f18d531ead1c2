//! Pools of managed memory, which NVML does not count.
//!
//! The card keeps the pages of such a pool even after a trim. So it is charged the most that it has ever
//! reserved, until it is destroyed.

use gpuslice_api::Bytes;
use gpuslice_ledger::Kind;

use super::call::Call;
use crate::accounting::{Accounting, Card};
use crate::driver::cuda::{self, Handle, POOL_CHUNK, Relaxed};
use crate::driver::status::Result;

/// The steps in which an H100 or H200 with driver 580 gives room to managed memory.
const STEP: Bytes = Bytes::mib(128);

/// Its pages may move to any card that touches them. They are charged to the one that allocates.
pub fn allocate(accounting: &Accounting, card: &Card, call: &Call, bytes: Bytes, pool: Handle) -> Result {
    let reserved = || {
        let _relaxed = Relaxed::new();
        cuda::pool_reserved(pool)
    };
    let charged = || accounting.books().managed_pools.get(&pool)?.get(&card.index).copied();
    let at_most = (reserved()? + bytes.round_up(POOL_CHUNK)).round_up(STEP);
    let reservation = accounting.reserve(card, at_most - charged().unwrap_or_default())?;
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
