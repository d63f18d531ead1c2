//! A process's own slot: taking it, charging memory to it, and describing the process in it.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64, fence};
use std::time::Duration;

use gpuslice_api::Bytes;

use crate::layout::Slot;
use crate::life::{Life, Phase};
use crate::{Blocker, Flag, Flags, Holding, Kind, Ledger, LedgerError, Note, State, account, now, stat, sys};

/// The right to write one slot. It lasts as long as the thread that took it.
#[derive(Clone, Copy)]
pub struct OwnSlot {
    pub(crate) ledger: Ledger,
    pub(crate) slot: &'static Slot,
    index: usize,
    word: &'static AtomicU64,
    life: Life,
}

impl Ledger {
    /// Takes a slot for this process, until the calling thread ends. That thread must use no robust mutex.
    pub fn join(self, command: &str) -> Result<OwnSlot, LedgerError> {
        self.reap();
        // A claim that was never completed belongs to a process that was killed or stopped just then.
        // Taking it over is safe, and is the last resort only because it makes a live claimant start again.
        for phase in [Phase::Free, Phase::Claimed, Phase::Free] {
            for (index, (word, slot)) in self.0.lives.iter().zip(&self.0.slots).enumerate() {
                let life = Life::read(word);
                if life.phase() != phase {
                    continue;
                }
                self.0.control.slots_used.fetch_max(index as u32 + 1, SeqCst);
                let Some(claim) = life.claim(word) else { continue };
                let thread = sys::watch(word).map_err(LedgerError::Unwatched)?;
                if let Some(life) = claim.occupy(word, thread) {
                    let own = OwnSlot { ledger: self, slot, index, word, life };
                    own.introduce(command);
                    return Ok(own);
                }
            }
        }
        Err(LedgerError::Full)
    }
}

impl OwnSlot {
    /// Replaces all that the slot's last owner left.
    fn introduce(self, command: &str) {
        let slot = self.slot;
        for small in [&slot.state, &slot.blockers, &slot.notes, &slot.restless] {
            small.store(0, Relaxed);
        }
        let words = [&slot.want.ticket, &slot.died, &slot.heirs, &slot.order, &slot.reply, &slot.host_cgroup];
        let sizes = [&slot.host_resident.0, &slot.host_reserved.0];
        for word in words.into_iter().chain(sizes).chain(slot.tried.iter().map(|time| &time.0)) {
            word.store(0, Relaxed);
        }
        for card in 0..slot.cards.len() {
            self.describe(card, &Holding::default());
        }
        let mut text = command.bytes();
        for word in &slot.command {
            word.store(u64::from_le_bytes(std::array::from_fn(|_| text.next().unwrap_or(0))), Relaxed);
        }
        slot.pid.store(std::process::id(), Relaxed);
        slot.pid_namespace.store(stat::pid_namespace().unwrap_or(0), Relaxed);
        slot.last_active.set(now());
        slot.generation.store(self.life.generation(), Release);
    }

    /// The ledger that this slot is in.
    pub fn ledger(self) -> Ledger {
        self.ledger
    }

    /// The slot's number.
    pub fn index(self) -> usize {
        self.index
    }

    pub(crate) fn generation(self) -> u32 {
        self.life.generation()
    }

    /// This slot's charge on a card. There is none once the slot has passed to someone else.
    fn charge_word(self, card: usize) -> Option<&'static AtomicU64> {
        self.ledger.0.charges.get(card)?.get(self.index).filter(|_| Life::read(self.word) == self.life)
    }

    /// Raises the charge on `card` to `bytes` if all charges then stay within `limit`. One thread at a time.
    pub fn try_charge(self, card: usize, bytes: Bytes, limit: Bytes) -> bool {
        let grow = |own| account::grow(own, self.life.generation(), bytes, limit, || self.ledger.used(card));
        self.charge_word(card).and_then(grow).inspect(|total| self.ledger.record_peak(card, *total)).is_some()
    }

    /// Sets the charge on `card`, whatever the budget. One thread at a time.
    #[inline]
    pub fn set_charge(self, card: usize, bytes: Bytes) {
        let Some(own) = self.charge_word(card) else { return };
        let before = account::charge(own);
        if bytes == before {
            return;
        }
        account::set(own, self.life.generation(), bytes);
        if bytes > before {
            self.ledger.record_peak(card, self.ledger.used(card));
        } else {
            self.ledger.announce_room();
        }
    }

    /// Publishes the breakdown of a charge. Its total is not read.
    pub fn describe(self, card: usize, holding: &Holding) {
        let Some(cell) = self.slot.cards.get(card) else { return };
        cell.kinds.iter().zip(&holding.kinds).for_each(|(size, bytes)| size.set(*bytes));
        cell.shrinkable.set(holding.shrinkable);
        cell.away.set(holding.away);
        cell.swappable.set(holding.swappable);
        cell.swapped.set(holding.swapped);
    }

    /// Publishes one kind of a charge's breakdown.
    #[inline(always)]
    pub fn describe_kind(self, card: usize, kind: Kind, bytes: Bytes) {
        if let Some(size) = self.slot.cards.get(card).and_then(|cell| cell.kinds.get(kind as usize)) {
            size.set(bytes);
        }
    }

    /// Publishes the process's state.
    pub fn set_state(self, state: State) {
        self.slot.state.store(state as u32, Release);
    }

    /// Publishes when the process last used a card.
    pub fn set_last_active(self, time: Duration) {
        self.slot.last_active.set(time);
    }

    /// Publishes how many parks in a row were undone at once.
    pub fn set_restless(self, count: u32) {
        self.slot.restless.store(count, Release);
    }

    /// Publishes whether a blocker applies.
    pub fn set_blocker(self, blocker: Blocker, applies: bool) {
        set_flag(&self.slot.blockers, blocker, applies);
    }

    /// The blockers that apply.
    pub fn blockers(self) -> Flags<Blocker> {
        Flags::from_bits(self.slot.blockers.load(Acquire))
    }

    /// Publishes whether a note applies.
    pub fn set_note(self, note: Note, applies: bool) {
        set_flag(&self.slot.notes, note, applies);
    }

    /// Publishes the process's resident host memory.
    pub fn set_host_resident(self, bytes: Bytes) {
        self.slot.host_resident.set(bytes);
    }

    /// Says that this process is about to take `bytes` of host memory in `cgroup`, or with zero that it
    /// is done. Returns what all live processes of that cgroup have reserved, this one included.
    pub fn reserve_host(self, cgroup: u64, bytes: Bytes) -> Bytes {
        self.slot.host_cgroup.store(cgroup, Release);
        self.slot.host_reserved.set(bytes);
        fence(SeqCst);
        let neighbours = self.ledger.live_slots().filter(|slot| slot.host_cgroup.load(Acquire) == cgroup);
        neighbours.map(|slot| slot.host_reserved.get()).sum()
    }
}

fn set_flag(bits: &AtomicU32, flag: impl Flag, applies: bool) {
    if (bits.load(Acquire) & flag.bit() != 0) == applies {
        return;
    }
    if applies {
        bits.fetch_or(flag.bit(), SeqCst);
    } else {
        bits.fetch_and(!flag.bit(), SeqCst);
    }
}
