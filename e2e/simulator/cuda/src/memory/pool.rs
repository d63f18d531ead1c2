//! Stream-ordered allocation.
//!
//! A pool packs allocations into one range of addresses and holds a 32 MiB chunk for each stretch that is
//! in use. Idle chunks serve any address. They go back to the card at a trim or, above the release
//! threshold, at a synchronization, but never before a synchronization has seen them freed.

use std::collections::BTreeMap;

use simulator_cards::ffi::{In, Out};
use simulator_cards::{Card, MAX_CARDS};

use super::Placement;
use super::block::Block;
use super::extent::{Charge, Span, Unlisted, round_up};
use super::heap::ALIGNMENT;
use super::ranges::Ranges;
use super::region::Origin;
use crate::driver::{Driver, Handle, Table, answer, with};
use crate::error::{Error, Result, require};
use crate::process::{card, ordinal};
use crate::work::stream::StreamArg;

pub const CHUNK: u64 = 32 << 20;
const MANAGED_STEP: u64 = 128 << 20;

/// A `CUmemPoolProps`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Properties {
    pub placement: Placement,
    windows_only: usize,
    max_size: u64,
    reserved: [u64; 7],
}

impl Properties {
    pub fn on(device: i32) -> Self {
        Self { placement: Placement::on(device), windows_only: 0, max_size: 0, reserved: [0; 7] }
    }
}

#[derive(Default)]
pub struct Pools {
    pub table: Table<Pool>,
    defaults: [Option<Handle>; MAX_CARDS],
    chosen: [Option<Handle>; MAX_CARDS],
}

pub struct Pool {
    card: Card,
    span: Span,
    free: Ranges,
    /// How many allocations touch each chunk of addresses that is in use.
    users: BTreeMap<u64, u32>,
    reserved: Charge,
    /// What a managed pool has on the card, which never falls.
    managed: Option<Unlisted>,
    /// The most that was in use since the last synchronization.
    unsettled: u64,
    max_size: u64,
    threshold: u64,
    reuse: [i32; 3],
    used: u64,
    used_high: u64,
    reserved_high: u64,
    destroyed: bool,
}

impl Pool {
    fn new(card: Card, max_size: u64) -> Result<Self> {
        let span = Span::take(2 * card.total())?;
        Ok(Self {
            card,
            free: Ranges::of(span.start, span.length),
            span,
            users: BTreeMap::new(),
            reserved: Charge::none(card),
            managed: None,
            unsettled: 0,
            max_size: if max_size == 0 { u64::MAX } else { round_up(max_size, CHUNK)? },
            threshold: 0,
            reuse: [1; 3],
            used: 0,
            used_high: 0,
            reserved_high: 0,
            destroyed: false,
        })
    }

    fn managed(card: Card, max_size: u64) -> Result<Self> {
        Ok(Self {
            reserved: Charge::on_paper(card),
            managed: Some(Unlisted::take(card, 0)?),
            ..Self::new(card, max_size)?
        })
    }

    fn chunks(&self, address: u64, size: u64) -> std::ops::Range<u64> {
        (address - self.span.start) / CHUNK..(address - self.span.start + size).div_ceil(CHUNK)
    }

    fn allocate(&mut self, size: u64) -> Result<u64> {
        let address = self.free.take(round_up(size, ALIGNMENT)?).ok_or(Error::OutOfMemory)?;
        self.chunks(address, size).for_each(|chunk| *self.users.entry(chunk).or_default() += 1);
        self.used += size;
        let needed = self.users.len() as u64 * CHUNK;
        if needed > self.max_size || self.reserved.resize(needed.max(self.reserved.bytes())).is_err() {
            self.free(address, size);
            return Err(Error::OutOfMemory);
        }
        if let Some(pages) = &mut self.managed {
            // With no room they stay on the host.
            let _ = pages.grow_to(needed.next_multiple_of(MANAGED_STEP));
        }
        self.unsettled = self.unsettled.max(needed);
        self.used_high = self.used_high.max(self.used);
        self.reserved_high = self.reserved_high.max(self.reserved.bytes());
        Ok(address)
    }

    pub fn free(&mut self, address: u64, size: u64) {
        self.free.give(address, size.next_multiple_of(ALIGNMENT));
        self.used -= size;
        for chunk in self.chunks(address, size) {
            if let Some(users @ 2..) = self.users.remove(&chunk) {
                self.users.insert(chunk, users - 1);
            }
        }
    }

    /// Notes that every free so far has happened.
    pub fn settle(&mut self) {
        self.unsettled = self.users.len() as u64 * CHUNK;
    }

    fn trim(&mut self, keep: u64) -> Result {
        let held = self.reserved.bytes();
        self.reserved.resize(keep.max(self.unsettled).min(held).next_multiple_of(CHUNK))
    }

    fn get(&self, attribute: u32, out: Out<u64>) -> Result {
        Ok(match attribute {
            1..=3 => out.cast().set(self.reuse[attribute as usize - 1]),
            4 => out.set(self.threshold),
            5 => out.set(self.reserved.bytes()),
            6 => out.set(self.reserved_high),
            7 => out.set(self.used),
            8 => out.set(self.used_high),
            _ => return Err(Error::InvalidValue),
        }?)
    }

