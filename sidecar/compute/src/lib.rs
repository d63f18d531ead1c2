//! Who computes next on a card whose pods have priorities or weights.
//!
//! The node's side, a `Host`, gives each pod of such a card two things. The [`Roster`] lists the pods with their
//! priorities and weights, and no pod can change it. The [`Board`] is memory that they all write, to say who has
//! work. From those each process works out for itself, in [`turns`], whether its next launch must wait.
//!
//! [`Demand`] says when a process has work, and [`Backlog`] and [`Estimate`] how long that work will take.

// This code runs inside other people's processes, on data that any of them may have damaged.
#![warn(clippy::expect_used, clippy::indexing_slicing, clippy::panic)]

mod backlog;
#[allow(unsafe_code)]
mod board;
mod demand;
mod estimate;
#[cfg(feature = "host")]
mod host;
mod place;
mod roster;
pub mod turns;

pub use backlog::Backlog;
pub use board::Board;
pub use demand::{Demand, Look};
pub use estimate::Estimate;
#[cfg(feature = "host")]
pub use host::{Guest, Host};
pub use place::Place;
pub use roster::{Member, Roster};

/// A moment of the clock that all containers of a node share, or a span, in microseconds.
pub type Micros = u64;

/// One millisecond.
pub const MS: Micros = 1000;

/// The time now.
pub fn now() -> Micros {
    gpuslice_ledger::now().as_micros() as Micros
}
