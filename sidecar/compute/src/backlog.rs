//! How long the work on one stream will still take.

use std::collections::VecDeque;

use crate::{MS, Micros};

/// A stream that is stuck gets no more marks than this.
const MOST_MARKS: usize = 16;
/// A stretch that is this late may be waiting for something that the program has yet to do.
const OVERDUE: Micros = 500 * MS;
/// Such a program may do the same at every step, so its stream is then left alone for this long.
const LEFT_ALONE: Micros = 20 * OVERDUE;

/// A stream's unfinished work, as stretches that each end at a mark: an event, of type `T`.
pub struct Backlog<T> {
    stretches: VecDeque<Stretch<T>>,
    /// What has been launched since the last mark.
    unmarked: Micros,
    /// When the first stretch began to run, and when it was last seen not to have ended.
    began: Micros,
    seen_running: Micros,
    /// Until then nothing waits for it.
    left_alone_until: Micros,
}

struct Stretch<T> {
    cost: Micros,
    queued: Micros,
    mark: T,
}

impl<T> Default for Backlog<T> {
    fn default() -> Self {
        Self { stretches: VecDeque::new(), unmarked: 0, began: 0, seen_running: 0, left_alone_until: 0 }
    }
}

impl<T> Backlog<T> {
    /// Adds work that takes `cost`. Returns how much now lies past the last mark.
    pub fn add(&mut self, cost: Micros) -> Micros {
        self.unmarked += cost;
        self.unmarked
    }

    /// Whether it takes another mark.
    pub fn has_room(&self) -> bool {
        self.stretches.len() < MOST_MARKS
    }

    /// Ends a stretch.
    pub fn mark(&mut self, mark: T, now: Micros) {
        if self.stretches.is_empty() {
            self.began = now;
        }
        self.stretches.push_back(Stretch { cost: std::mem::take(&mut self.unmarked), queued: now, mark });
    }

    /// Takes off the first mark, if the card `has_passed` it.
    pub fn pop(&mut self, has_passed: impl FnOnce(&T) -> bool, now: Micros) -> Option<T> {
        if !has_passed(&self.stretches.front()?.mark) {
            self.seen_running = now;
            return None;
        }
        let Stretch { cost, mark, .. } = self.stretches.pop_front()?;
        let next_queued = self.stretches.front().map_or(0, |next| next.queued);
        self.began = (self.began + cost).max(self.seen_running).max(next_queued).min(now);
        Some(mark)
    }

    /// The time that is left, if that is above `most` and waiting cannot be what keeps the work from ending. The
    /// marks that have passed must be off.
    pub fn excess(&mut self, most: Micros, now: Micros) -> Option<Micros> {
        if self.stretches.front().is_some_and(|first| now > self.began + first.cost + OVERDUE) {
            self.left_alone_until = now + LEFT_ALONE;
        }
        Some(self.remaining(now)).filter(|left| *left > most && now >= self.left_alone_until)
    }

    /// The time that is left. The first stretch is taken to run on schedule, and no later one to have begun, so
    /// a stream that does not get the card falls behind by one stretch at most.
    pub fn remaining(&self, now: Micros) -> Micros {
        let first = self.stretches.front().map_or(0, |first| first.cost);
        let marked: Micros = self.stretches.iter().map(|stretch| stretch.cost).sum();
        if self.stretches.is_empty() {
            0
        } else {
            marked + self.unmarked - now.saturating_sub(self.began).min(first)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_first_stretch_runs_down_by_the_clock() {
        let mut backlog = Backlog::default();
        for cost in [300, 200] {
            backlog.add(cost);
            backlog.mark(cost, 1000);
        }
        assert_eq!([1000, 1250, 9000].map(|now| backlog.remaining(now)), [500, 250, 200]);
        assert_eq!((backlog.pop(|_| false, 9000), backlog.pop(|_| true, 9050)), (None, Some(300)));
        assert_eq!(backlog.remaining(9050), 150);
    }

    #[test]
    fn a_stretch_that_is_very_late_is_not_waited_for_and_nor_are_the_next() {
        let mut backlog = Backlog::default();
        for queued in [0, 900 * MS, 900 * MS] {
            backlog.add(MS);
            backlog.mark((), queued);
        }
        backlog.pop(|()| true, 900 * MS);
        assert_eq!([1400 * MS, 1402 * MS].map(|now| backlog.excess(0, now)), [Some(MS), None]);
        while backlog.pop(|()| true, 1403 * MS).is_some() {}
        backlog.add(5 * MS);
        backlog.mark((), 11_401 * MS);
        assert_eq!([11_401 * MS, 11_402 * MS].map(|now| backlog.excess(0, now)), [None, Some(4 * MS)]);
    }
}
