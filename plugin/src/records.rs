//! What the node plugin and the extender tell each other, through two annotations.
//!
//! The extender works out a card's free slices like this:
//!
//! 1. Start from [`CardOffer::slices`]. A node with no [`NodeRecord`], or an unreadable one, has no room.
//! 2. Take each pod that is bound to the node, requests slices, and is neither gone, Succeeded nor Failed.
//! 3. Its cards are those in [`NodeRecord::given`]. If it is not there it is unadmitted, and they are its
//!    [`Plan`]'s.
//! 4. Subtract its slices, divided by the number of its cards, from each of them. Stop at zero: a card can
//!    come to offer less than its pods hold.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use gpuslice_api::{
    Bytes, CardUuid, FormatError, GrantError, Key, MAX_CARDS, Placement, Terms, decode_stored,
};
use serde::{Deserialize, Serialize};

/// The format that this build writes, and the only one that it reads. New fields need no new version.
const VERSION: u32 = 1;

/// A node's cards and who has them. The node plugin writes it, and takes it back when it is stopped.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeRecord {
    version: u32,
    /// The size of this node's slices.
    pub slice_size: Bytes,
    pub cards: Vec<CardOffer>,
    /// The cards that each admitted pod really has, by the pod's UID. An ended pod may linger here.
    pub given: BTreeMap<String, Vec<CardUuid>>,
}

/// What one card offers now.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CardOffer {
    pub uuid: CardUuid,
    /// All that pods may hold of it together, what they already hold included.
    pub slices: u64,
    /// What it would offer if it were healthy and had no strangers. Zero is unknown.
    #[serde(default)]
    pub whole: u64,
    /// Roughly how many slices' worth is really in use, if a pod on it lends or borrows. It lags, and only guides
    /// placement.
    #[serde(default)]
    pub used: u64,
    /// The driver's name for it. Empty is unknown.
    #[serde(default)]
    pub model: String,
    /// For people: why that is less than the whole card.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub note: Option<String>,
}

/// The cards that the extender chose for a pod, written with its binding as UUIDs between commas.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Plan(pub Vec<CardUuid>);

impl NodeRecord {
    /// The annotation on the Node.
    pub const ANNOTATION: &str = "node.gpuslice.io/cards";

    pub fn new(slice_size: Bytes, cards: Vec<CardOffer>, given: BTreeMap<String, Vec<CardUuid>>) -> Self {
        Self { version: VERSION, slice_size, cards, given }
    }

    pub fn decode(text: &str) -> Result<Self, FormatError> {
        decode_stored(text.as_bytes(), VERSION)
    }

    pub fn encode(&self) -> String {
        serde_json::json!(self).to_string()
    }

    /// The merge patch that puts a record on a Node, or takes it off.
    pub fn patch(record: Option<&Self>) -> serde_json::Value {
        serde_json::json!({"metadata": {"annotations": {Self::ANNOTATION: record.map(Self::encode)}}})
    }
}

impl Plan {
    /// The annotation on the Pod.
    pub const ANNOTATION: &str = "placement.gpuslice.io/plan";

    /// The plan in a pod's annotations, if it has one that can be read.
    pub fn of(annotations: &BTreeMap<String, String>) -> Option<Self> {
        annotations.get(Self::ANNOTATION)?.parse().ok()
    }
}

/// How many cards a pod's slices are for. Nothing else is read, as another build may have admitted the pod.
pub fn cards_asked(annotations: &BTreeMap<String, String>) -> usize {
    let cards = annotations.get(&Key::Cards.annotation()).and_then(|text| text.trim().parse().ok());
    cards.filter(|cards| (1..=MAX_CARDS).contains(cards)).unwrap_or(1)
}

/// Which cards a pod may get.
pub fn placement(annotations: &BTreeMap<String, String>) -> Placement {
    Placement::of(|name| annotations.get(name).map(String::as_str))
}

/// A pod's terms. One that cannot be read keeps its default.
pub fn terms(annotations: &BTreeMap<String, String>) -> Terms {
    let mut terms = Terms::default();
    for key in Terms::KEYS {
        _ = annotations.get(&key.annotation()).map(|text| terms.set(key, text));
    }
    terms
}

impl FromStr for Plan {
    type Err = GrantError;

    fn from_str(text: &str) -> Result<Self, GrantError> {
        let mut cards = Vec::new();
        for card in text.split(',') {
            let card = card.trim().parse()?;
            if cards.contains(&card) {
                return Err(GrantError::RepeatedCard(card));
            }
            cards.push(card);
        }
        Ok(Self(cards))
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.iter().map(CardUuid::to_string).collect::<Vec<_>>().join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CARD: CardUuid = CardUuid([1; 16]);

    #[test]
    fn version_1_is_pinned_and_new_fields_are_ignored() {
        let text = format!(
            r#"{{"version":1,"sliceSize":268435456,"later":0,
                "cards":[{{"uuid":"{CARD}","slices":30}}],"given":{{"uid":["{CARD}"]}}}}"#
        );
        let cards =
            vec![CardOffer { uuid: CARD, slices: 30, whole: 0, used: 0, model: String::new(), note: None }];
        let record = NodeRecord::new(Bytes::mib(256), cards, [("uid".into(), vec![CARD])].into());
        assert_eq!(NodeRecord::decode(&text).unwrap(), record);
        assert_eq!(NodeRecord::decode(&record.encode()).unwrap(), record);
    }

    #[test]
    fn another_version_is_named_whatever_its_shape() {
        assert!(matches!(
            NodeRecord::decode(r#"{"version":2,"cards":7}"#),
            Err(FormatError::Version { found: 2, .. })
        ));
    }

    #[test]
    fn a_plan_is_distinct_cards_and_nothing_else() {
        let plan = Plan(vec![CardUuid([2; 16]), CARD]);
        assert_eq!(plan.to_string().parse::<Plan>().unwrap(), plan);
        for text in [String::new(), "0".into(), format!("{CARD},{CARD}"), format!("{CARD},")] {
            assert!(text.parse::<Plan>().is_err(), "{text}");
        }
    }
}
