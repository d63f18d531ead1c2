//! A process's own slot.

use std::sync::atomic::Ordering::SeqCst;

use crate::layout::{Layout, Slot, State};
use crate::{Card, MIB, Machine, children, life, pid_namespace};

/// This process's place in a [`Machine`]. Its threads must take turns to call `take` and `give_back`.
pub struct Member {
    pub(crate) layout: &'static Layout,
    pub(crate) slot: usize,
}

impl Member {
    /// Claims a slot until the process exits or calls `exec`. There is none if the machine is full.
    pub fn join(machine: &Machine) -> Option<Self> {
        let member = Self { layout: machine.layout, slot: life::claim(machine.layout)? };
        member.set_state(State::Running);
        member.entry().contexts.store(0, SeqCst);
        member.entry().unlisted_mib.iter().for_each(|unlisted| unlisted.store(0, SeqCst));
        member.entry().serial.store(machine.layout.joined.fetch_add(1, SeqCst), SeqCst);
        member.entry().pid_namespace.store(pid_namespace(), SeqCst);
        member.entry().pid.store(std::process::id(), SeqCst);
        children::watch(member.layout, member.slot);
        Some(member)
    }

    fn entry(&self) -> &Slot {
        &self.layout.slots[self.slot]
    }

    /// Takes bytes of a card, rounded up to a MiB, and says whether there was room.
    pub fn take(&self, card: Card, bytes: u64) -> bool {
        let account = &self.layout.accounts[card.index];
        bytes == 0
            || account.raise(self.layout, card.index, self.slot, bytes.div_ceil(MIB), card.capacity() / MIB)
    }

    /// Undoes a [`take`](Self::take).
    pub fn give_back(&self, card: Card, bytes: u64) {
        self.layout.accounts[card.index].lower(self.slot, bytes.div_ceil(MIB));
    }

    /// The bytes that this process holds of a card.
    pub fn held(&self, card: Card) -> u64 {
        self.layout.accounts[card.index].held_mib(self.slot) * MIB
    }

    /// Changes how many of the bytes that this process holds are left out of NVML's figure for it.
    pub fn add_unlisted(&self, card: Card, bytes: i64) {
        self.entry().unlisted_mib[card.index].fetch_add((bytes / MIB as i64) as u32, SeqCst);
    }

    /// Publishes whether this process has a context on a card, which is what makes NVML list it.
    pub fn set_has_context(&self, card: Card, has: bool) {
        let others = self.entry().contexts.load(SeqCst) & !(1 << card.index);
        self.entry().contexts.store(others | u32::from(has) << card.index, SeqCst);
    }

    /// Where this process stands with the checkpoint API.
    pub fn state(&self) -> State {
        State::from_word(self.entry().state.load(SeqCst))
    }

    /// Publishes a new state.
    pub fn set_state(&self, state: State) {
        self.entry().state.store(state as u32, SeqCst);
    }
}
