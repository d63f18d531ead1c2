//! Which cards a pod's slices should come from.

use std::collections::BTreeMap;

use gpuslice_api::CardUuid;

use super::api::Pod;

/// How many more slices each card can give.
pub type Rooms = BTreeMap<CardUuid, usize>;

/// The pod's planned cards, if they have room. Otherwise the fullest cards that have, which keeps the largest
/// rooms for the largest pods; and if it can, it leaves alone what is planned for the `waiting` pods.
pub fn choose(rooms: &Rooms, pod: &Pod, waiting: &[&Pod]) -> Option<Vec<CardUuid>> {
    let share = pod.share()?;
    let fits = |card| rooms.get(card).is_some_and(|room| *room >= share);
    if pod.plan.len() == pod.cards && pod.plan.iter().all(fits) {
        return Some(pod.plan.clone());
    }
    if pod.is_choosy {
        return None;
    }
    let mut spare = rooms.clone();
    for other in waiting {
        for card in &other.plan {
            spare.entry(*card).and_modify(|room| *room = room.saturating_sub(other.share().unwrap_or(0)));
        }
    }
    best_fit(&spare, pod.cards, share).or_else(|| best_fit(rooms, pod.cards, share))
}

fn best_fit(rooms: &Rooms, cards: usize, share: usize) -> Option<Vec<CardUuid>> {
    let mut fitting: Vec<_> = rooms.iter().filter(|(_, room)| **room >= share).collect();
    fitting.sort_by_key(|(_, room)| **room);
    Some(fitting.get(..cards)?.iter().map(|(card, _)| **card).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pod(cards: usize, share: usize, plan: &[u8]) -> Pod {
        let plan = plan.iter().map(|number| CardUuid([*number; 16])).collect();
        Pod { slices: cards * share, cards, plan, ..Pod::default() }
    }

    /// The cards that are chosen when cards 0, 1 and 2 have 8, 3 and 5 slices free.
    fn chosen(pod: Pod, waiting: &[&Pod]) -> Vec<u8> {
        let rooms = [(0, 8), (1, 3), (2, 5)].map(|(number, room)| (CardUuid([number; 16]), room)).into();
        choose(&rooms, &pod, waiting).unwrap_or_default().iter().map(|card| card.0[0]).collect()
    }

    #[test]
    fn a_plan_that_fits_is_followed() {
        assert_eq!(chosen(pod(2, 2, &[0, 2]), &[]), [0, 2]);
    }

    #[test]
    fn without_a_plan_that_fits_the_fullest_cards_with_room_are_chosen() {
        assert_eq!([3, 4, 6].map(|share| chosen(pod(1, share, &[]), &[])), [[1], [2], [0]]);
        assert_eq!(chosen(pod(2, 4, &[1, 2]), &[]), [2, 0]);
        assert_eq!(chosen(pod(1, 2, &[9]), &[]), [1]);
    }

    #[test]
    fn room_that_is_planned_for_another_is_taken_last() {
        assert_eq!(chosen(pod(1, 3, &[]), &[&pod(1, 2, &[1])]), [2]);
        assert_eq!(chosen(pod(1, 7, &[]), &[&pod(1, 2, &[0])]), [0]);
    }

    #[test]
    fn a_share_is_never_split() {
        assert_eq!(chosen(pod(1, 9, &[]), &[]), [0; 0]);
        assert_eq!(chosen(pod(3, 4, &[]), &[]), [0; 0]);
        assert_eq!(chosen(Pod { slices: 5, ..pod(2, 1, &[]) }, &[]), [0; 0]);
    }

    #[test]
    fn a_pod_that_chose_a_model_gets_its_planned_cards_or_none() {
        let choosy = |share| chosen(Pod { is_choosy: true, ..pod(1, share, &[1]) }, &[]);
        assert_eq!([choosy(3), choosy(4)], [vec![1], vec![]]);
    }
}
