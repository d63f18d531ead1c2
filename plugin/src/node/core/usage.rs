//! Each card's real use as the node's record gives it, which must change seldom: every change is a write to the Node.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use gpuslice_api::{Bytes, CardUuid};

use super::cards::Card;

/// The least time between two changes.
const PACE: Duration = Duration::from_secs(10);
/// A change of less than one part in so many of a card is no news.
const PARTS: u64 = 8;

#[derive(Default)]
pub struct Usage {
    told: BTreeMap<CardUuid, Bytes>,
    changed: Option<Instant>,
}

impl Usage {
    /// Only the `arbitrated` cards have a figure. On the others, placement goes by the budgets.
    pub fn update(&mut self, cards: &[Card], arbitrated: &BTreeSet<CardUuid>, now: Instant) {
        let used = |card: &Card| if arbitrated.contains(&card.uuid) { card.used } else { Bytes::ZERO };
        let is_news = |card: &Card| {
            let (used, told) = (used(card), self.of(card.uuid));
            (used.max(told) - used.min(told)).times(PARTS) > card.usable
        };
        if cards.iter().any(is_news) && self.changed.is_none_or(|changed| now >= changed + PACE) {
            self.told = cards.iter().map(|card| (card.uuid, used(card))).collect();
            self.changed = Some(now);
        }
    }

    pub fn of(&self, card: CardUuid) -> Bytes {
        self.told.get(&card).copied().unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_large_change_is_told_and_not_soon_after_another() {
        let (mut usage, start) = (Usage::default(), Instant::now());
        let told = [(0, 100), (1, 500), (2, 0), (11, 450), (12, 0)].map(|(second, mib)| {
            let card = Card { used: Bytes::mib(mib), ..Card::numbered(0, 1024) };
            usage.update(&[card], &[CardUuid([0; 16])].into(), start + Duration::from_secs(second));
            usage.of(CardUuid([0; 16]))
        });
        assert_eq!(told, [0, 500, 500, 500, 0].map(Bytes::mib));
    }

    #[test]
    fn a_card_on_which_nobody_lends_is_never_news() {
        let (mut usage, card) = (Usage::default(), Card { used: Bytes::mib(900), ..Card::numbered(0, 1024) });
        usage.update(&[card], &BTreeSet::new(), Instant::now());
        assert_eq!((usage.of(CardUuid([0; 16])), usage.changed), (Bytes::ZERO, None));
    }
}
