//! A best-fit allocator of address ranges, in logarithmic time.

use std::collections::{BTreeMap, BTreeSet};

pub struct Ranges {
    by_start: BTreeMap<u64, u64>,
    by_length: BTreeSet<(u64, u64)>,
    /// Free ranges never merge across a multiple of this.
    fence: u64,
}

impl Ranges {
    pub const fn fenced(fence: u64) -> Self {
        Self { by_start: BTreeMap::new(), by_length: BTreeSet::new(), fence }
    }

    pub fn of(start: u64, length: u64) -> Self {
        let mut ranges = Self::fenced(u64::MAX);
        ranges.give(start, length);
        ranges
    }

    pub fn take(&mut self, length: u64) -> Option<u64> {
        let &(free, start) = self.by_length.range((length, 0)..).next()?;
        self.remove(start);
        if free > length {
            self.insert(start + length, free - length);
        }
        Some(start)
    }

    /// Frees a range, and returns the length of the free range that it has become part of.
    pub fn give(&mut self, mut start: u64, length: u64) -> u64 {
        let mut end = start + length;
        if !end.is_multiple_of(self.fence) {
            end += self.remove(end);
        }
        if let Some((&before, &free)) = self.by_start.range(..start).next_back()
            && before + free == start
            && !start.is_multiple_of(self.fence)
        {
            start -= self.remove(before);
        }
        self.insert(start, end - start);
        end - start
    }

    /// Forgets the free range that starts here, if there is one, and returns its length.
    pub fn remove(&mut self, start: u64) -> u64 {
        let length = self.by_start.remove(&start);
        length.inspect(|&length| _ = self.by_length.remove(&(length, start))).unwrap_or(0)
    }

    fn insert(&mut self, start: u64, length: u64) {
        self.by_start.insert(start, length);
        self.by_length.insert((length, start));
    }
}
