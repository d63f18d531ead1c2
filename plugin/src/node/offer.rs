//! What the node offers the kubelet.

use anyhow::ensure;
use gpuslice_api::Bytes;
use gpuslice_api::names::{ACCESS_RESOURCE, SLICES_RESOURCE};
use prost::Message;

use super::cards::Card;
use super::kubelet::{Abilities, Device, DeviceList};
use super::slice;

/// The largest message that the kubelet reads. Given a larger list it shows no devices, and tells nobody.
const MAX_LIST: usize = 4 << 20;
/// Tokens stand for nothing scarce, so there are more than a node can have GPU containers.
const TOKENS: usize = 1024;

/// One of our two extended resources.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resource {
    Slices,
    Access,
}

impl Resource {
    pub fn name(self) -> &'static str {
        match self {
            Self::Slices => SLICES_RESOURCE,
            Self::Access => ACCESS_RESOURCE,
        }
    }

    pub fn socket_name(self) -> &'static str {
        match self {
            Self::Slices => "gpuslice-slices.sock",
            Self::Access => "gpuslice-access.sock",
        }
    }

    pub fn abilities(self) -> Abilities {
        Abilities { pre_start: true, preferred_allocation: self == Self::Slices }
    }
}

/// Every whole slice of every card, after `hold_back` is taken from each.
pub fn slices(cards: &[Card], size: Bytes, hold_back: Bytes) -> anyhow::Result<DeviceList> {
    let mut list = DeviceList::default();
    let mut length = 0;
    for card in cards {
        for index in 0..(card.usable - hold_back).get().checked_div(size.get()).unwrap_or(0) {
            // Encoded lists concatenate, so the whole is as long as its parts.
            let part = DeviceList { devices: vec![healthy(slice::id(card.uuid, index))] };
            length += part.encoded_len();
            ensure!(
                length < MAX_LIST,
                "slices of {size} are too many for the kubelet, which reads a list of at most 4 MiB; \
                 raise the chart's sliceSize"
            );
            list.devices.extend(part.devices);
        }
    }
    ensure!(
        !list.devices.is_empty(),
        "no card has room for a slice of {size} with {hold_back} held back; lower the chart's sliceSize or node.holdBack"
    );
    Ok(list)
}

/// The access tokens.
pub fn tokens() -> DeviceList {
    DeviceList { devices: (0..TOKENS).map(|index| healthy(format!("access_{index}"))).collect() }
}

fn healthy(id: String) -> Device {
    Device { id, health: "Healthy".into() }
}

#[cfg(test)]
mod tests {
    use gpuslice_api::CardUuid;

    use super::*;

    fn cards(count: u8, mib: u64) -> Vec<Card> {
        (0..count)
            .map(|n| Card { uuid: CardUuid([n; 16]), minor: n.into(), usable: Bytes::mib(mib) })
            .collect()
    }

    #[test]
    fn only_whole_slices_beyond_what_is_held_back_are_offered() {
        let count = |hold_back| {
            slices(&cards(2, 1000), Bytes::mib(256), Bytes::mib(hold_back)).map(|list| list.devices.len())
        };
        assert_eq!(count(0).unwrap(), 6);
        assert_eq!(count(233).unwrap(), 4);
        assert!(count(800).unwrap_err().to_string().contains("no card has room"));
    }

    #[test]
    fn a_list_that_the_kubelet_would_drop_is_refused() {
        let node = cards(8, 288 << 10);
        let list = slices(&node, Bytes::mib(64), Bytes::ZERO).unwrap();
        assert!(list.encoded_len() < MAX_LIST);
        assert!(list.devices.iter().all(|device| device.id.len() <= 63));
        assert!(
            slices(&node, Bytes::mib(32), Bytes::ZERO)
                .unwrap_err()
                .to_string()
                .contains("raise the chart's sliceSize")
        );
    }
}
