//! The decision: whether a pod's next launch waits, and for how long at most.
//!
//! Pods are in one strict order: by priority, and then by their time on the card over their weight. A pod waits
//! while one before it has work, so the first of those with work never does. This is start-time fair queueing.

use std::cmp::Reverse;

use gpuslice_api::Priority;

use crate::{MS, Micros};

/// No call is held for longer.
pub const LONGEST_HOLD: Micros = 1000 * MS;
/// How much work a process may launch when a hold has run out.
pub const BURST: Micros = 150;
/// Held work gets at most one part in this many of the card's time.
const FLOOR: u64 = 20;
/// What the shortest work counts as in that, since a burst follows it and the card must change hands twice.
const LEAST_COST: Micros = 500;
/// How far the pod whose turn it is may get ahead, so that turns do not change at every launch.
const TURN: i64 = 10 * MS as i64;
/// How far behind a pod can fall, however long it is idle.
const CREDIT: i64 = 3 * TURN;
/// How much time on the card a pod can owe. That is also the most that it can lose by rubbish on the board.
pub const DEBT: Micros = 2000 * MS;
/// Work that takes longer is worth holding for a pod that has only paused.
const LONG_WORK: Micros = MS;

/// What the order depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Standing {
    /// Its row of the board, which breaks ties.
    pub row: usize,
    /// Its `priority`.
    pub priority: Priority,
    /// How far it is ahead of its share; see [`lead`].
    pub lead: i64,
    /// The last turn among its priority was its own.
    pub has_turn: bool,
    /// It has work, on the card or held.
    pub needs_card: bool,
    /// How long ago it last had.
    pub silence: Micros,
}

/// Why a launch must wait. A later member is the stronger reason.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Hold {
    /// A pod whose turn it is has paused, and long work would take the rest of that turn from it.
    Pause,
    /// It is the turn of another pod of this priority.
    Turn,
    /// A pod of a higher priority has work.
    Priority,
}

impl Standing {
    fn rank(&self) -> (Reverse<Priority>, i64, usize) {
        (Reverse(self.priority), self.lead - if self.has_turn { TURN } else { 0 }, self.row)
    }
}

/// How far a pod that has `used` this much is ahead of its priority's `clock`. More than `most` is rubbish, and
/// puts the pod first, so that its next turn mends the figure.
pub fn lead(used: u64, clock: u64, most: i64) -> i64 {
    let lead = used.wrapping_sub(clock) as i64;
    if lead > most { -CREDIT } else { lead.max(-CREDIT) }
}

/// Why `own` may not launch work that takes `cost`, if it may not. It has been held for a [`Hold::Pause`] for
/// `idled` so far, during which the card may have had nothing to do.
pub fn decide(
    own: &Standing,
    others: impl Iterator<Item = Standing>,
    cost: Micros,
    idled: Micros,
) -> Option<Hold> {
    let pause = |part: Micros, most: Micros| if cost < LONG_WORK { 0 } else { (cost / part).min(most) };
    let reason = |other: Standing| {
        if other.priority > own.priority {
            (other.needs_card || other.silence < pause(4, 2 * MS)).then_some(Hold::Priority)
        } else if other.needs_card {
            Some(Hold::Turn)
        } else {
            (other.silence.max(idled) < pause(8, 20 * MS)).then_some(Hold::Pause)
        }
    };
    others.filter(|other| other.rank() < own.rank()).filter_map(reason).max()
}

/// How long work that takes `cost` is held before it goes anyway. The `waiting` processes share one floor.
pub fn patience(hold: Hold, cost: Micros, waiting: u64) -> Micros {
    let least = match hold {
        Hold::Priority => 0,
        Hold::Turn | Hold::Pause => 100 * MS,
    };
    cost.max(LEAST_COST).saturating_mul(FLOOR * waiting.max(1)).clamp(least, LONGEST_HOLD)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn standings() -> impl Strategy<Value = Vec<Standing>> {
        let priority = prop::sample::select(&[Priority::Low, Priority::Normal, Priority::High][..]);
        let one = (priority, any::<u64>(), -40_000..40_000i64, any::<[bool; 3]>(), 0..30 * MS);
        prop::collection::vec(one, 1..8).prop_map(|all| {
            let standing = |(row, (priority, rubbish, near, flags, silence))| {
                let [damaged, has_turn, needs_card]: [bool; 3] = flags;
                let lead = lead(if damaged { rubbish } else { near as u64 }, 0, DEBT as i64);
                Standing { row, priority, lead, has_turn, needs_card, silence }
            };
            all.into_iter().enumerate().map(standing).collect()
        })
    }

    fn verdict(all: &[Standing], own: &Standing, cost: Micros, idled: Micros) -> Option<Hold> {
        decide(own, all.iter().copied().filter(|other| other.row != own.row), cost, idled)
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn exactly_one_pod_with_work_goes_and_none_is_more_urgent(all in standings(), cost in 0..LONG_WORK) {
            let busy = || all.iter().filter(|pod| pod.needs_card);
            let going = busy().filter(|own| verdict(&all, own, cost, 0).is_none()).map(|pod| pod.priority);
            prop_assert_eq!(going.collect::<Vec<_>>(), Vec::from_iter(busy().map(|pod| pod.priority).max()));
        }

        #[test]
        fn long_work_leaves_the_card_idle_for_an_eighth_of_its_length_at_most(
            mut all in standings(), cost in 0..2 * LONGEST_HOLD,
        ) {
            all.iter_mut().for_each(|pod| pod.silence += 2 * MS);
            let mut busy = all.iter().filter(|pod| pod.needs_card).peekable();
            prop_assert!(busy.peek().is_none() || busy.any(|own| verdict(&all, own, cost, cost / 8).is_none()));
        }

        #[test]
        fn every_hold_ends_and_the_floor_is_small(cost in any::<u64>(), small in 0..5 * MS, waiting in 1..10u64) {
            for hold in [Hold::Pause, Hold::Turn, Hold::Priority] {
                prop_assert!(patience(hold, cost, waiting) <= LONGEST_HOLD);
                prop_assert!(patience(hold, small, waiting) >= 20 * waiting * small.max(BURST));
            }
        }
    }
}
