//! Card memory and device addresses, each given back when dropped.

use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use simulator_cards::Card;

use super::ranges::Ranges;
use crate::error::{Error, Result};
use crate::process::process;

pub const PAGE: u64 = 2 << 20;

/// Rounds a size up. One that overflows fits on no card.
pub fn round_up(size: u64, unit: u64) -> Result<u64> {
    size.checked_next_multiple_of(unit).ok_or(Error::OutOfMemory)
}

/// Whole MiB of a card.
pub struct Charge {
    card: Card,
    bytes: u64,
    /// False for a figure that takes nothing of the card.
    is_real: bool,
}

impl Charge {
    pub fn none(card: Card) -> Self {
        Self { card, bytes: 0, is_real: true }
    }

    pub fn on_paper(card: Card) -> Self {
        Self { card, bytes: 0, is_real: false }
    }

    pub fn take(card: Card, bytes: u64) -> Result<Self> {
        let mut charge = Self::none(card);
        charge.resize(bytes).map(|()| charge)
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn resize(&mut self, bytes: u64) -> Result {
        let member = &process()?.member;
        if self.is_real && bytes < self.bytes {
            member.give_back(self.card, self.bytes - bytes);
        } else if self.is_real && !member.take(self.card, bytes - self.bytes) {
            return Err(Error::OutOfMemory);
        }
        self.bytes = bytes;
        Ok(())
    }

    pub fn split_off(&mut self, bytes: u64) -> Self {
        self.bytes -= bytes;
        Self { card: self.card, bytes, is_real: self.is_real }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        let _ = self.resize(0);
    }
}

/// Pages that fill the card but that NVML puts down to no process, as it does with managed memory.
pub struct Unlisted(Charge);

impl Unlisted {
    pub fn take(card: Card, bytes: u64) -> Result<Self> {
        let charge = Charge::take(card, round_up(bytes, PAGE)?)?;
        process()?.member.add_unlisted(card, charge.bytes as i64);
        Ok(Self(charge))
    }

    pub fn grow_to(&mut self, bytes: u64) -> Result {
        let more = bytes.saturating_sub(self.0.bytes);
        self.0.resize(self.0.bytes + more)?;
        process()?.member.add_unlisted(self.0.card, more as i64);
        Ok(())
    }
}

impl Drop for Unlisted {
    fn drop(&mut self) {
        if let Ok(process) = process() {
            process.member.add_unlisted(self.0.card, -(self.0.bytes as i64));
        }
    }
}

/// Whole pages of device addresses. The host has nothing there, so using one as a host pointer crashes.
pub struct Span {
    pub start: u64,
    pub length: u64,
}

fn addresses() -> MutexGuard<'static, Ranges> {
    static FREE: LazyLock<Mutex<Ranges>> = LazyLock::new(|| Mutex::new(Ranges::of(1 << 45, 1 << 45)));
    FREE.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Span {
    pub fn take(length: u64) -> Result<Self> {
        let length = round_up(length, PAGE)?;
        Ok(Self { start: addresses().take(length).ok_or(Error::OutOfMemory)?, length })
    }
}

impl Drop for Span {
    fn drop(&mut self) {
        addresses().give(self.start, self.length);
    }
}
