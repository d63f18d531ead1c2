//! A pod's account of card memory, in a file that all of its processes map.
//!
//! The [`Ledger`] has one slot for each process. A process's shim holds its [`OwnSlot`], through which
//! it charges memory, waits for room and takes orders. The sidecar reads [`Snapshot`]s and gives the
//! orders. Nobody locks anything: every step is one atomic write that leaves the ledger valid, so any
//! process may be killed or stopped at any instruction.

// This code runs inside other people's processes, on data that any of them may have damaged.
#![warn(clippy::expect_used, clippy::indexing_slicing, clippy::panic)]

mod account;
mod compute;
mod control;
mod file;
mod gauge;
mod heirs;
mod holding;
mod importers;
mod ladder;
mod layout;
mod life;
mod orders;
mod own_slot;
mod reader;
mod reaper;
mod snapshot;
mod stat;
mod summary;
#[allow(unsafe_code)]
mod sys;
mod vocabulary;
mod wants;

pub use compute::Compute;
pub use control::{Arrival, Counters, Pacing, RDMA_DEVICES, Reclaimed, Traffic};
pub use file::{Ledger, LedgerError, MAX_GRANT_BYTES, create, read_grant, ring_pipe};
pub use holding::Holding;
pub use ladder::{Frees, Idle, LADDER, PARK_IDLE, Rule, SHRINK_IDLE, Undo};
pub use layout::MAX_PROCESSES;
pub use orders::{Order, Pending};
pub use own_slot::OwnSlot;
pub use reader::{Reader, announce_grant};
pub use snapshot::{ACTIVE, Process, Snapshot, is_stray};
pub use stat::Stat;
pub use summary::{Figure, Loan, Summary, Usage};
pub use sys::{listen, now, ring};
pub use vocabulary::{Blocker, Flag, Flags, Kind, Note, Outcome, State, Step};
pub use wants::{Verdict, Want};
