//! The device addresses that are in use, and reading and writing through them.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use super::block::SharedBlock;
use super::extent::{Span, Unlisted};
use super::graph_pool::Lease;
use super::store::Store;
use crate::driver::Handle;
use crate::error::{Error, Result, require};

pub struct Region {
    pub size: u64,
    pub block: SharedBlock,
    pub origin: Origin,
}

/// The call that made a region, which decides how it goes.
pub enum Origin {
    Heap { context: Handle },
    Managed { context: Handle, on_card: OnceCell<Unlisted> },
    Pinned { context: Handle },
    Ipc { context: Handle, opened: u32, _span: Span },
    Mapped { handle: Handle, accessible: bool },
    Pool { pool: Handle },
    Graph { _lease: Rc<Lease>, _span: Rc<Span> },
}

impl Region {
    /// Managed memory moves to the card when the device first touches it, if there is room.
    fn migrate(&self) {
        if let Origin::Managed { on_card, .. } = &self.origin
            && on_card.get().is_none()
            && let Ok(pages) = Unlisted::take(self.block.borrow().card, self.size)
        {
            let _ = on_card.set(pages);
        }
    }
}

#[derive(Default)]
pub struct Regions(pub BTreeMap<u64, Region>);

impl Regions {
    pub fn add(&mut self, address: u64, block: SharedBlock, origin: Origin) -> u64 {
        let size = block.borrow().size;
        self.0.insert(address, Region { size, block, origin });
        address
    }

    /// The region that an address lies in, and its start.
    pub fn around(&self, address: u64) -> Result<(u64, &Region)> {
        let before = self.0.range(..=address).next_back().map(|(&start, region)| (start, region));
        before.filter(|(start, region)| address - start < region.size).ok_or(Error::InvalidValue)
    }

    pub fn drop_context(&mut self, gone: Handle) {
        self.0.retain(|_, region| match region.origin {
            Origin::Heap { context }
            | Origin::Managed { context, .. }
            | Origin::Pinned { context }
            | Origin::Ipc { context, .. } => context != gone,
            _ => true,
        });
    }

    /// Visits a range, which may run across neighbouring mappings but not across other allocations.
    /// The visitor gets a store, an offset in it, and the part of the range that lies there.
    fn visit(
        &self,
        address: u64,
        length: u64,
        mut visitor: impl FnMut(&mut Store, u64, std::ops::Range<usize>) -> Result,
    ) -> Result {
        let mut done = 0;
        while done < length {
            let (start, region) = self.around(address + done)?;
            let offset = address + done - start;
            let here = (length - done).min(region.size - offset);
            require(match region.origin {
                Origin::Mapped { accessible, .. } => accessible,
                _ => here == length,
            })?;
            region.migrate();
            visitor(&mut region.block.borrow_mut().store, offset, done as usize..(done + here) as usize)?;
            done += here;
        }
        Ok(())
    }

    pub fn check(&self, address: u64, length: u64) -> Result {
        self.visit(address, length, |_, _, _| Ok(()))
    }

    pub fn read(&self, address: u64, into: &mut [u8]) -> Result {
        self.visit(address, into.len() as u64, |store, offset, part| store.read(offset, &mut into[part]))
    }

    pub fn write(&self, address: u64, from: &[u8]) -> Result {
        self.visit(address, from.len() as u64, |store, offset, part| store.write(offset, &from[part]))
    }

    pub fn fill(&self, address: u64, length: u64, pattern: [u8; 4]) -> Result {
        self.visit(address, length, |store, offset, part| store.fill(offset, part.len() as u64, pattern))
    }

    /// Reads a range a piece at a time, and hands over each piece with its offset in the range.
    pub fn stream(
        &self,
        address: u64,
        length: u64,
        mut sink: impl FnMut(u64, &mut [u8]) -> Result,
    ) -> Result {
        const PIECE: u64 = 64 << 10;
        self.check(address, length)?;
        let mut buffer = vec![0; length.min(PIECE) as usize];
        (0..length).step_by(PIECE as usize).try_for_each(|done| {
            let piece = &mut buffer[..(length - done).min(PIECE) as usize];
            self.read(address + done, piece)?;
            sink(done, piece)
        })
    }
}
