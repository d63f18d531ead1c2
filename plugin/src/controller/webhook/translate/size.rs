//! The size of a whole card. A budget is fixed before its pod is placed, so all cards that it may get must agree.

use std::collections::BTreeMap;

use gpuslice_api::{Bytes, Placement};
use kube::api::ObjectMeta;

use crate::records::NodeRecord;

/// Cards of one size differ a little by what their drivers reserve. This allows one part in so many.
const TOLERANCE: u64 = 20;

/// One node's labels and cards.
pub struct Stock {
    labels: BTreeMap<String, String>,
    record: NodeRecord,
}

impl Stock {
    pub fn of(node: ObjectMeta) -> Option<Self> {
        let mut record = NodeRecord::decode(node.annotations?.get(NodeRecord::ANNOTATION)?).ok()?;
        record.given.clear();
        Some(Self { labels: node.labels.unwrap_or_default(), record })
    }
}

/// The smallest of the cards that the pod may get, or why there is no one size.
pub fn whole(
    nodes: &[&Stock],
    selector: &BTreeMap<String, String>,
    placement: &Placement,
) -> Result<Bytes, String> {
    let selected =
        nodes.iter().filter(|node| selector.iter().all(|(name, value)| node.labels.get(name) == Some(value)));
    let sizes = selected.flat_map(|Stock { record, .. }| {
        let allowed =
            record.cards.iter().filter(|card| card.whole > 0 && placement.allows(&card.model, card.uuid));
        allowed.map(|card| record.slice_size.times(card.whole))
    });
    match (sizes.clone().min(), sizes.max()) {
        (Some(least), Some(most)) if (most - least).times(TOLERANCE) <= least => Ok(least),
        (Some(least), Some(most)) => Err(format!(
            "the cards that the pod may get have from {least} to {most}; choose some with a nodeSelector or \
             gpuslice.io/card-models, or set the chart's translate.cardSize"
        )),
        _ => Err(
            "no card that the pod may get is up, so its size is unknown; set the chart's translate.cardSize"
                .into(),
        ),
    }
}
