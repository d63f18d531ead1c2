//! A count of bytes that cannot wrap.

use std::fmt;
use std::iter::Sum;
use std::ops::{Add, AddAssign, Sub, SubAssign};

use serde::{Deserialize, Serialize};

/// A count of bytes. `+` and `-` stop at the ends of the range: a sum that overflows fits no budget,
/// and a difference never goes below zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Bytes(u64);

impl Bytes {
    /// Nothing.
    pub const ZERO: Self = Self(0);

    /// `count` bytes.
    pub const fn new(count: u64) -> Self {
        Self(count)
    }

    /// `count` MiB.
    pub const fn mib(count: u64) -> Self {
        Self(count.saturating_mul(1 << 20))
    }

    /// The count.
    pub const fn get(self) -> u64 {
        self.0
    }

    /// Whether this is nothing.
    pub const fn is_zero(self) -> bool {
        self.0 == 0
    }

    /// `count` times this.
    pub const fn times(self, count: u64) -> Self {
        Self(self.0.saturating_mul(count))
    }

    /// How many whole `unit`s it takes to hold this. A unit of zero counts as one byte.
    pub const fn units(self, unit: Self) -> u64 {
        if unit.0 == 0 { self.0 } else { self.0.div_ceil(unit.0) }
    }

    /// The next multiple of `unit`.
    pub const fn round_up(self, unit: Self) -> Self {
        if unit.0 == 0 { self } else { unit.times(self.units(unit)) }
    }

    /// The exact Kubernetes quantity, in the largest binary unit that divides it: `4Gi`, `1536Mi`.
    pub fn quantity(self) -> String {
        [(40, "Ti"), (30, "Gi"), (20, "Mi"), (10, "Ki")]
            .into_iter()
            .find(|(shift, _)| self.0 != 0 && self.0.trailing_zeros() >= *shift)
            .map_or_else(|| self.0.to_string(), |(shift, unit)| format!("{}{unit}", self.0 >> shift))
    }
}

/// For people: whole MiB rounded up, as `nvidia-smi` counts, or bytes below 1 MiB.
impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_zero() || *self >= Self::mib(1) {
            f.pad(&format!("{} MiB", self.units(Self::mib(1))))
        } else {
            f.pad(&format!("{} B", self.0))
        }
    }
}

impl Add for Bytes {
    type Output = Self;
    fn add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

impl Sub for Bytes {
    type Output = Self;
    fn sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}

impl AddAssign for Bytes {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl SubAssign for Bytes {
    fn sub_assign(&mut self, other: Self) {
        *self = *self - other;
    }
}

impl Sum for Bytes {
    fn sum<I: Iterator<Item = Self>>(counts: I) -> Self {
        counts.fold(Self::ZERO, Add::add)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn arithmetic_stops_at_the_ends() {
        let most = Bytes::new(u64::MAX);
        assert_eq!(Bytes::new(1) - Bytes::new(2), Bytes::ZERO);
        assert_eq!(most + Bytes::new(1), most);
        assert_eq!(most.round_up(Bytes::mib(2)), most);
        assert_eq!(Bytes::new(1).round_up(Bytes::mib(2)), Bytes::mib(2));
    }

    #[test]
    fn quantities_are_exact_and_text_is_rounded_up() {
        assert_eq!(Bytes::mib(4096).quantity(), "4Gi");
        assert_eq!(Bytes::mib(1536).quantity(), "1536Mi");
        assert_eq!(Bytes::new(4_000_000_001).quantity(), "4000000001");
        assert_eq!((Bytes::mib(3) + Bytes::new(1)).to_string(), "4 MiB");
        assert_eq!(Bytes::new(12).to_string(), "12 B");
    }
}
