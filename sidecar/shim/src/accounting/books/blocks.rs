//! Plain, pitched and managed allocations, counted in the pages that they lie on.
//!
//! The driver takes whole pages and packs small blocks into them, also into the tail of a large one. A
//! block's address says which pages it uses, so its packing need not be guessed.

use std::collections::hash_map::Entry;

use gpuslice_api::Bytes;
use gpuslice_ledger::Kind;
use rustc_hash::FxHashMap;

use super::account::CardIndex;
use crate::driver::cuda::Context;

/// The unit in which the driver takes card memory.
pub const PAGE: Bytes = Bytes::mib(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Block {
    pub bytes: Bytes,
    pub card: CardIndex,
    pub kind: Kind,
    pub context: Context,
}

#[derive(Default)]
pub struct Blocks {
    by_address: FxHashMap<u64, Block>,
    /// How many blocks lie on each page that none fills.
    sharers: FxHashMap<u64, u32>,
}

/// How many pages a block fills, and the pages at its ends that it only partly covers.
#[inline(always)]
fn pages(address: u64, bytes: Bytes) -> (u64, [Option<u64>; 2]) {
    let (page, end) = (PAGE.get(), address.saturating_add(bytes.get()));
    let head = (!address.is_multiple_of(page)).then_some(address / page);
    let tail = (!end.is_multiple_of(page)).then_some(end / page).filter(|tail| Some(*tail) != head);
    ((end / page).saturating_sub(address.div_ceil(page)), [head, tail])
}

impl Block {
    /// The most that freeing it can give back.
    pub fn span(&self) -> Bytes {
        self.bytes.round_up(PAGE)
    }
}

impl Blocks {
    /// Lists a block. Returns the one that had its address, and the size of the pages that are new.
    pub fn insert(&mut self, address: u64, block: Block) -> (Option<Block>, Bytes) {
        let (mut new, partial) = pages(address, block.bytes);
        for page in partial {
            let Some(page) = page else { continue };
            let sharers = self.sharers.entry(page).or_default();
            new += u64::from(*sharers == 0);
            *sharers += 1;
        }
        (self.by_address.insert(address, block), PAGE.times(new))
    }

    /// Takes a block off the list, before it is freed and its address given to another thread. Its pages
    /// stay counted until `leave_pages`.
    pub fn take(&mut self, address: u64) -> Option<Block> {
        self.by_address.remove(&address)
    }

    /// Lists a block again, whose free failed.
    pub fn put_back(&mut self, address: u64, block: Block) {
        self.by_address.insert(address, block);
    }

    pub fn take_where(&mut self, ended: impl Fn(&Block) -> bool) -> Vec<(u64, Block)> {
        self.by_address.extract_if(|_, block| ended(block)).collect()
    }

    pub fn get(&self, address: u64) -> Option<&Block> {
        self.by_address.get(&address)
    }

    /// Returns the size of the pages that no block uses any more.
    pub fn leave_pages(&mut self, address: u64, block: Block) -> Bytes {
        let (mut freed, partial) = pages(address, block.bytes);
        for page in partial {
            let Some(page) = page else { continue };
            match self.sharers.entry(page) {
                Entry::Occupied(sharers) if *sharers.get() <= 1 => freed += u64::from(sharers.remove()),
                Entry::Occupied(mut sharers) => *sharers.get_mut() -= 1,
                Entry::Vacant(_) => {}
            }
        }
        PAGE.times(freed)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn block(bytes: u64) -> Block {
        Block { bytes: Bytes::new(bytes), card: 0, kind: Kind::Allocated, context: Context(1) }
    }

    /// The addresses and NVML's figures are from an H100 with driver 580.
    #[test]
    fn the_charge_follows_a_real_drivers_packing() {
        const M: u64 = 1 << 20;
        let (mut blocks, mut charged) = (Blocks::default(), Bytes::ZERO);
        for (bytes, address, figure) in [
            (1000, 0xb7e0_0000, 2),
            (M, 0xb7e0_0800, 2),
            (M, 0xbc80_0000, 4),
            (M + 4096, 0xbca0_0000, 6),
            (3 * M, 0xbcc0_0000, 10),
            (M / 2, 0xbcb0_1000, 10),
            (M - 4096, 0xbd00_0000, 12),
            (5 * M + 1, 0xbd20_0000, 18),
            (2 * M, 0xbd80_0000, 20),
        ] {
            charged += blocks.insert(address, block(bytes)).1;
            assert_eq!(charged, Bytes::mib(figure), "{address:x}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn the_charge_is_the_pages_that_living_blocks_touch(
            layout in prop::collection::vec((0..3u64, 1..12u64, any::<u8>()), 1..30),
        ) {
            const UNIT: u64 = 1 << 19;
            let (mut blocks, mut charged, mut living, mut end) = (Blocks::default(), Bytes::ZERO, Vec::new(), 0);
            for (gap, units, order) in layout {
                let address = end + gap * UNIT;
                end = address + units * UNIT;
                charged += blocks.insert(address, block(units * UNIT)).1;
                living.push((order, address, end));
            }
            living.sort_unstable();
            loop {
                let touched: BTreeSet<u64> = living.iter().flat_map(|(_, start, end)| start >> 21..=(end - 1) >> 21).collect();
                prop_assert_eq!(charged, PAGE.times(touched.len() as u64));
                let Some((_, address, _)) = living.pop() else { break };
                let block = blocks.take(address).unwrap();
                charged -= blocks.leave_pages(address, block);
            }
        }
    }
}
