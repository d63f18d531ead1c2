//! Finds the cards that another device plugin offers too. A pod of its would have the whole card.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use gpuslice_api::CardUuid;

use super::kubelet::Foreign;
use crate::node::core::cards::Card;

/// A plugin that is only restarting offers nothing for a moment.
const LINGER: Duration = Duration::from_secs(30);

/// The resource as which each card was offered, and when that was last seen.
#[derive(Default)]
pub struct Rivals(BTreeMap<CardUuid, (String, Instant)>);

impl Rivals {
    /// Takes the other plugins' devices, or `None` while the kubelet cannot tell, which changes nothing.
    pub fn update(
        &mut self,
        cards: &[Card],
        devices: Option<&[Foreign]>,
        now: Instant,
    ) -> BTreeMap<CardUuid, String> {
        match devices {
            None => self.0.values_mut().for_each(|(_, seen)| *seen = now),
            Some(devices) => self.0.extend(cards.iter().filter_map(|card| {
                let device = devices.iter().find(|device| names(&device.id, card))?;
                Some((card.uuid, (device.resource.clone(), now)))
            })),
        }
        self.0.retain(|_, (_, seen)| now - *seen < LINGER);
        self.0.iter().map(|(card, (resource, _))| (*card, resource.clone())).collect()
    }
}

/// NVIDIA's plugin and HAMi's begin an id with the card's UUID, and GKE's with its device node's name.
fn names(id: &str, card: &Card) -> bool {
    id.starts_with(&card.uuid.to_string()) || id.split('/').next() == Some(&format!("nvidia{}", card.minor))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn whole_and_shared_devices_name_their_card_and_no_other() {
        let (card, other) = (Card::numbered(1, 0), Card::numbered(10, 0));
        let uuid = card.uuid;
        for id in [
            uuid.to_string(),
            format!("{uuid}::3"),
            format!("{uuid}-7"),
            "nvidia1".into(),
            "nvidia1/vgpu0".into(),
        ] {
            assert!(names(&id, &card) && !names(&id, &other), "{id}");
        }
        assert!(!names("nvidia10", &card));
    }

    #[test]
    fn a_card_is_left_to_its_rival_through_a_restart_of_either_it_or_the_kubelet() {
        let (cards, start) = ([Card::numbered(1, 0)], Instant::now());
        let devices = [Foreign { resource: "nvidia.com/gpu".into(), id: cards[0].uuid.to_string() }];
        let mut rivals = Rivals::default();
        let mut claimed =
            |devices, halves| !rivals.update(&cards, devices, start + LINGER / 2 * halves).is_empty();
        assert!(
            claimed(Some(&devices), 0) && claimed(Some(&[]), 1) && claimed(None, 9) && claimed(Some(&[]), 10)
        );
        assert!(!claimed(Some(&[]), 11));
    }
}
