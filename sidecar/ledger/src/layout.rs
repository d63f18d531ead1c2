//! The bytes of the ledger file. Old pods outlive an upgrade, so nothing here moves: a new field takes
//! spare room and must be right when zero, and anything else needs a new version.
//!
//! Integers are little-endian. Times are microseconds of `CLOCK_MONOTONIC`, and sizes are bytes.

use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::Duration;

use gpuslice_api::{Bytes, MAX_CARDS};

/// How many processes of one pod can use the cards at once.
pub const MAX_PROCESSES: usize = 1024;
pub const MAGIC: [u8; 8] = *b"GPUSLICE";
pub const VERSION: u32 = 1;
/// Room for the members of `Kind`, and for those of `Step`.
pub const SET_ROOM: usize = 8;
pub const ARRIVALS: usize = 8;
pub const HEADER_BYTES: usize = 64;

/// The header that this build writes. The magic and the version stay where they are in every version.
pub fn header() -> Vec<u8> {
    let sizes = [VERSION as usize, size_of::<Layout>(), MAX_PROCESSES, MAX_CARDS, size_of::<Slot>()];
    let mut header = MAGIC.to_vec();
    header.extend(sizes.into_iter().flat_map(|size| (size as u32).to_le_bytes()));
    header.resize(HEADER_BYTES, 0);
    header
}

/// The whole file. Every field is an atomic integer, so any bytes are a valid value.
#[repr(C)]
pub struct Layout {
    header: [AtomicU64; HEADER_BYTES / 8],
    pub control: Control,
    /// Who is in each slot; see `life`.
    pub lives: [AtomicU64; MAX_PROCESSES],
    /// What each slot is charged, by card; see `account`. A card's column is dense, to be summed quickly.
    pub charges: [[AtomicU64; MAX_PROCESSES]; MAX_CARDS],
    pub slots: [Slot; MAX_PROCESSES],
}

/// What belongs to the pod as a whole.
#[repr(C)]
pub struct Control {
    /// One more than the highest slot ever taken.
    pub slots_used: AtomicU32,
    /// Rung for the sidecar.
    pub bell: AtomicU32,
    /// The end of the latest lease of any want, or 0, which spares allocations a look at the queue.
    pub wanted_until: Time,
    pub last_ticket: AtomicU64,
    pub heartbeat: Time,
    /// One more than the number of the reclaim depth; 0 until a sidecar has run.
    pub reclaim: AtomicU64,
    pub idle_after: Time,
    pub max_wait: Time,
    pub step_timeout: Time,
    pub peaks: [Size; MAX_CARDS],
    /// The most that one new context was measured to take.
    pub context_sizes: [Size; MAX_CARDS],
    pub refusals: AtomicU64,
    pub waits_granted: AtomicU64,
    pub waited: Time,
    pub wakes: AtomicU64,
    pub woke: Time,
    pub reclaims: [AtomicU64; SET_ROOM],
    pub reclaimed: [Size; SET_ROOM],
    pub arrival_count: AtomicU64,
    pub arrivals: [ArrivalCell; ARRIVALS],
    /// Rung to ask the sidecar what is really free on the cards, and rung when it has answered.
    pub gauge_asked: AtomicU32,
    pub gauge_answered: AtomicU32,
    /// When the sidecar began its last reading, and what it read. All ones means that it cannot tell.
    pub gauged: Time,
    pub free_on_cards: [Size; MAX_CARDS],
    /// The ticket of the want that last got room.
    pub served: AtomicU64,
    /// Whether new memory is made so that it can be swapped: 0 for no, 1 for yes, and 2 for wherever that is safe.
    pub swap: AtomicU64,
    /// What swaps have moved out and in, and how long that took.
    pub swapped: [Size; 2],
    pub swapping: [Time; 2],
    /// Rung by whoever has replaced the grant.
    pub grant_bell: AtomicU32,
    unused: AtomicU32,
    /// How long processes have waited for borrowed memory.
    pub paused: Time,
    /// How often they have waited for memory that the pod had lent, and for how long.
    pub returns: AtomicU64,
    pub returning: Time,
    /// The size of the latest request that ended in out-of-memory.
    pub last_refused: Size,
    /// Its time on its cards, and with a launch held.
    pub on_card: Time,
    pub held: Time,
    /// For each card: when priorities or weights were last in force, and two lengths of work; see `compute`.
    pub sharing: [[Time; 3]; MAX_CARDS],
    spare: [AtomicU64; 339],
}

#[repr(C)]
pub struct ArrivalCell {
    pub at: Time,
    pub card: AtomicU64,
    pub bytes: Size,
}

