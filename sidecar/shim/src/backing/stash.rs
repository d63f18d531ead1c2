//! A piece's contents while it is off the card.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::{ptr, slice};

use crate::os::pages::Pages;

/// What is copied at once. Measured: both half and twice this size are slower.
pub const CHUNK: usize = 2 << 20;

/// Chunks that hold only zeroes are never touched, and so take no host memory.
pub struct Stash {
    pages: Pages,
    written: Vec<AtomicBool>,
}

impl Stash {
    /// For `bytes`, which are whole chunks: the driver maps nothing smaller.
    pub fn new(bytes: usize) -> Option<Self> {
        let pages = Pages::map(bytes).filter(|_| bytes.is_multiple_of(CHUNK))?;
        Some(Self { pages, written: (0..bytes / CHUNK).map(|_| false.into()).collect() })
    }

    pub fn chunks(&self) -> usize {
        self.written.len()
    }

    /// # Safety
    /// `from` must have a chunk's bytes, and no other thread may use chunk `number` meanwhile.
    pub unsafe fn put(&self, number: usize, from: *const u8) {
        static ZEROES: [u8; 1024] = [0; _];
        // SAFETY: as promised, and the pages have room for each chunk that has a flag.
        unsafe {
            let has_data = slice::from_raw_parts(from, CHUNK).chunks(ZEROES.len()).any(|part| part != ZEROES);
            if let Some(written) = self.written.get(number).filter(|_| has_data) {
                ptr::copy_nonoverlapping(from, self.at(number), CHUNK);
                written.store(true, Relaxed);
            }
        }
    }

    /// # Safety
    /// `to` must have room for a chunk, and no thread may be putting one.
    pub unsafe fn get(&self, number: usize, to: *mut u8) {
        // SAFETY: as for `put`.
        unsafe {
            if self.written.get(number).is_some_and(|written| written.load(Relaxed)) {
                ptr::copy_nonoverlapping(self.at(number), to, CHUNK);
            } else {
                to.write_bytes(0, CHUNK);
            }
        }
    }

    fn at(&self, number: usize) -> *mut u8 {
        (self.pages.address() + number * CHUNK) as *mut u8
    }
}
