//! A context's pages. Allocations under a page share pages, best fit; larger ones have their own.

use std::collections::BTreeMap;

use simulator_cards::Card;

use super::extent::{Charge, PAGE, Span, round_up};
use super::ranges::Ranges;
use crate::error::{Error, Result};

pub const ALIGNMENT: u64 = 512;

pub struct Heap {
    card: Card,
    extents: BTreeMap<u64, (Charge, Span)>,
    holes: Ranges,
}

impl Heap {
    pub fn new(card: Card) -> Self {
        Self { card, extents: BTreeMap::new(), holes: Ranges::fenced(PAGE) }
    }

    pub fn allocate(&mut self, size: u64) -> Result<u64> {
        let size = round_up(size, ALIGNMENT)?;
        if size < PAGE
            && let Some(address) = self.holes.take(size)
        {
            return Ok(address);
        }
        let span = Span::take(size)?;
        let (address, charge) = (span.start, Charge::take(self.card, span.length)?);
        self.extents.insert(address, (charge, span));
        if size >= PAGE {
            return Ok(address);
        }
        self.holes.give(address, PAGE);
        self.holes.take(size).ok_or(Error::Unknown)
    }

    pub fn free(&mut self, address: u64, size: u64) {
        let (size, page) = (size.next_multiple_of(ALIGNMENT), address / PAGE * PAGE);
        if size >= PAGE || self.holes.give(address, size) == PAGE {
            self.holes.remove(page);
            self.extents.remove(&page);
        }
    }
}
