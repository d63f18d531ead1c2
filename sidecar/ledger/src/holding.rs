//! One process's charge on one card, and what it is made of.

use gpuslice_api::Bytes;

use crate::Kind;

/// What one process holds on one card.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Holding {
    /// Its charge: the kinds, and room reserved for calls in progress.
    pub total: Bytes,
    /// By kind, in the order of [`Kind::ALL`].
    pub kinds: [Bytes; Kind::ALL.len()],
    /// What a shrink would give back.
    pub shrinkable: Bytes,
    /// What a swap could move.
    pub swappable: Bytes,
    /// What a shrink, a swap or a park gave back, and a wake will need.
    pub away: Bytes,
    /// The part of that which was swapped.
    pub swapped: Bytes,
}

impl Holding {
    /// What is held as `kind`.
    pub fn of(&self, kind: Kind) -> Bytes {
        self.kinds.get(kind as usize).copied().unwrap_or_default()
    }

    /// What the program asked for, as against what its contexts cost.
    pub fn data(&self) -> Bytes {
        self.kinds.iter().copied().sum::<Bytes>() - self.of(Kind::Context)
    }
}
