//! The calls that wait for one model, and which of them make the next batch.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use steady::usual_count;

use crate::frame::Entry;

/// No batch of several calls has more bytes of input.
const MAX_BATCH_BYTES: u64 = 256 << 20;

#[derive(Clone, Debug)]
pub struct Call {
    pub entry: Entry,
    pub key: Vec<u8>,
    pub arrived: Instant,
    /// From then until it was last sent to the executor, which may hand it back.
    pub waited: Duration,
    /// It was in flight when the context was spoiled. It runs by itself, to show whether it did that.
    pub suspect: bool,
    /// It loads weights.
    pub restores: bool,
    /// Its caller would take a call slot for more calls like it.
    pub wants_call_slot: bool,
}

impl Call {
    pub fn new(entry: Entry, key: Vec<u8>, arrived: Instant) -> Self {
        let waited = Duration::ZERO;
        Self { entry, key, arrived, waited, suspect: false, restores: false, wants_call_slot: false }
    }
}

#[derive(Default)]
pub struct Queue(VecDeque<Call>);

impl Queue {
    pub fn push(&mut self, call: Call) {
        self.0.push_back(call);
    }

    /// Puts a call back, ahead of all others.
    pub fn put_back(&mut self, call: Call) {
        self.0.push_front(call);
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Call> {
        self.0.iter()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn take_if(&mut self, mut unwanted: impl FnMut(&Call) -> bool) -> Vec<Call> {
        let (taken, kept): (VecDeque<Call>, _) = self.0.drain(..).partition(&mut unwanted);
        self.0 = kept;
        taken.into()
    }

    /// The oldest call, with the oldest compatible ones. A suspect waits until it `may_try_suspect`.
    pub fn next_batch(&mut self, max_rows: u32, may_try_suspect: impl FnOnce() -> bool) -> Vec<Call> {
        let Some(first) = self.0.front().filter(|call| !call.suspect || may_try_suspect()) else {
            return Vec::new();
        };
        let (mut chosen, mut rows, mut bytes) = (vec![0], first.entry.rows, first.entry.size);
        let can_share = |call: &Call| call.entry.rows > 0 && !call.suspect;
        let later = self.0.iter().enumerate().skip(1).take_while(|_| can_share(first));
        for (at, call) in later.filter(|(_, call)| can_share(call) && call.key == first.key) {
            (rows, bytes) = (rows.saturating_add(call.entry.rows), bytes + call.entry.size);
            if rows > max_rows || bytes > MAX_BATCH_BYTES {
                break;
            }
            chosen.push(at);
        }
        chosen.truncate(usual_count(chosen.len()));
        chosen.iter().enumerate().filter_map(|(gone, at)| self.0.remove(at - gone)).collect()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn batches_come_in_few_sizes() {
        let mut sizes: Vec<usize> = (1..=40).map(usual_count).collect();
        sizes.dedup();
        assert_eq!(sizes, [1, 2, 3, 4, 6, 8, 10, 12, 14, 16, 20, 24, 28, 32, 40]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn each_call_is_served_once_oldest_first_and_only_with_its_own_kind(
            calls in prop::collection::vec((0u8..3, 0u32..12, prop::bool::weighted(0.05)), 0..80),
        ) {
            let mut queue = Queue::default();
            for (caller, (key, rows, suspect)) in (0..).zip(calls.iter().copied()) {
                let entry = Entry { caller, rows, ..Entry::default() };
                queue.push(Call { suspect, ..Call::new(entry, vec![key], Instant::now()) });
            }
            let mut waiting: Vec<u64> = (0..calls.len() as u64).collect();
            while let batch @ [first, rest @ ..] = &queue.next_batch(8, || true)[..] {
                prop_assert_eq!(first.entry.caller, waiting[0]);
                prop_assert!(rest.iter().all(|call| call.key == first.key));
                if !rest.is_empty() {
                    prop_assert!(batch.iter().all(|call| call.entry.rows > 0 && !call.suspect));
                    prop_assert!(batch.iter().map(|call| call.entry.rows).sum::<u32>() <= 8);
                }
                for call in batch {
                    waiting.remove(waiting.binary_search(&call.entry.caller).unwrap());
                }
            }
            prop_assert_eq!(waiting, Vec::<u64>::new());
        }
    }
}
