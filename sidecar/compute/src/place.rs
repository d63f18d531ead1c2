//! One process's part in sharing a card: what it writes on the board, and what it makes of the rest.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use crate::board::{Board, Row};
use crate::roster::{Member, Roster};
use crate::turns::{self, DEBT, Hold, Standing};
use crate::{MS, Micros};

/// How much work may still be queued when more is added, beside a pod of a higher priority. It covers the time
/// that a launch takes to reach the card.
const SHORT_QUEUE: Micros = 200;
/// The same among equals, where it only has to be short beside a turn.
const LONG_QUEUE: Micros = 4 * MS;
/// A short queue costs its pod speed, so none is kept for a pod that has had no work for this long.
const DORMANT: Micros = 60_000 * MS;

/// A process among the pods that are on its card now.
pub struct Place {
    /// The card's board.
    pub board: Arc<Board>,
    own: Member,
    bit: u32,
    others: Vec<Member>,
    /// Whether the pods of its priority take turns.
    takes_turns: bool,
    /// The greatest weight among them.
    heaviest: u64,
    /// How much work it may have queued on a stream when it adds more. `None` if it waits for nobody.
    pub queue: Option<Micros>,
    /// Whether a pod of a lower priority waits for it.
    pub is_urgent: bool,
}

impl Place {
    /// Says that the process in this `slot` of its ledger is on the card, and looks who else is. There is no
    /// place for one that neither waits nor is waited for.
    pub fn take(board: &Arc<Board>, roster: &Roster, slot: usize, now: Micros) -> Option<Self> {
        let own = roster.own;
        let row = board.row(own.row);
        if !row.is_present(now) {
            row.busy.set(now);
        }
        row.present.set(now);
        let is_present = |other: &Member| board.row(other.row).is_present(now);
        let others: Vec<Member> = roster.others.iter().copied().filter(is_present).collect();
        let is_awake = |other: &Member| board.row(other.row).busy.age(now) < DORMANT;
        let equals = || others.iter().filter(|other| other.priority == own.priority);
        let yields = others.iter().any(|other| other.priority > own.priority && is_awake(other));
        let is_urgent = others.iter().any(|other| other.priority < own.priority);
        // Urgent work would otherwise have to wait for the queue of each.
        let takes_turns = equals().any(|other| yields || own.contends_with(other));
        let queue = if yields { Some(SHORT_QUEUE) } else { takes_turns.then_some(LONG_QUEUE) };
        let heaviest = equals().map(Member::weight).fold(own.weight(), u64::max);
        let (board, bit) = (board.clone(), 1 << (slot % 32));
        let place = Self { board, own, bit, others, takes_turns, heaviest, queue, is_urgent };
        (queue.is_some() || is_urgent).then_some(place)
    }

    fn row(&self) -> &Row {
        self.board.row(self.own.row)
    }

    /// A pod's `time` on the card, as its weight makes it count.
    fn weigh(&self, member: &Member, time: Micros) -> i64 {
        (time * self.heaviest / member.weight()) as i64
    }

    fn standing(&self, member: &Member, now: Micros) -> Standing {
        let (row, level) = (self.board.row(member.row), self.board.level(member.priority));
        Standing {
            row: member.row,
            priority: member.priority,
            lead: turns::lead(row.used.load(Relaxed), level.clock.load(Relaxed), self.weigh(member, DEBT)),
            has_turn: level.turn.load(Relaxed) == member.row as u64,
            needs_card: row.needs_card.count(now) > 0,
            silence: row.busy.age(now),
        }
    }

    /// See [`turns::decide`].
    pub fn hold(&self, cost: Micros, idled: Micros, now: Micros) -> Option<Hold> {
        let counts = |other: &&Member| self.takes_turns || other.priority > self.own.priority;
        let others = self.others.iter().filter(counts).map(|other| self.standing(other, now));
        turns::decide(&self.standing(&self.own, now), others, cost, idled)
    }

    /// See [`turns::patience`].
    pub fn patience(&self, hold: Hold, cost: Micros, now: Micros) -> Micros {
        let rest = self.others.iter().chain([&self.own]).filter(|each| each.priority <= self.own.priority);
        turns::patience(
            hold,
            cost,
            rest.map(|each| u64::from(self.board.row(each.row).needs_card.count(now))).sum(),
        )
    }

    /// Notes a launch that nobody was before.
    pub fn take_turn(&self) {
        let level = self.board.level(self.own.priority);
        let used = self.row().used.load(Relaxed);
        if turns::lead(used, level.clock.load(Relaxed), self.weigh(&self.own, DEBT)) > 0 {
            level.clock.store(used, Relaxed);
        }
        if level.turn.load(Relaxed) != self.own.row as u64 {
            level.turn.store(self.own.row as u64, Relaxed);
        }
    }

    /// Wakes the next pod, if this one has just had its turn.
    pub fn pass_turn(&self) {
        if self.board.level(self.own.priority).turn.load(Relaxed) == self.own.row as u64 {
            self.board.ring();
        }
    }

    /// Says whether the process has work, on the card or held. Yes must be said again within 16 ms.
    pub fn set_needs_card(&self, needs_card: bool, now: Micros) {
        if needs_card {
            self.row().needs_card.raise(self.bit, now);
        } else if self.row().needs_card.lower(self.bit) {
            self.board.ring();
        }
    }

    /// The same for work on the card.
    pub fn set_runs(&self, runs: bool, now: Micros) {
        if runs {
            self.row().runs.raise(self.bit, now);
        } else {
            self.row().runs.lower(self.bit);
        }
    }

    /// Says that the process was at work just now.
    pub fn set_busy(&self, now: Micros) {
        self.row().busy.set(now);
    }

    /// Counts the last `span`, in which the process had work on the card, unless another of its pod has. The
    /// driver divides the card evenly among those with work, so this returns the pod's part of it.
    pub fn charge(&self, span: Micros, now: Micros) -> Micros {
        let (row, clock) = (self.row(), self.board.level(self.own.priority).clock.load(Relaxed));
        let beside = self.others.iter().filter(|other| self.board.row(other.row).runs.count(now) > 0).count();
        let time = row.counted[0].advance(span, now) / (1 + beside as u64);
        // With no turns to take, no debt may build up against the day that there are.
        let weighed = if self.takes_turns { self.weigh(&self.own, time) } else { 0 };
        let most = self.weigh(&self.own, DEBT);
        let lead = turns::lead(row.used.load(Relaxed), clock, most) + weighed;
        row.used.store(clock.wrapping_add_signed(lead.min(most)), Relaxed);
        time
    }

    /// Says that one kernel, graph or copy of the process's takes this long.
    pub fn report_length(&self, length: Micros, now: Micros) {
        self.row().longest.raise(length, now);
    }

    /// The longest that this pod has lately reported, and the longest of the pods of a lower priority.
    pub fn lengths(&self, now: Micros) -> [Micros; 2] {
        let lower = self.others.iter().filter(|other| other.priority < self.own.priority);
        let longest = |member: &Member| self.board.row(member.row).longest.get(now);
        [longest(&self.own), lower.map(longest).max().unwrap_or(0)]
    }

    /// The part of the last `span`, in which the process was held, that no other of its pod has counted.
    pub fn count_held(&self, span: Micros, now: Micros) -> Micros {
        self.row().counted[1].advance(span, now)
    }
}

#[cfg(test)]
mod tests;
