//! What the node offers the kubelet and the extender.

use std::collections::BTreeMap;

use anyhow::ensure;
use gpuslice_api::{Bytes, CardUuid};
use prost::Message;

use super::kubelet::{Device, DeviceList};
use crate::node::core::cards::{Card, Condition};
use crate::node::core::pairing::Ids;
use crate::node::core::slice::{self, Slicing};
use crate::records::CardOffer;

/// The largest message that the kubelet reads. Given a larger list it shows no devices, and tells nobody.
const MAX_LIST: u64 = 4 << 20;
/// Tokens stand for nothing scarce, so there are more than a node can have GPU containers.
const TOKENS: usize = 1024;

/// What stands between a healthy card and new pods.
#[derive(Default)]
pub struct Claims {
    /// The slices that pods hold.
    pub held: Ids,
    /// The memory that is in use outside every budget.
    pub outside: BTreeMap<CardUuid, Bytes>,
    /// The resource as which another plugin offers a card.
    pub rivals: BTreeMap<CardUuid, String>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Offer {
    pub cards: Vec<CardOffer>,
    pub slices: DeviceList,
}

impl Slicing {
    /// Lists every slice, and calls those unhealthy that are neither offered nor held. A held slice stays
    /// healthy whatever befalls its card: the scheduler subtracts all that pods request from the healthy
    /// ones, so it would otherwise take that much from the other cards' room.
    pub fn offer(self, cards: &[Card], claims: &Claims) -> anyhow::Result<Offer> {
        let mut offer = Offer::default();
        let mut length = 0;
        for card in cards {
            let whole = self.count(card, Bytes::ZERO);
            // Encoded lists concatenate, and no entry is longer than this one.
            length += whole
                * DeviceList { devices: vec![device(slice::id(card.uuid, whole), false)] }.encoded_len()
                    as u64;
            ensure!(
                length < MAX_LIST,
                "slices of {} are too many for the kubelet, which reads a list of at most 4 MiB; \
                 raise the chart's sliceSize",
                self.size
            );
            let (slices, note) = self.terms(card, claims);
            let ids: Vec<String> = (0..whole).map(|index| slice::id(card.uuid, index)).collect();
            let room =
                slices.saturating_sub(ids.iter().filter(|id| claims.held.contains(*id)).count() as u64);
            let mut room = 0..room;
            offer.slices.devices.extend(ids.into_iter().map(|id| {
                let healthy = claims.held.contains(&id) || room.next().is_some();
                device(id, healthy)
            }));
            let model = card.model.clone();
            offer.cards.push(CardOffer { uuid: card.uuid, slices, whole, used: 0, model, note });
        }
        Ok(offer)
    }

    /// How many slices pods may hold of a card, and why not more.
    fn terms(self, card: &Card, claims: &Claims) -> (u64, Option<String>) {
        let whole = self.count(card, Bytes::ZERO);
        let slices = self.count(card, claims.outside.get(&card.uuid).copied().unwrap_or_default());
        let reason = match (&card.condition, claims.rivals.get(&card.uuid)) {
            (Condition::Unhealthy(reason), _) => reason.clone(),
            (Condition::Skipped(reason), _) => (*reason).into(),
            (_, Some(resource)) => {
                format!("another device plugin offers it as {resource}; run only one of the two here")
            }
            _ if whole == 0 => format!(
                "it has no room for a slice of {} with {} held back; lower the chart's sliceSize or node.holdBack",
                self.size, self.hold_back
            ),
            _ if slices == whole => return (slices, None),
            _ => {
                return (
                    slices,
                    Some(format!("memory in use outside every budget takes {} slices", whole - slices)),
                );
            }
        };
        (0, Some(reason))
    }
}

/// The access tokens.
pub fn tokens() -> DeviceList {
    DeviceList { devices: (0..TOKENS).map(|index| device(format!("access_{index}"), true)).collect() }
}

fn device(id: String, healthy: bool) -> Device {
    Device { id, health: if healthy { "Healthy" } else { "Unhealthy" }.into() }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CARD: CardUuid = CardUuid([0; 16]);

    fn slicing(size: u64, hold_back: u64) -> Slicing {
        Slicing { size: Bytes::mib(size), hold_back: Bytes::mib(hold_back) }
    }

    /// What the first of two cards of four slices offers, and which slices are healthy, while its last is held.
    fn offered(condition: Condition, mut claims: Claims) -> (u64, String) {
        claims.held.insert(slice::id(CARD, 3));
        let cards = [Card { condition, ..Card::numbered(0, 1024) }, Card::numbered(1, 1024)];
        let offer = slicing(256, 0).offer(&cards, &claims).unwrap();
        assert_eq!(offer.cards[0].note.is_some(), offer.cards[0].slices < 4);
        let marks =
            offer.slices.devices.iter().map(|device| if device.health == "Healthy" { '+' } else { '-' });
        (offer.cards[0].slices, marks.collect())
    }

    #[test]
    fn only_whole_slices_beyond_what_is_held_back_are_offered() {
        let offer = |hold_back| {
            slicing(256, hold_back).offer(&[Card::numbered(0, 1000)], &Claims::default()).unwrap()
        };
        assert_eq!([0, 233, 800].map(|hold_back| offer(hold_back).slices.devices.len()), [3, 2, 0]);
        assert!(offer(800).cards[0].note.as_ref().unwrap().contains("no room for a slice"));
    }

    #[test]
    fn strangers_take_free_slices_and_never_held_ones() {
        let with = |mib| Claims { outside: [(CARD, Bytes::mib(mib))].into(), ..Claims::default() };
        assert_eq!(offered(Condition::Healthy, with(0)), (4, "++++++++".into()));
        assert_eq!(offered(Condition::Healthy, with(257)), (2, "+--+++++".into()));
        assert_eq!(offered(Condition::Healthy, with(1024)), (0, "---+++++".into()));
    }

    #[test]
    fn a_card_that_is_unhealthy_or_anothers_takes_nothing_from_its_sibling() {
        let rivals = Claims { rivals: [(CARD, "nvidia.com/gpu".into())].into(), ..Claims::default() };
        assert_eq!(offered(Condition::Healthy, rivals), (0, "---+++++".into()));
        assert_eq!(offered(Condition::Unhealthy("lost".into()), Claims::default()), (0, "---+++++".into()));
    }

    #[test]
    fn a_list_that_the_kubelet_would_drop_is_refused() {
        let lost = |number| Card {
            condition: Condition::Unhealthy("lost".into()),
            ..Card::numbered(number, 288 << 10)
        };
        let offer = |size| slicing(size, 0).offer(&Vec::from_iter((0..8).map(lost)), &Claims::default());
        let list = offer(64).unwrap().slices;
        assert!((list.encoded_len() as u64) < MAX_LIST);
        assert!(list.devices.iter().all(|device| device.id.len() <= 63));
        assert!(offer(32).unwrap_err().to_string().contains("raise the chart's sliceSize"));
    }
}
