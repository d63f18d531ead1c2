//! The bytes of one allocation, which live as long as any address or handle refers to them.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::os::fd::AsRawFd;
use std::rc::Rc;

use simulator_cards::{Card, Hold};

use super::extent::Charge;
use super::store::Store;

pub struct Block {
    pub card: Card,
    pub size: u64,
    pub store: Store,
    /// Only `cuMemCreate` memory has a charge of its own; heaps and pools pay for the rest.
    pub charge: Option<Charge>,
    pub hold: Option<Hold>,
    pub imported: bool,
}

pub type SharedBlock = Rc<RefCell<Block>>;

impl Block {
    pub fn new(card: Card, size: u64) -> SharedBlock {
        Self::stored(card, size, Store::Private(BTreeMap::new()))
    }

    pub fn stored(card: Card, size: u64, store: Store) -> SharedBlock {
        Rc::new(RefCell::new(Self { card, size, store, charge: None, hold: None, imported: false }))
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // The charge goes first, so that the card never counts both it and an importer's inheritance.
        self.charge = None;
        // Only IPC data lies at an offset, in the state file. Other files go with their last descriptor.
        if self.hold.take().is_some_and(Hold::release)
            && let Store::Shared(file, base @ 1..) = &self.store
        {
            let mode = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE;
            // SAFETY: the call takes no pointers, and the stretch was lent to this block alone.
            unsafe { libc::fallocate(file.as_raw_fd(), mode, *base as i64, self.size as i64) };
        }
    }
}
