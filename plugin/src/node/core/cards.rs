//! What is known of one card at one moment.

use gpuslice_api::{Bytes, CardUuid};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Card {
    pub uuid: CardUuid,
    /// The number in its device node's name.
    pub minor: u32,
    pub model: String,
    pub condition: Condition,
    /// Its memory, less what the driver reserves for itself.
    pub usable: Bytes,
    /// How much of that is in use.
    pub used: Bytes,
    pub processes: Vec<Listed>,
}

/// Whether a card can be offered. Each reason completes "the card is not offered, because".
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Condition {
    Healthy,
    Unhealthy(String),
    /// Nothing is wrong with it, but it cannot be shared.
    Skipped(&'static str),
}

/// A process that NVML lists on a card.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Listed {
    pub pid: u32,
    /// Zero where the driver gives no figure.
    pub bytes: Bytes,
}

impl Card {
    /// A healthy card with nothing on it.
    pub fn idle(uuid: CardUuid, minor: u32, usable: Bytes) -> Self {
        Self {
            uuid,
            minor,
            model: String::new(),
            condition: Condition::Healthy,
            usable,
            used: Bytes::ZERO,
            processes: Vec::new(),
        }
    }

    #[cfg(test)]
    pub fn numbered(number: u8, mib: u64) -> Self {
        Self::idle(CardUuid([number; 16]), number.into(), Bytes::mib(mib))
    }
}
