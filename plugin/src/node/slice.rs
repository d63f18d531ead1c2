//! Slice ids. Each names its card, so that a grant follows from the ids alone.

use std::collections::BTreeSet;

use gpuslice_api::CardUuid;

use super::pairing::Ids;

/// Why some slices make no grant.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum SliceError {
    #[error("{0:?} is not the id of a slice")]
    Malformed(String),
    #[error("no slices were asked for")]
    None,
    #[error(
        "no single card on this node has {slices} free slices, and a budget is never split over {cards} cards; \
         create the pod again when a card has room"
    )]
    Split { slices: usize, cards: usize },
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

/// The card that all of these slices are of.
pub fn only_card(ids: &Ids) -> Result<CardUuid, SliceError> {
    let cards = ids.iter().map(|id| card_of(id)).collect::<Result<BTreeSet<_>, _>>()?;
    if cards.len() > 1 {
        return Err(SliceError::Split { slices: ids.len(), cards: cards.len() });
    }
    cards.first().copied().ok_or(SliceError::None)
}

#[cfg(test)]
mod tests {
    use super::*;

    const CARDS: [CardUuid; 2] = [CardUuid([1; 16]), CardUuid([2; 16])];

    #[test]
    fn slices_of_one_card_name_it() {
        assert_eq!(only_card(&[id(CARDS[1], 0), id(CARDS[1], 9)].into()), Ok(CARDS[1]));
    }

    #[test]
    fn slices_of_two_cards_or_of_none_are_refused() {
        let split = [id(CARDS[0], 0), id(CARDS[0], 1), id(CARDS[1], 0)].into();
        assert_eq!(only_card(&split), Err(SliceError::Split { slices: 3, cards: 2 }));
        assert_eq!(only_card(&Ids::new()), Err(SliceError::None));
        assert_eq!(only_card(&["access_1".into()].into()), Err(SliceError::Malformed("access_1".into())));
    }
}
