//! Blocks that several processes hold.
//!
//! A shared block counts as its exporter's. If the exporter lets go or dies first, the block stays on
//! the card, and the first living importer inherits it.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::SeqCst;

use crate::layout::{HoldRow, Layout};
use crate::{Card, MIB, Member, life};

// Both words of a row carry the share's number in their high half, so a half-written row is known.
// The low half of `who` is the slot and this flag; that of `what` is the size and the card.
const EXPORTER: u64 = 1 << 31;
const CARD_SHIFT: u32 = 24;

/// This process's hold on a shared block, until it is dropped.
pub struct Hold {
    layout: &'static Layout,
    row: &'static HoldRow,
    /// The number by which all processes know the block.
    pub share: u32,
}

impl Member {
    /// Announces a block that this process has already taken. There is no hold if the table is full.
    pub fn export(&self, card: Card, bytes: u64) -> Option<Hold> {
        self.hold(self.layout.shares.fetch_add(1, SeqCst) + 1, EXPORTER, card, bytes)
    }

    /// Keeps another process's block on the card.
    pub fn import(&self, share: u32, card: Card, bytes: u64) -> Option<Hold> {
        self.hold(share, 0, card, bytes)
    }

    /// Whether the exporter of a block still holds it.
    pub fn is_exported(&self, share: u32) -> bool {
        living(self.layout).any(|(who, _)| who >> 32 == u64::from(share) && who & EXPORTER != 0)
    }

    fn hold(&self, share: u32, role: u64, card: Card, bytes: u64) -> Option<Hold> {
        let (layout, tag) = (self.layout, u64::from(share) << 32);
        let (_, row) = layout.holds.iter().enumerate().find(|&(index, row)| {
            layout.holds_used.fetch_max(index as u32 + 1, SeqCst);
            row.who.compare_exchange(0, tag | role | self.slot as u64, SeqCst, SeqCst).is_ok()
        })?;
        row.what.store(tag | (card.index as u64) << CARD_SHIFT | bytes.div_ceil(MIB), SeqCst);
        Some(Hold { layout, row, share })
    }
}

impl Hold {
    /// Lets go, and says whether that was the last hold on the block.
    pub fn release(self) -> bool {
        let (layout, share) = (self.layout, u64::from(self.share));
        drop(self);
        !living(layout).any(|(who, _)| who >> 32 == share)
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.row.who.store(0, SeqCst);
    }
}

fn slot_of(who: u64) -> usize {
    who as usize % crate::MAX_PROCESSES
}

fn rows(layout: &Layout) -> impl Iterator<Item = &HoldRow> {
    layout.holds.iter().take(layout.holds_used.load(SeqCst) as usize)
}

fn living(layout: &Layout) -> impl Iterator<Item = (u64, u64)> {
    rows(layout)
        .map(|row| (row.who.load(SeqCst), row.what.load(SeqCst)))
        .filter(|&(who, what)| who != 0 && who >> 32 == what >> 32 && life::is_alive(layout, slot_of(who)))
}

/// The slot and the size in MiB of each block of a card that an importer has inherited.
pub(crate) fn inherited(layout: &Layout, card: usize) -> Vec<(usize, u64)> {
    let mut heirs = BTreeMap::new();
    for (who, what) in living(layout).filter(|&(_, what)| (what as u32 >> CARD_SHIFT) as usize == card) {
        let heir = heirs.entry(who >> 32).or_insert(Some((slot_of(who), what % (1 << CARD_SHIFT))));
        if who & EXPORTER != 0 {
            *heir = None;
        }
    }
    heirs.into_values().flatten().collect()
}

/// Frees the rows that a dead process left behind.
pub(crate) fn clear_if_dead(layout: &Layout, slot: usize) {
    for row in rows(layout) {
        let who = row.who.load(SeqCst);
        if who != 0 && slot_of(who) == slot && !life::is_alive(layout, slot) {
            let _ = row.who.compare_exchange(who, 0, SeqCst, SeqCst);
        }
    }
}
