//! The calls that have been noticed, and which of them make the next batch.

use std::time::Instant;

use crate::slots::Terms;

#[derive(Clone, Copy)]
pub struct Call {
    pub slot: usize,
    pub terms: Terms,
    pub noticed: Instant,
    /// The model is known to have been unchanged at some moment since the call was made.
    pub is_cleared: bool,
    /// It is served before the link's next frame.
    pub goes_first: bool,
}

/// The oldest call that is cleared, with the oldest such ones of its kind.
pub fn next_batch(calls: &[Call]) -> Option<(u64, usize)> {
    let Terms { kind, most, .. } = calls.iter().find(|call| call.is_cleared)?.terms;
    Some((kind, usual_count(calls.iter().filter(|call| call.fits(kind)).count().min(most))))
}

/// Moves the calls of such a batch to `batch`.
pub fn take(calls: &mut Vec<Call>, (kind, count): (u64, usize), batch: &mut Vec<Call>) {
    calls.retain(|call| {
        let is_taken = call.fits(kind) && batch.len() < count;
        batch.extend(is_taken.then_some(call));
        !is_taken
    });
}

impl Call {
    fn fits(&self, kind: u64) -> bool {
        self.is_cleared && self.terms.kind == kind
    }
}

/// Each size of batch needs a CUDA graph of its own, so there are few: four for each doubling from 8 on.
/// Rounding down wastes no work on padding, and the calls left over lead the next batch.
pub fn usual_count(count: usize) -> usize {
    let step = if count <= 4 { 1 } else { (count.next_power_of_two() / 8).max(2) };
    count - count % step
}
