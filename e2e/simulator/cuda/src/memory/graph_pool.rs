//! The memory behind graphs' allocation nodes.
//!
//! It is taken at upload or launch, never earlier, and stays until a trim. Graphs reuse the same memory,
//! except that a launch whose allocations are still live keeps its whole footprint to itself.

use std::cell::Cell;
use std::rc::Rc;

use simulator_cards::Card;
use simulator_cards::ffi::{In, Out};

use super::extent::{Charge, round_up};
use super::pool::CHUNK;
use crate::driver::{answer, with};
use crate::error::{Error, Result, require};
use crate::process::card;

#[derive(Default)]
pub struct GraphPool {
    reserved: Option<Charge>,
    leased: Rc<Cell<u64>>,
    used_high: u64,
    reserved_high: u64,
}

/// One launch's footprint, held by each of its live allocations.
pub struct Lease {
    leased: Rc<Cell<u64>>,
    bytes: u64,
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.leased.set(self.leased.get() - self.bytes);
    }
}

impl GraphPool {
    fn reserved(&self) -> u64 {
        self.reserved.as_ref().map_or(0, Charge::bytes)
    }

    pub fn lease(&mut self, card: Card, footprint: u64) -> Result<Lease> {
        let bytes = round_up(footprint, CHUNK)?;
        let needed = self.reserved().max(self.leased.get() + bytes);
        self.reserved.get_or_insert(Charge::none(card)).resize(needed)?;
        self.leased.set(self.leased.get() + bytes);
        self.used_high = self.used_high.max(needed);
        self.reserved_high = self.reserved_high.max(needed);
        Ok(Lease { leased: self.leased.clone(), bytes })
    }
}

entries! {
    11040 cuDeviceGraphMemTrim(device: i32) {
        with(|driver| {
            let pool = &mut driver.graph_pools[card(device)?.index];
            pool.reserved.as_mut().map_or(Ok(()), |reserved| reserved.resize(pool.leased.get()))
        })
    }
    // Memory counts as used for as long as it is mapped to a graph, which is until a trim.
    11040 cuDeviceGetGraphMemAttribute(device: i32, attribute: u32, out: Out<u64>) {
        answer(out, |driver| {
            let pool = &driver.graph_pools[card(device)?.index];
            let figures = [pool.reserved(), pool.used_high, pool.reserved(), pool.reserved_high];
            figures.get(attribute as usize).copied().ok_or(Error::InvalidValue)
        })
    }
    11040 cuDeviceSetGraphMemAttribute(device: i32, attribute: u32, value: In<u64>) {
        with(|driver| {
            let pool = &mut driver.graph_pools[card(device)?.index];
            require(matches!(attribute, 1 | 3) && value.get()? == 0)?;
            *(if attribute == 1 { &mut pool.used_high } else { &mut pool.reserved_high }) = 0;
            Ok(())
        })
    }
}
