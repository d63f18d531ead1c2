//! Which card a pod's slices should come from.

use std::collections::BTreeMap;

use gpuslice_api::CardUuid;

use super::pairing::Ids;
use super::slice;

/// Picks `count` of the `free` slices, the `required` ones among them, from the fullest card that has
/// room. That keeps the largest rooms for the largest pods. If no card has room it picks nothing.
pub fn best_fit(free: &Ids, required: &Ids, count: usize) -> Vec<String> {
    let mut rooms = BTreeMap::<CardUuid, Ids>::new();
    for id in free.union(required) {
        if let Ok(card) = slice::card_of(id) {
            rooms.entry(card).or_default().insert(id.clone());
        }
    }
    let fitting = rooms.values().filter(|room| room.len() >= count && room.is_superset(required));
    let Some(room) = fitting.min_by_key(|room| room.len()) else { return Vec::new() };
    required.iter().chain(room.difference(required)).take(count).cloned().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn card(number: u8) -> CardUuid {
        CardUuid([number; 16])
    }

    /// The card that is picked when cards 0, 1 and 2 have 8, 3 and 5 slices free.
    fn picked(count: usize, required: &Ids) -> Option<CardUuid> {
        let rooms = [(0, 8), (1, 3), (2, 5)].into_iter();
        let free =
            rooms.flat_map(|(number, room)| (0..room).map(move |index| slice::id(card(number), index)));
        let picked: Ids = best_fit(&free.collect(), required, count).into_iter().collect();
        assert!(picked.is_empty() || (picked.len() == count && picked.is_superset(required)));
        (!picked.is_empty()).then(|| slice::only_card(&picked).unwrap())
    }

    #[test]
    fn the_fullest_card_with_room_is_picked() {
        assert_eq!(
            [3, 4, 6].map(|count| picked(count, &Ids::new())),
            [1, 2, 0].map(|number| Some(card(number)))
        );
    }

    #[test]
    fn room_spread_over_cards_is_no_room() {
        assert_eq!(picked(9, &Ids::new()), None);
    }

    #[test]
    fn a_required_slice_decides_the_card() {
        assert_eq!(picked(3, &[slice::id(card(0), 7)].into()), Some(card(0)));
    }
}