    fn set(&mut self, attribute: u32, value: In<u64>) -> Result {
        match attribute {
            1..=3 => self.reuse[attribute as usize - 1] = value.cast().get()?,
            4 => self.threshold = value.get()?,
            6 if value.get()? == 0 => self.reserved_high = self.reserved.bytes(),
            8 if value.get()? == 0 => self.used_high = self.used,
            _ => return Err(Error::InvalidValue),
        }
        Ok(())
    }
}

impl Pools {
    fn find(&mut self, pool: Handle) -> Result<&mut Pool> {
        self.table.get_mut(&pool).filter(|pool| !pool.destroyed).ok_or(Error::InvalidValue)
    }

    fn default_of(&mut self, card: Card) -> Result<Handle> {
        match self.defaults[card.index] {
            Some(pool) => Ok(pool),
            None => Ok(*self.defaults[card.index].insert(self.table.add(Pool::new(card, 0)?))),
        }
    }

    fn chosen_for(&mut self, card: Card) -> Result<Handle> {
        self.chosen[card.index].map_or_else(|| self.default_of(card), Ok)
    }

    /// A destroyed pool lingers until its last allocation is seen freed.
    fn destroy(&mut self, handle: Handle) -> Result {
        require(!self.defaults.contains(&Some(handle)))?;
        let pool = self.find(handle)?;
        (pool.destroyed, pool.threshold) = (true, 0);
        let index = pool.card.index;
        self.chosen[index].take_if(|chosen| *chosen == handle);
        self.table.retain(|_, pool| !pool.destroyed || pool.unsettled > 0);
        Ok(())
    }
}

impl Driver {
    /// What every synchronization does on its way out.
    pub fn synchronized(&mut self) -> Result {
        for pool in self.pools.table.values_mut() {
            pool.settle();
            pool.trim(pool.threshold)?;
        }
        self.pools.table.retain(|_, pool| !pool.destroyed || pool.unsettled > 0);
        Ok(())
    }

    fn allocate_in_order(&mut self, size: u64, pool: Option<Handle>, stream: StreamArg) -> Result<u64> {
        let stream = self.stream(stream)?;
        let card = self.context_of(stream)?.card;
        let handle = pool.map_or_else(|| self.pools.chosen_for(card), Ok)?;
        let card = self.pools.find(handle)?.card;
        if size == 0 {
            return Ok(0);
        }
        if let Some(address) = self.capture_allocation(stream, Properties::on(ordinal(card)?), size)? {
            return Ok(address);
        }
        let address = self.pools.find(handle)?.allocate(size)?;
        Ok(self.regions.add(address, Block::new(card, size), Origin::Pool { pool: handle }))
    }
}

entries! {
    11020 cuDeviceGetDefaultMemPool(out: Out<Handle>, device: i32) {
        answer(out, |driver| driver.pools.default_of(card(device)?))
    }
    11020 cuDeviceGetMemPool(out: Out<Handle>, device: i32) {
        answer(out, |driver| driver.pools.chosen_for(card(device)?))
    }
    11020 cuDeviceSetMemPool(device: i32, pool: Handle) {
        with(|driver| {
            let index = card(device)?.index;
            require(driver.pools.find(pool)?.card.index == index)?;
            driver.pools.chosen[index] = Some(pool);
            Ok(())
        })
    }
    11020 cuMemPoolCreate(out: Out<Handle>, properties: In<Properties>) {
        let Properties { placement, max_size, .. } = properties.get()?;
        answer(out, |driver| {
            let pool = match placement.managed_card() {
                Some(card) => Pool::managed(card?, max_size)?,
                None => Pool::new(placement.card()?, max_size)?,
            };
            Ok(driver.pools.table.add(pool))
        })
    }
    11020 cuMemPoolDestroy(pool: Handle) { with(|driver| driver.pools.destroy(pool)) }
    11020 cuMemPoolTrimTo(pool: Handle, keep: u64) {
        with(|driver| driver.outside_capture()?.pools.find(pool)?.trim(keep))
    }
    11020 cuMemPoolGetAttribute(pool: Handle, attribute: u32, out: Out<u64>) {
        with(|driver| driver.outside_capture()?.pools.find(pool)?.get(attribute, out))
    }
    11020 cuMemPoolSetAttribute(pool: Handle, attribute: u32, value: In<u64>) {
        with(|driver| driver.outside_capture()?.pools.find(pool)?.set(attribute, value))
    }
    11020 cuMemAllocAsync | 11020 cuMemAllocAsync_ptsz(out: Out<u64>, size: u64, stream: StreamArg) {
        answer(out, |driver| driver.allocate_in_order(size, None, stream.or(DEFAULT)))
    }
    11020 cuMemAllocFromPoolAsync | 11020 cuMemAllocFromPoolAsync_ptsz(
        out: Out<u64>,
        size: u64,
        pool: Handle,
        stream: StreamArg,
    ) {
        answer(out, |driver| driver.allocate_in_order(size, Some(pool), stream.or(DEFAULT)))
    }
    11020 cuMemFreeAsync | 11020 cuMemFreeAsync_ptsz(address: u64, stream: StreamArg) {
        with(|driver| {
            let stream = driver.stream(stream.or(DEFAULT))?;
            if address == 0 { Ok(()) } else { driver.submit(stream, crate::work::Work::Free(address)) }
        })
    }
}
