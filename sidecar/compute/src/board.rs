//! The memory in which a card's pods tell each other who has work.
//!
//! Any pod can write any of it, so any bytes are a valid value, and nothing that is written there lasts: a flag
//! lapses unless it is renewed. It is a sealed memfd, because a file could be truncated under those who map it.
//! Old pods outlive an upgrade, so nothing here moves without a new version of the roster.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::Duration;

use crate::{MS, Micros};

/// How many pods of one card can take part.
pub const ROWS: usize = 512;
/// A board whose host has been silent for this long is no longer used.
const HOST_SILENCE: Micros = 3000 * MS;
/// A pod is on the card for this long after one of its processes last said so.
const PRESENCE: Micros = 2000 * MS;
/// A flag lasts for the rest of a period of 2¹⁴ µs, and for the next one: 33 ms at most.
const PERIOD_BITS: u32 = 14;

#[repr(C)]
pub struct Layout {
    heartbeat: Moment,
    /// Rung when a pod that was held may be free to go.
    bell: AtomicU32,
    levels: [Level; 3],
    rows: [Row; ROWS],
}

/// What the pods of one priority share.
#[repr(C, align(64))]
pub struct Level {
    /// The furthest that a pod's `used` had come when it was given a turn.
    pub clock: AtomicU64,
    /// The row of the pod that was given the last.
    pub turn: AtomicU64,
}

/// One pod.
#[repr(C, align(64))]
pub struct Row {
    /// It has work, on the card or held.
    pub needs_card: Flag,
    /// It has work on the card.
    pub runs: Flag,
    /// Its time on the card, divided by its weight. It wraps around.
    pub used: AtomicU64,
    /// When it last had work.
    pub busy: Moment,
    /// When it last had a context on the card.
    pub present: Moment,
    /// How far its time on the card, and its time held, have been counted.
    pub counted: [Moment; 2],
    /// Its longest kernel, graph or copy.
    pub longest: Peak,
}

/// A bit for each of a pod's processes, below the number of the period in which they were raised. A process
/// that has work raises its bit over and over, so it does no harm that two may share one.
#[repr(transparent)]
pub struct Flag(AtomicU64);

#[repr(transparent)]
pub struct Moment(AtomicU64);

/// The greatest span of the last 8 to 17 seconds, below the number of the period in which it was seen.
#[repr(transparent)]
pub struct Peak(AtomicU64);

impl Peak {
    const PERIOD_BITS: u32 = 23;

    pub fn raise(&self, span: Micros, now: Micros) {
        if span >= self.get(now) {
            self.0.store(now >> Self::PERIOD_BITS << 32 | span.min(u32::MAX.into()), Relaxed);
        }
    }

    pub fn get(&self, now: Micros) -> Micros {
        let word = self.0.load(Relaxed);
        if (now >> Self::PERIOD_BITS).abs_diff(word >> 32) <= 1 { word & u64::from(u32::MAX) } else { 0 }
    }
}

impl Flag {
    fn period(now: Micros) -> u32 {
        (now >> PERIOD_BITS) as u32
    }

    pub fn raise(&self, bit: u32, now: Micros) {
        let (period, word) = (Self::period(now), self.0.load(Relaxed));
        if (word >> 32) as u32 != period {
            self.0.store(u64::from(period) << 32 | u64::from(bit), SeqCst);
        } else if word as u32 & bit == 0 {
            self.0.fetch_or(bit.into(), SeqCst);
        }
    }

    /// Returns whether the bit was raised.
    pub fn lower(&self, bit: u32) -> bool {
        self.0.load(Relaxed) as u32 & bit != 0 && self.0.fetch_and(!u64::from(bit), SeqCst) as u32 & bit != 0
    }

    /// How many processes have it raised. Their clocks may have been read a little after `now`.
    pub fn count(&self, now: Micros) -> u32 {
        let word = self.0.load(SeqCst);
        let is_fresh = Self::period(now).wrapping_sub((word >> 32) as u32).wrapping_add(1) <= 2;
        if is_fresh { (word as u32).count_ones() } else { 0 }
    }
}

impl Moment {
    pub fn set(&self, now: Micros) {
        self.0.store(now, Relaxed);
    }

    pub fn age(&self, now: Micros) -> Micros {
        now.abs_diff(self.0.load(Relaxed))
    }

    /// Moves it to `now`. Returns how much of the last `span` lay after it.
    pub fn advance(&self, span: Micros, now: Micros) -> Micros {
        now.saturating_sub(self.0.swap(now, Relaxed)).min(span)
    }
}

impl Row {
    pub fn is_present(&self, now: Micros) -> bool {
        self.present.age(now) < PRESENCE
    }
}

/// One process's mapping of a card's board.
pub struct Board(NonNull<Layout>);

// SAFETY: the layout is all atomics.
unsafe impl Send for Board {}
// SAFETY: as above.
unsafe impl Sync for Board {}

