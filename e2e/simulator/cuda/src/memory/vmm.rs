//! `cuMemCreate` and its mappings. The memory lives while a handle or a mapping does, with or without a
//! context.

use std::collections::BTreeMap;

use simulator_cards::ffi::{In, Out};

use super::Placement;
use super::block::{Block, SharedBlock};
use super::extent::{Charge, PAGE, Span};
use super::region::{Origin, Region};
use crate::driver::{Driver, Handle, Table, answer, with};
use crate::error::{Error, Result, require};
use crate::process::{card, process};

#[derive(Default)]
pub struct Vmm {
    /// Each handle's block, and how many releases it is owed.
    pub handles: Table<(SharedBlock, u32)>,
    /// How each handle's memory was asked for, while it lives.
    pub placements: BTreeMap<Handle, Placement>,
    /// The size and the span of each reservation, by its aligned start.
    reservations: BTreeMap<u64, (u64, Span)>,
}

impl Vmm {
    pub fn add(&mut self, block: SharedBlock, placement: Placement) -> Handle {
        let handle = self.handles.add((block, 1));
        self.placements.insert(handle, placement);
        handle
    }

    pub fn block(&self, handle: Handle) -> Result<SharedBlock> {
        self.handles.get(&handle).map(|(block, _)| block.clone()).ok_or(Error::InvalidValue)
    }

    /// Drops one reference to a handle's block.
    fn let_go(&mut self, handle: Handle, block: SharedBlock) {
        if std::rc::Rc::into_inner(block).is_some() {
            self.placements.remove(&handle);
        }
    }
}

fn require_pages(size: u64) -> Result {
    require(size > 0 && size.is_multiple_of(PAGE))
}

impl Driver {
    fn create(&mut self, size: u64, placement: Placement) -> Result<Handle> {
        require_pages(size)?;
        let card = if placement.is_on_host() { card(0)? } else { placement.card()? };
        let block = Block::new(card, size);
        if !placement.is_on_host() {
            block.borrow_mut().charge = Some(Charge::take(card, size)?);
        }
        Ok(self.vmm.add(block, placement))
    }

    fn map(&mut self, address: u64, size: u64, offset: u64, handle: Handle) -> Result {
        require_pages(size)?;
        let block = self.vmm.block(handle)?;
        if offset != 0 || size != block.borrow().size {
            return Err(Error::NotSupported);
        }
        let (start, (reserved, _)) =
            self.vmm.reservations.range(..=address).next_back().ok_or(Error::InvalidValue)?;
        require(address.is_multiple_of(PAGE) && address.saturating_add(size) <= start + reserved)?;
        require(
            self.regions.around(address).is_err()
                && self.regions.0.range(address..address + size).next().is_none(),
        )?;
        self.regions.add(address, block, Origin::Mapped { handle, accessible: false });
        Ok(())
    }

    /// The starts of the mappings that make up a range exactly.
    fn mappings(&self, address: u64, size: u64) -> Result<Vec<u64>> {
        require_pages(size)?;
        let (mut starts, mut next) = (Vec::new(), address);
        while next - address < size {
            let region =
                self.regions.0.get(&next).filter(|region| matches!(region.origin, Origin::Mapped { .. }));
            starts.push(next);
            next += region.ok_or(Error::InvalidValue)?.size;
        }
        require(next - address == size).map(|()| starts)
    }
}

/// A `CUmemAccessDesc`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Access {
    location_kind: u32,
    device: i32,
    flags: u32,
}

entries! {
    10020 cuMemGetAllocationGranularity(out: Out<u64>, placement: In<Placement>, _option: u32) {
        process()?;
        placement.get()?;
        Ok(out.set(PAGE)?)
    }
    10020 cuMemCreate(out: Out<Handle>, size: u64, placement: In<Placement>, flags: u64) {
        require(flags == 0)?;
        answer(out, |driver| driver.create(size, placement.get()?))
    }
    10020 cuMemRelease(handle: Handle) {
        with(|driver| {
            let (_, owed) = driver.vmm.handles.find(handle).or(Err(Error::InvalidValue))?;
            *owed -= 1;
            if *owed == 0 {
                let (block, _) = driver.vmm.handles.take(handle)?;
                driver.vmm.let_go(handle, block);
            }
            Ok(())
        })
    }
    11000 cuMemRetainAllocationHandle(out: Out<Handle>, address: u64) {
        answer(out, |driver| match driver.regions.around(address)?.1 {
            Region { origin: Origin::Mapped { handle, .. }, block, .. } => {
                driver.vmm.handles.entry(*handle).or_insert((block.clone(), 0)).1 += 1;
                Ok(*handle)
            }
            _ => Err(Error::InvalidValue),
        })
    }
    10020 cuMemGetAllocationPropertiesFromHandle(out: Out<Placement>, handle: Handle) {
        answer(out, |driver| driver.vmm.placements.get(&handle).copied().ok_or(Error::InvalidValue))
    }
    10020 cuMemAddressReserve(out: Out<u64>, size: u64, alignment: u64, _hint: u64, flags: u64) {
        answer(out, |driver| {
            require_pages(size)?;
            require(flags == 0 && (alignment == 0 || alignment.is_power_of_two()))?;
            let span = Span::take(size.saturating_add(alignment.saturating_sub(PAGE)))?;
            let start = span.start.next_multiple_of(alignment.max(PAGE));
            driver.vmm.reservations.insert(start, (size, span));
            Ok(start)
        })
    }
    10020 cuMemAddressFree(address: u64, size: u64) {
        with(|driver| {
            require(driver.vmm.reservations.get(&address).is_some_and(|&(reserved, _)| reserved == size))?;
            require(driver.regions.0.range(address..address + size).next().is_none())?;
            driver.vmm.reservations.remove(&address);
            Ok(())
        })
    }
    10020 cuMemMap(address: u64, size: u64, offset: u64, handle: Handle, flags: u64) {
        require(flags == 0)?;
        with(|driver| driver.map(address, size, offset, handle))
    }
    10020 cuMemUnmap(address: u64, size: u64) {
        with(|driver| {
            for start in driver.mappings(address, size)? {
                if let Some(Region { origin: Origin::Mapped { handle, .. }, block, .. }) =
                    driver.regions.0.remove(&start)
                {
                    driver.vmm.let_go(handle, block);
                }
            }
            Ok(())
        })
    }
    10020 cuMemSetAccess(address: u64, size: u64, accesses: In<Access>, count: usize) {
        with(|driver| {
            require(count > 0)?;
            let granted = accesses.items(count)?.iter().any(|access| access.flags != 0);
            for start in driver.mappings(address, size)? {
                if let Some(Region { origin: Origin::Mapped { accessible, .. }, .. }) =
                    driver.regions.0.get_mut(&start)
                {
                    *accessible = granted;
                }
            }
            Ok(())
        })
    }
}
