//! One card's charge: what the hooks know of, what is reserved, and what only NVML can explain.

use gpuslice_api::Bytes;
use gpuslice_ledger::{Holding, Kind};

/// A card's index in the grant.
pub type CardIndex = usize;

/// This process's account on one card.
#[derive(Clone, Copy, Debug, Default)]
pub struct Account {
    kinds: [Bytes; Kind::ALL.len()],
    /// Their sum.
    known: Bytes,
    /// NVML's figure less the kinds that it counts: modules, stacks, and any error in our estimates.
    unexplained: i64,
    /// What the driver will take later by itself, and the unexplained part that shows that it has.
    expected: Bytes,
    expected_at: i64,
    /// How far the driver has taken this process alone past the limit.
    pub overshoot: Bytes,
    /// For calls in progress, which may have taken it already.
    reserved: Bytes,
    /// Freed, but an importer that has not measured itself since may be keeping it on the card.
    pub(super) handed_over: Bytes,
    /// Still charged, but calls in progress may have freed it already.
    leaving: Bytes,
    /// Running totals of all that may have come and gone. Only differences are used, so they may wrap.
    came: u64,
    went: u64,
    /// The most that was charged when a measurement was last due.
    pub high_water: Bytes,
    pub shrinkable: Bytes,
    pub swappable: Bytes,
    pub reports: Reports,
}

/// What the program was told is free. Reclaim often frees more than was asked for, and a program that
/// measures its own use must not see more free after an allocation than before.
#[derive(Clone, Copy, Debug, Default)]
pub struct Reports {
    last: Option<Bytes>,
    ceiling: Option<Bytes>,
}

impl Reports {
    pub fn note_wait(&mut self, bytes: Bytes) {
        self.ceiling = self.ceiling.or(self.last).map(|free| free - bytes);
    }

    /// What to report, when `free` is.
    pub fn report(&mut self, free: Bytes) -> Bytes {
        *self.last.insert(self.ceiling.take().map_or(free, |ceiling| ceiling.min(free)))
    }
}

/// The account just before NVML was asked.
#[derive(Clone, Copy, Default)]
pub struct Mark {
    least: Bytes,
    most: Bytes,
    came: u64,
    went: u64,
}

fn signed(bytes: Bytes) -> i64 {
    i64::try_from(bytes.get()).unwrap_or(i64::MAX)
}

impl Account {
    pub fn of(&self, kind: Kind) -> Bytes {
        self.kinds.get(kind as usize).copied().unwrap_or_default()
    }

    /// Whether the program has asked for anything here but contexts.
    pub fn has_data(&self) -> bool {
        self.known > self.of(Kind::Context)
    }

    /// What is on the card, or will be again after a wake from being parked.
    pub fn resident(&self) -> Bytes {
        Bytes::new(self.known.get().saturating_add_signed(self.unexplained)) + self.expected
    }

    /// The charge.
    #[inline(always)]
    pub fn total(&self, on_card: bool) -> Bytes {
        self.reserved + self.handed_over + if on_card { self.resident() } else { Bytes::ZERO }
    }

    /// The charge and its parts, with `shrunk` given back and `swapped` in host memory.
    pub fn holding(&self, on_card: bool, shrunk: Bytes, swapped: Bytes) -> Holding {
        let total = self.total(on_card);
        if !on_card {
            return Holding {
                total,
                away: shrunk + swapped + self.resident(),
                swapped,
                ..Holding::default()
            };
        }
        let [_, allocated, managed, mapped, pools, graphs] = self.kinds;
        let kinds = [self.context(), allocated, managed, mapped, pools, graphs];
        Holding {
            total,
            kinds,
            shrinkable: self.shrinkable,
            swappable: self.swappable,
            away: shrunk + swapped,
            swapped,
        }
    }

    /// What the contexts take, with all that the driver has taken by itself.
    pub fn context(&self) -> Bytes {
        Bytes::new(self.of(Kind::Context).get().saturating_add_signed(self.unexplained)) + self.expected
    }

    pub fn reserve(&mut self, bytes: Bytes) {
        self.reserved += bytes;
        self.came = self.came.wrapping_add(bytes.get());
    }

    pub fn unreserve(&mut self, bytes: Bytes) {
        self.reserved -= bytes;
    }

    pub fn begin_leaving(&mut self, bytes: Bytes) {
        self.leaving += bytes;
        self.went = self.went.wrapping_add(bytes.get());
    }

    pub fn end_leaving(&mut self, bytes: Bytes) {
        self.leaving -= bytes;
    }

    #[inline(always)]
    pub fn add(&mut self, kind: Kind, bytes: Bytes) {
        let Some(held) = self.kinds.get_mut(kind as usize) else { return };
        *held += bytes;
        self.known += bytes;
        self.came = self.came.wrapping_add(bytes.get());
    }

