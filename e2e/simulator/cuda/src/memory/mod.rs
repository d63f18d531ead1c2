//! Every way to take card memory.
//!
//! Three things are kept apart: the charge on the card (`extent`), the addresses that a program may use
//! (`region`), and the bytes behind them (`block`), which take host memory only once written.

pub mod array;
pub mod block;
pub mod extent;
pub mod graph_pool;
pub mod heap;
pub mod plain;
pub mod pool;
pub mod ranges;
pub mod region;
pub mod share;
pub mod store;
pub mod vmm;

use simulator_cards::Card;

use crate::error::{Result, require};

/// The fields with which the properties of both pools and `cuMemCreate` begin.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Placement {
    kind: u32,
    handle_kinds: u32,
    location_kind: u32,
    device: i32,
}

impl Placement {
    const PINNED: u32 = 1;
    const MANAGED: u32 = 2;
    const DEVICE: u32 = 1;

    pub fn on(device: i32) -> Self {
        Self { kind: Self::PINNED, handle_kinds: 0, location_kind: Self::DEVICE, device }
    }

    pub fn is_on_host(self) -> bool {
        self.kind == Self::PINNED && matches!(self.location_kind, 2 | 3)
    }

    /// The card of a managed placement that prefers one.
    pub fn managed_card(self) -> Option<Result<Card>> {
        (self.kind == Self::MANAGED).then(|| Self { kind: Self::PINNED, ..self }.card())
    }

    pub fn card(self) -> Result<Card> {
        require(self.kind == Self::PINNED && self.location_kind == Self::DEVICE)?;
        crate::process::card(self.device)
    }
}
