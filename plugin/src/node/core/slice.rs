//! Slices and their ids. Each id names its card, so that a grant follows from the ids alone.

use std::collections::BTreeMap;

use gpuslice_api::{Bytes, CardGrant, CardUuid};

use super::cards::Card;
use super::pairing::Ids;

/// How cards are cut.
#[derive(Clone, Copy)]
pub struct Slicing {
    pub size: Bytes,
    /// What is kept back on each card, besides what the driver reserves.
    pub hold_back: Bytes,
}

impl Slicing {
    /// How many whole slices a card has, with `outside` taken from it.
    pub fn count(self, card: &Card, outside: Bytes) -> u64 {
        (card.usable - self.hold_back - outside).get().checked_div(self.size.get()).unwrap_or(0)
    }
}

/// Why some slices make no grant.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum SliceError {
    #[error("{0:?} is not the id of a slice")]
    Malformed(String),
    #[error("no slices were asked for")]
    None,
    #[error("the kubelet picked unequal numbers of slices from {0} cards; create the pod again")]
    Uneven(usize),
}

/// The id of one of a card's slices.
pub fn id(card: CardUuid, index: u64) -> String {
    format!("{card}_{index}")
}

/// The card that a slice is of.
pub fn card_of(id: &str) -> Result<CardUuid, SliceError> {
    let card = id.split_once('_').and_then(|(card, _)| card.parse().ok());
    card.ok_or_else(|| SliceError::Malformed(id.into()))
}

/// What these slices of `size` come to on each of their cards, which must be the same on all.
pub fn shares(ids: &Ids, size: Bytes) -> Result<Vec<CardGrant>, SliceError> {
    let mut shares = BTreeMap::<CardUuid, Bytes>::new();
    for id in ids {
        *shares.entry(card_of(id)?).or_default() += size;
    }
    let first = shares.values().next().ok_or(SliceError::None)?;
    if shares.values().any(|bytes| bytes != first) {
        return Err(SliceError::Uneven(shares.len()));
    }
    Ok(shares.into_iter().map(|(uuid, bytes)| CardGrant { uuid, bytes }).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    const CARDS: [CardUuid; 2] = [CardUuid([1; 16]), CardUuid([2; 16])];
    const SIZE: Bytes = Bytes::mib(256);

    #[test]
    fn slices_name_their_cards_and_the_budget_on_each() {
        let ids = CARDS.into_iter().flat_map(|card| [id(card, 0), id(card, 9)]).collect();
        assert_eq!(shares(&ids, SIZE).unwrap(), CARDS.map(|uuid| CardGrant { uuid, bytes: Bytes::mib(512) }));
    }

    #[test]
    fn unequal_shares_or_none_are_refused() {
        let split = [id(CARDS[0], 0), id(CARDS[0], 1), id(CARDS[1], 0)].into();
        assert_eq!(shares(&split, SIZE), Err(SliceError::Uneven(2)));
        assert_eq!(shares(&Ids::new(), SIZE), Err(SliceError::None));
        assert_eq!(shares(&["access_1".into()].into(), SIZE), Err(SliceError::Malformed("access_1".into())));
    }
}
