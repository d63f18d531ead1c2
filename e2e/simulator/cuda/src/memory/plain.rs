//! Plain, pitched, managed and pinned allocations, and freeing by address.

use std::cell::OnceCell;

use simulator_cards::ffi::Out;

use super::block::Block;
use super::extent::round_up;
use super::heap::ALIGNMENT;
use super::region::Origin;
use super::store::{HostMemory, Store};
use crate::driver::{Driver, Handle, answer, with};
use crate::error::{Error, Result, require};
use crate::work::clock::{is_past, sleep_until};

impl Driver {
    pub fn allocate(&mut self, size: u64) -> Result<u64> {
        let context = self.outside_capture()?.current()?;
        require(size > 0)?;
        let address = context.heap.allocate(size)?;
        let (block, origin) = (Block::new(context.card, size), Origin::Heap { context: context.handle });
        Ok(self.regions.add(address, block, origin))
    }

    /// For managed and pinned memory, which the program can touch directly.
    fn allocate_on_host(&mut self, size: u64, origin: fn(Handle) -> Origin) -> Result<u64> {
        let context = self.outside_capture()?.current()?;
        require(size > 0)?;
        let (memory, origin) = (HostMemory::map(size)?, origin(context.handle));
        let (address, block) = (memory.address(), Block::stored(context.card, size, Store::Host(memory)));
        Ok(self.regions.add(address, block, origin))
    }

    /// Frees whatever `cuMemFree` and `cuMemFreeAsync` accept.
    pub fn free(&mut self, address: u64) -> Result {
        let region = self.regions.0.get(&address).ok_or(Error::InvalidValue)?;
        match region.origin {
            Origin::Heap { context } => self.contexts.find(context)?.heap.free(address, region.size),
            Origin::Pool { pool } => self.pools.table.find(pool)?.free(address, region.size),
            Origin::Managed { .. } | Origin::Graph { .. } => {}
            _ => return Err(Error::InvalidValue),
        }
        self.regions.0.remove(&address);
        Ok(())
    }

    /// Frees an allocation, or says until when its context is busy.
    fn free_if_idle(&mut self, address: u64) -> Result<Option<u64>> {
        self.outside_capture()?;
        match self.regions.0.get(&address).map(|region| &region.origin) {
            Some(&(Origin::Heap { context } | Origin::Managed { context, .. })) => {
                let done = self.context(context)?.timeline.all;
                if !is_past(done) {
                    return Ok(Some(done));
                }
            }
            Some(&Origin::Pool { pool }) => {
                self.free(address)?;
                self.pools.table.find(pool)?.settle();
                return Ok(None);
            }
            _ => {}
        }
        self.free(address).map(|()| None)
    }
}

fn free(address: u64) -> Result {
    if address == 0 {
        return with(|_| Ok(()));
    }
    if let Some(done) = with(|driver| driver.free_if_idle(address))? {
        sleep_until(done);
        with(|driver| driver.free(address))?;
    }
    Ok(())
}

fn pin(out: Out<u64>, size: u64) -> Result {
    answer(out, |driver| driver.allocate_on_host(size, |context| Origin::Pinned { context }))
}

/// The 32-bit calls need a context of their own kind, and none can be made.
fn obsolete() -> Result {
    with(|_| Err(Error::InvalidContext))
}

entries! {
    2000 cuMemAlloc(_out: Out<u32>, _size: u32) { obsolete() }
    2000 cuMemFree(_address: u32) { obsolete() }
    2000 cuMemGetInfo(_free: Out<u32>, _total: Out<u32>) { obsolete() }

    3020 cuMemAlloc_v2(out: Out<u64>, size: u64) { answer(out, |driver| driver.allocate(size)) }
    3020 cuMemAllocPitch_v2(out: Out<u64>, pitch: Out<u64>, width: u64, height: u64, element: u32) {
        answer(out, |driver| {
            require(matches!(element, 4 | 8 | 16))?;
            let row = round_up(width, ALIGNMENT)?;
            pitch.set(row)?;
            driver.allocate(row.checked_mul(height).ok_or(Error::OutOfMemory)?)
        })
    }
    6000 cuMemAllocManaged(out: Out<u64>, size: u64, flags: u32) {
        require(matches!(flags, 1 | 2))?;
        answer(out, |driver| {
            let origin = |context| Origin::Managed { context, on_card: OnceCell::new() };
            driver.allocate_on_host(size, origin).inspect(|_| driver.had_managed_memory = true)
        })
    }
    3020 cuMemFree_v2(address: u64) { free(address) }

    3020 cuMemAllocHost_v2(out: Out<u64>, size: u64) { pin(out, size) }
    2020 cuMemHostAlloc(out: Out<u64>, size: u64, _flags: u32) { pin(out, size) }
    2000 cuMemFreeHost(address: u64) {
        with(|driver| {
            require(matches!(driver.regions.around(address)?.1.origin, Origin::Pinned { .. }))?;
            require(driver.regions.0.remove(&address).is_some())
        })
    }

    3020 cuMemGetInfo_v2(free: Out<u64>, total: Out<u64>) {
        let card = with(|driver| Ok(driver.current()?.card))?;
        free.offer(card.free());
        total.offer(card.capacity());
        Ok(())
    }
    3020 cuMemGetAddressRange_v2(base: Out<u64>, size: Out<u64>, address: u64) {
        with(|driver| {
            driver.current()?;
            let (start, region) = driver.regions.around(address).or(Err(Error::NotFound))?;
            base.offer(start);
            size.offer(region.size);
            Ok(())
        })
    }
}
