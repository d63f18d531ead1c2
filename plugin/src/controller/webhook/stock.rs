//! The sizes of the cards that a pod may get, as far as that can be told before it is placed.

use gpuslice_api::{Bytes, Placement};
use kube::api::ObjectMeta;

use crate::controller::pod::Spec;
use crate::records::NodeRecord;

/// One node's labels and cards.
pub struct Stock {
    name: String,
    /// As `NAME=VALUE` between commas, which takes far less memory than a map.
    labels: String,
    record: NodeRecord,
}

impl Stock {
    pub fn of(node: ObjectMeta) -> Option<Self> {
        let mut record = NodeRecord::decode(node.annotations?.get(NodeRecord::ANNOTATION)?).ok()?;
        record.given.clear();
        let labels = node.labels.iter().flatten().map(|(name, value)| format!("{name}={value}"));
        Some(Self {
            name: node.name.unwrap_or_default(),
            labels: labels.collect::<Vec<_>>().join(","),
            record,
        })
    }

    fn is_open_to(&self, spec: &Spec) -> bool {
        let has = |(name, value): (&String, &String)| {
            self.labels.split(',').any(|label| label.split_once('=') == Some((name, value)))
        };
        if spec.node_name.is_empty() {
            spec.node_selector.iter().all(has)
        } else {
            spec.node_name == self.name
        }
    }
}

/// The size of each card that the pod's node, or its `nodeSelector`, and its models allow.
pub fn sizes(nodes: &[&Stock], spec: &Spec, placement: &Placement) -> impl Iterator<Item = Bytes> + Clone {
    nodes.iter().filter(|node| node.is_open_to(spec)).flat_map(|Stock { record, .. }| {
        let allowed =
            record.cards.iter().filter(|card| card.whole > 0 && placement.allows(&card.model, card.uuid));
        allowed.map(|card| record.slice_size.times(card.whole))
    })
}

#[cfg(test)]
impl Stock {
    /// A node with one card. Its name, and its label `pool`, are the card's model.
    pub fn with_card(model: &str, gib: u64) -> Self {
        let uuid = gpuslice_api::CardUuid([0; 16]);
        let card = crate::records::CardOffer {
            uuid,
            slices: 0,
            whole: gib * 4,
            used: 0,
            model: model.into(),
            note: None,
        };
        let record = NodeRecord::new(Bytes::mib(256), vec![card], Default::default()).encode();
        let annotations = Some([(NodeRecord::ANNOTATION.into(), record)].into());
        let labels = Some([("pool".into(), model.into())].into());
        Self::of(ObjectMeta { name: Some(model.into()), labels, annotations, ..ObjectMeta::default() })
            .unwrap()
    }
}
