//! The driver: the table of its entry points, where each is, and the calls that we make for ourselves.
//! Nothing here passes the gate.

pub mod cuda;
pub mod events;
pub mod mapping;
pub mod nvml;
pub mod status;
pub mod stubs;
pub mod table;
mod targets;
pub mod work;

pub use self::targets::{MAX_WORDS, NCCL_IN_USE, TARGETS, UNGATED, adopt, family_of, load};
