//! The bytes of the state file. All zeroes after the header is a machine with no processes.

use std::sync::atomic::{AtomicU32, AtomicU64};

use crate::Settings;

/// The most cards that a machine can have.
pub const MAX_CARDS: usize = 16;
/// The most processes that can have called `cuInit` and still be alive.
pub const MAX_PROCESSES: usize = 2048;

/// The most exports and imports that can be open at once.
pub(crate) const MAX_HOLDS: usize = 1 << 16;

/// How many of a card's Xid errors a listener may fall behind by.
pub(crate) const KEPT_XIDS: usize = 64;

/// Names the layout: change the digit when the layout changes.
pub(crate) const MAGIC: [u8; 8] = *b"gpu-sim5";

#[repr(C)]
pub(crate) struct Layout {
    pub header: Header,
    /// One more than the highest slot ever claimed.
    pub slots_used: AtomicU32,
    /// How many processes have joined so far.
    pub joined: AtomicU32,
    /// How many bytes of the file past this structure have been lent for IPC data.
    pub lent: AtomicU64,
    /// How many blocks have been exported so far.
    pub shares: AtomicU32,
    /// One more than the highest row of `holds` ever claimed.
    pub holds_used: AtomicU32,
    /// Each slot's sign of life; see `life`.
    pub lives: [AtomicU32; MAX_PROCESSES],
    pub slots: [Slot; MAX_PROCESSES],
    pub holds: [HoldRow; MAX_HOLDS],
    pub accounts: [Account; MAX_CARDS],
    pub troubles: [Trouble; MAX_CARDS],
}

/// Written once, before any other process can open the file.
#[repr(C)]
pub(crate) struct Header {
    pub magic: [u8; 8],
    pub cards: u64,
    pub settings: Settings,
    pub total_mib: [u64; MAX_CARDS],
    pub uuids: [[u8; 16]; MAX_CARDS],
}

#[repr(C)]
pub(crate) struct Slot {
    pub pid_namespace: AtomicU64,
    pub pid: AtomicU32,
    pub serial: AtomicU32,
    pub state: AtomicU32,
    /// One more than `serial`, from its first fork until its children are known to have gone.
    pub forked: AtomicU32,
    /// A bit for each card on which the process has a context.
    pub contexts: AtomicU32,
    /// How much of what it holds on each card NVML does not put down to it.
    pub unlisted_mib: [AtomicU32; MAX_CARDS],
}

/// One process's hold on one shared block; see `hold`.
#[repr(C)]
pub(crate) struct HoldRow {
    pub who: AtomicU64,
    pub what: AtomicU64,
}

/// Who holds how much of one card; see `account`.
#[repr(C)]
pub(crate) struct Account {
    pub latest: AtomicU64,
    pub peak_mib: AtomicU64,
    pub busy_until: AtomicU64,
    pub held: [AtomicU64; MAX_PROCESSES],
    /// See `slices`.
    pub work: [[AtomicU64; 2]; MAX_PROCESSES],
}

/// What is wrong with one card; see `trouble`.
#[repr(C)]
pub(crate) struct Trouble {
    pub condition: AtomicU32,
    /// Its size, unless that is still the one in the header.
    pub resized_mib: AtomicU32,
    /// How many requests it has had no room for.
    pub refusals: AtomicU32,
    pub raised: AtomicU32,
    pub xids: [AtomicU32; KEPT_XIDS],
}

/// Where a process stands with the checkpoint API, numbered as CUDA numbers it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// Calls go through.
    Running,
    /// Calls block; the memory is on the card.
    Locked,
    /// Calls block; the memory has left the card.
    Checkpointed,
}

impl State {
    pub(crate) fn from_word(word: u32) -> Self {
        match word {
            0 => Self::Running,
            1 => Self::Locked,
            _ => Self::Checkpointed,
        }
    }
}