impl Board {
    pub(crate) const BYTES: usize = size_of::<Layout>();

    /// Maps a memfd, unless it is too short or could be made so. The descriptor may then be closed.
    pub fn map(file: BorrowedFd) -> Option<Self> {
        let (file, access) = (file.as_raw_fd(), libc::PROT_READ | libc::PROT_WRITE);
        // SAFETY: the descriptor is open, and a new mapping at an address of the kernel's choice overlaps nothing.
        let address = unsafe {
            let seals = libc::fcntl(file, libc::F_GET_SEALS);
            let is_sealed = seals >= 0 && seals & libc::F_SEAL_SHRINK != 0;
            if !is_sealed || libc::lseek(file, 0, libc::SEEK_END) < Self::BYTES as i64 {
                return None;
            }
            libc::mmap(ptr::null_mut(), Self::BYTES, access, libc::MAP_SHARED, file, 0)
        };
        NonNull::new(address.cast()).filter(|_| address != libc::MAP_FAILED).map(Self)
    }

    fn layout(&self) -> &Layout {
        // SAFETY: the mapping is page-aligned, cannot become too short, and lasts as long as `self`.
        unsafe { self.0.as_ref() }
    }

    pub(crate) fn row(&self, row: usize) -> &Row {
        let [first, ..] = &self.layout().rows;
        self.layout().rows.get(row).unwrap_or(first)
    }

    pub(crate) fn level(&self, priority: gpuslice_api::Priority) -> &Level {
        let [low, normal, high] = &self.layout().levels;
        match priority {
            gpuslice_api::Priority::Low => low,
            gpuslice_api::Priority::Normal => normal,
            gpuslice_api::Priority::High => high,
        }
    }

    /// Says that the host is at work.
    pub fn beat(&self, now: Micros) {
        self.layout().heartbeat.set(now);
    }

    /// Whether it is, so that the roster can be believed.
    pub fn is_kept(&self, now: Micros) -> bool {
        self.layout().heartbeat.age(now) < HOST_SILENCE
    }

    pub(crate) fn ring(&self) {
        gpuslice_ledger::ring(&self.layout().bell);
    }

    /// What to give [`listen`](Self::listen), read before looking at the board.
    pub fn rings(&self) -> u32 {
        self.layout().bell.load(SeqCst)
    }

    /// Sleeps until a pod has let go since `rings` was read, for `limit` at most. It may return early.
    pub fn listen(&self, rings: u32, limit: Micros) {
        gpuslice_ledger::listen(&self.layout().bell, rings, Duration::from_micros(limit));
    }
}

impl Drop for Board {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `map` made, and nothing borrows from it any more.
        unsafe { libc::munmap(self.0.as_ptr().cast(), Self::BYTES) };
    }
}

#[cfg(test)]
pub mod tests {
    use std::fs::File;
    use std::mem::offset_of;
    use std::os::fd::{AsFd, FromRawFd};

    use super::*;

    pub fn memfd(bytes: usize, seals: i32) -> File {
        // SAFETY: the name is a C string, and the new descriptor has no other owner.
        unsafe {
            let file = File::from_raw_fd(libc::memfd_create(c"board".as_ptr(), libc::MFD_ALLOW_SEALING));
            file.set_len(bytes as u64).unwrap();
            libc::fcntl(file.as_raw_fd(), libc::F_ADD_SEALS, seals);
            file
        }
    }

    #[test]
    fn version_1_is_pinned() {
        let layout = [offset_of!(Layout, bell), offset_of!(Layout, levels), offset_of!(Layout, rows)];
        assert_eq!((layout, size_of::<Row>(), Board::BYTES), ([8, 64, 256], 64, 33024));
        let row = [offset_of!(Row, used), offset_of!(Row, busy), offset_of!(Row, present)];
        assert_eq!((offset_of!(Row, runs), row, offset_of!(Row, longest)), (8, [16, 24, 32], 56));
    }

    #[test]
    fn memory_that_could_end_under_a_reader_is_not_mapped() {
        let maps = |bytes, seals| Board::map(memfd(bytes, seals).as_fd()).is_some();
        assert!(maps(Board::BYTES, libc::F_SEAL_SHRINK));
        assert!(!maps(Board::BYTES, 0) && !maps(Board::BYTES - 1, libc::F_SEAL_SHRINK));
        assert!(Board::map(File::open("/proc/self/exe").unwrap().as_fd()).is_none());
    }

    #[test]
    fn a_dead_processs_bit_lapses_even_while_its_sibling_works() {
        let (flag, start) = (Flag(0.into()), 1 << 30);
        flag.raise(1, start);
        flag.raise(2, start);
        assert_eq!([0, 32 * MS, 33 * MS].map(|later| flag.count(start + later)), [2, 2, 0]);
        flag.raise(2, start + 17 * MS);
        assert!(flag.lower(2));
        assert_eq!(flag.count(start + 17 * MS), 0);
    }
}