    #[inline(always)]
    pub fn remove(&mut self, kind: Kind, bytes: Bytes) {
        let Some(held) = self.kinds.get_mut(kind as usize) else { return };
        let bytes = bytes.min(*held);
        *held -= bytes;
        self.known -= bytes;
        self.went = self.went.wrapping_add(bytes.get());
    }

    pub fn set(&mut self, kind: Kind, bytes: Bytes) {
        let held = self.of(kind);
        self.add(kind, bytes - held);
        self.remove(kind, held - bytes);
    }

    /// Charges memory that the driver has taken, or not yet given back, until a measurement says otherwise.
    pub fn presume(&mut self, bytes: Bytes) {
        self.unexplained = self.unexplained.saturating_add(signed(bytes));
        // A reading that was taken before this must not undo it.
        self.went = self.went.wrapping_add(bytes.get());
    }

    /// Something that the driver takes when it is first needed has changed in size. Its growth is charged
    /// until a reading shows that the driver has taken about as much.
    pub fn expect(&mut self, before: Bytes, after: Bytes) {
        self.expected = self.expected + (after - before) - (before - after);
        self.expected_at = self.unexplained.saturating_add(signed(self.expected) / 8 * 7);
    }

    /// The last context has ended.
    pub fn expect_nothing(&mut self) {
        self.expected = Bytes::ZERO;
    }

    /// Sets what the driver is taken to hold for itself, where there is no reading.
    pub fn estimate(&mut self, more: Bytes, less: Bytes) {
        self.unexplained = signed(more) - signed(less);
    }

    pub fn mark(&self) -> Mark {
        // NVML does not count managed memory as a process's.
        let counted = self.known - self.of(Kind::Managed);
        Mark {
            least: counted - self.leaving,
            most: counted + self.reserved,
            came: self.came,
            went: self.went,
        }
    }

    /// Takes in a figure that NVML gave since `mark`. Other threads went on allocating meanwhile, so it
    /// only bounds the unexplained part, which moves no further than it must. With none, it is exact.
    pub fn reconcile(&mut self, mark: Mark, figure: Bytes) {
        let most = mark.most + Bytes::new(self.came.wrapping_sub(mark.came));
        let least = signed(mark.least).saturating_sub(signed(Bytes::new(self.went.wrapping_sub(mark.went))));
        let figure = signed(figure);
        self.unexplained = self.unexplained.max(figure - signed(most)).min(figure.saturating_sub(least));
        if self.unexplained >= self.expected_at {
            self.expect_nothing();
        }
    }

    /// Notes that a reading took the account from `before` to where it is now.
    pub fn note_overshoot(&mut self, before: Bytes, limit: Bytes) {
        let growth = self.resident() - before.max(limit);
        if !growth.is_zero() {
            self.overshoot = growth + if before > limit { self.overshoot } else { Bytes::ZERO };
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_quiet_reading_is_taken_exactly_and_leaves_managed_memory_charged() {
        let mut account = Account::default();
        account.add(Kind::Context, Bytes::mib(520));
        account.add(Kind::Managed, Bytes::mib(64));
        for figure in [518, 1400, 254] {
            account.reconcile(account.mark(), Bytes::mib(figure));
            assert_eq!(account.total(true), Bytes::mib(figure + 64));
            assert_eq!(account.context(), Bytes::mib(figure));
        }
    }

    #[test]
    fn a_parked_account_charges_only_what_its_wake_has_reserved() {
        let mut account = Account::default();
        account.add(Kind::Allocated, Bytes::mib(100));
        let Holding { total, away, .. } = account.holding(false, Bytes::mib(264), Bytes::ZERO);
        assert_eq!((total, away), (Bytes::ZERO, Bytes::mib(364)));
        account.reserve(away);
        assert_eq!(account.total(false), Bytes::mib(364));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        /// Four threads allocate and free, and a fifth measures, a step at a time in any order.
        #[test]
        fn readings_among_calls_in_progress_never_misplace_a_byte(turns in prop::collection::vec(0..5usize, 0..400)) {
            const OVERHEAD: Bytes = Bytes::new(777);
            let (mut account, mut card) = (Account::default(), OVERHEAD);
            account.reconcile(account.mark(), card);
            let (mut steps, mut mark, mut figure) = ([0; 5], account.mark(), card);
            for thread in turns {
                let size = Bytes::new(10u64.pow(thread as u32));
                match (thread, steps[thread] % 6) {
                    (4, 0 | 3) => mark = account.mark(),
                    (4, 1 | 4) => figure = card,
                    (4, _) => account.reconcile(mark, figure),
                    (_, 0) => account.reserve(size),
                    (_, 1) => card += size,
                    (_, 2) => { account.unreserve(size); account.add(Kind::Allocated, size) }
                    (_, 3) => account.begin_leaving(size),
                    (_, 4) => card -= size,
                    (_, _) => { account.end_leaving(size); account.remove(Kind::Allocated, size) }
                }
                steps[thread] += 1;
                prop_assert!(account.total(true) >= card);
                prop_assert_eq!(account.context(), OVERHEAD);
            }
        }
    }
}
