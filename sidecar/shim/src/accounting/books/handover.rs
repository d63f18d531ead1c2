//! Shared memory that its owner has freed stays on the card if an importer has it open. The importer is charged
//! for it when it next measures itself. Where that is late, the owner stays charged meanwhile.

use std::time::Duration;

use gpuslice_api::Bytes;

use super::{Books, CardIndex};

pub struct Handover {
    card: CardIndex,
    bytes: Bytes,
    freed_at: Duration,
}

impl Books {
    /// Keeps freed memory charged, if some importer has been `silent_since` it was freed.
    #[inline]
    pub fn hand_over(&mut self, card: CardIndex, bytes: Bytes, silent_since: Option<Duration>) {
        if let Some(freed_at) = silent_since {
            self.handovers.push(Handover { card, bytes, freed_at });
            self.accounts.on(card, |account| account.handed_over += bytes);
        }
    }

    /// Credits what was freed on `card` at the times that are `over`. Returns whether there was any.
    pub fn end_handovers(&mut self, card: CardIndex, over: impl Fn(Duration) -> bool) -> bool {
        let ended = self.handovers.extract_if(.., |each| each.card == card && over(each.freed_at));
        let bytes: Bytes = ended.map(|each| each.bytes).sum();
        self.accounts.on(card, |account| account.handed_over -= bytes);
        !bytes.is_zero()
    }

    /// The size of the blocks that other processes may have open.
    pub fn exported_bytes(&self) -> Bytes {
        self.exported.iter().filter_map(|address| self.blocks.get(*address)).map(|block| block.span()).sum()
    }
}