/// What one process says about itself, and what is said to it.
#[repr(C)]
pub struct Slot {
    /// The generation that the other fields describe. It is written last.
    pub generation: AtomicU32,
    /// Rung for the process's agent.
    pub bell: AtomicU32,
    /// Rung for the process's waiting thread.
    pub want_bell: AtomicU32,
    pub state: AtomicU32,
    pub blockers: AtomicU32,
    pub notes: AtomicU32,
    /// How many parks in a row were undone at once.
    pub restless: AtomicU32,
    /// For people, and for a reaper in the same pid namespace. It is not an identity.
    pub pid: AtomicU32,
    pub pid_namespace: AtomicU64,
    /// When the death was first seen, in milliseconds, tagged as a charge is.
    pub died: AtomicU64,
    pub last_active: Time,
    pub command: [AtomicU64; 8],
    pub want: WantCell,
    pub order: AtomicU64,
    pub ordered: Time,
    pub reply: AtomicU64,
    /// When each step last ended.
    pub tried: [Time; SET_ROOM],
    pub host_resident: Size,
    pub host_cgroup: AtomicU64,
    pub host_reserved: Size,
    /// When its agent began its last reading of NVML.
    pub measured: Time,
    /// When a neighbour last saw that it was dead and still exiting.
    pub seen_exiting: Time,
    /// What is known of its lock, tagged as a charge is; see `heirs`.
    pub heirs: AtomicU64,
    spare: [AtomicU64; 25],
    pub cards: [CardCell; MAX_CARDS],
}

#[repr(C)]
pub struct WantCell {
    /// The place in the queue, or 0 for no want. It is written last.
    pub ticket: AtomicU64,
    pub card: AtomicU32,
    pub flags: AtomicU32,
    pub bytes: Size,
    pub since: Time,
    pub lease: Time,
    pub verdict: AtomicU64,
    spare: AtomicU64,
}

/// The breakdown of one process's charge on one card. Only `Layout::charges` counts against the budget.
#[repr(C)]
pub struct CardCell {
    pub kinds: [Size; SET_ROOM],
    /// What a shrink would give back.
    pub shrinkable: Size,
    /// What a wake must find room for.
    pub away: Size,
    /// What a swap could move, and the part of `away` that one has.
    pub swappable: Size,
    pub swapped: Size,
}

/// A moment or a span.
#[repr(transparent)]
pub struct Time(pub AtomicU64);

/// A count of bytes.
#[repr(transparent)]
pub struct Size(pub AtomicU64);

pub fn micros(time: Duration) -> u64 {
    u64::try_from(time.as_micros()).unwrap_or(u64::MAX)
}

impl Time {
    pub fn get(&self) -> Duration {
        Duration::from_micros(self.0.load(Acquire))
    }

    pub fn set(&self, time: Duration) {
        self.0.store(micros(time), Release);
    }
}

impl Size {
    pub fn get(&self) -> Bytes {
        Bytes::new(self.0.load(Acquire))
    }

    pub fn set(&self, bytes: Bytes) {
        self.0.store(bytes.get(), Release);
    }

    /// Raises it to `bytes`, writing only if that changes it.
    pub fn raise(&self, bytes: Bytes) {
        if self.get() < bytes {
            self.0.fetch_max(bytes.get(), Release);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fmt::Write;
    use std::mem::offset_of;

    use super::*;
    use crate::{Blocker, Kind, Note, Outcome, State, Step};

    #[test]
    fn version_1_is_pinned() {
        let mut text = format!("header {:02x?}\n", &header()[..28]);
        macro_rules! describe {
            ($($type:ident: $($field:ident)*;)*) => {$(
                writeln!(text, "{} {}", stringify!($type), size_of::<$type>()).unwrap();
                $(writeln!(text, "  {} {}", offset_of!($type, $field), stringify!($field)).unwrap();)*
            )*};
        }
        describe! {
            Layout: header control lives charges slots;
            Control: slots_used bell wanted_until last_ticket heartbeat reclaim idle_after max_wait step_timeout
                peaks context_sizes refusals waits_granted waited wakes woke reclaims reclaimed arrival_count
                arrivals gauge_asked gauge_answered gauged free_on_cards served swap swapped swapping
                grant_bell paused returns returning last_refused on_card held sharing spare;
            ArrivalCell: at card bytes;
            Slot: generation bell want_bell state blockers notes restless pid pid_namespace died last_active
                command want order ordered reply tried host_resident host_cgroup host_reserved measured seen_exiting heirs spare cards;
            WantCell: ticket card flags bytes since lease verdict spare;
            CardCell: kinds shrinkable away swappable swapped;
        }
        macro_rules! number {
            ($($set:ident)*) => {$(
                writeln!(text, "{} {}", stringify!($set), $set::ALL.map($set::name).join(" ")).unwrap();
            )*};
        }
        number!(Kind State Step Outcome Blocker Note);
        assert_eq!(text, include_str!("../tests/layout-v1.txt"), "\n{text}");
    }
}
