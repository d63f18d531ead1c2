//! Simulated cards, shared between processes through one mapped file.
//!
//! A [`Machine`] is that file. A process that uses CUDA joins it as a [`Member`], which owns a slot and
//! says there how much of each card it holds. A card's use is the sum over the slots whose owners live.
//! Nothing here takes a lock, so a process may be killed or stopped at any instruction.

#![allow(unsafe_code)]

mod account;
mod children;
pub mod ffi;
mod hold;
mod layout;
mod life;
mod locate;
mod machine;
mod member;
mod namespace;
mod settings;
mod slices;
mod trouble;

pub use hold::Hold;
pub use layout::{MAX_CARDS, MAX_PROCESSES, State};
pub use locate::locate;
pub use machine::{Card, Machine, Process};
pub use member::Member;
pub use namespace::{local_pids, pid_namespace};
pub use settings::{Settings, parse_mib};
pub use trouble::Condition;

/// Cards are accounted in whole mebibytes.
pub const MIB: u64 = 1 << 20;

/// What both libraries call every card.
pub const CARD_NAME: &str = "Simulated GPU";

/// The CUDA version that the stand-in driver implements, as `cuDriverGetVersion` spells it.
pub const CUDA_VERSION: i32 = 13000;

/// Nanoseconds on the clock that all processes share.
pub fn now() -> u64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is a valid place for the answer.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &raw mut time) };
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}
