//! How a batch of one kind and size is put together and taken apart. Python works that out, as it does for any batch.

use std::ptr::copy_nonoverlapping;

use crate::memory::{Head, Mapping};

/// One tensor. In a batch, those of all calls lie one after another.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Leaf {
    /// Its offset in a slot.
    pub own: usize,
    pub size: usize,
    /// Where the first call's is, in the executor's memory.
    pub on_host: usize,
}

/// Whoever makes one promises that its addresses are good for as long as the server has it.
pub struct BatchLayout {
    pub inputs: Vec<Leaf>,
    pub results: Vec<Leaf>,
    /// It reads the inputs from the executor's memory, and writes the results there. If it is null, Python does.
    pub graph: usize,
}

impl Leaf {
    fn of_call(&self, place: usize) -> *mut u8 {
        (self.on_host + place * self.size) as *mut u8
    }
}

impl BatchLayout {
    pub fn gather(&self, place: usize, slot: &Mapping<Head>) {
        for leaf in &self.inputs {
            // SAFETY: The slot checks its bounds, and the layout has room for this place. A caller that writes
            // meanwhile gives itself other inputs.
            unsafe { copy_nonoverlapping(slot.bytes(leaf.own, leaf.size), leaf.of_call(place), leaf.size) };
        }
    }

    pub fn deal(&self, place: usize, slot: &Mapping<Head>) {
        for leaf in &self.results {
            // SAFETY: As in `gather`.
            unsafe { copy_nonoverlapping(leaf.of_call(place), slot.bytes(leaf.own, leaf.size), leaf.size) };
        }
    }
}
