//! The record of which slices and tokens were given one folder. It outlives the plugin that wrote it.

use std::collections::BTreeSet;

use gpuslice_api::{CardGrant, FormatError, Terms, decode_stored};
use serde::{Deserialize, Serialize};

/// The format that this build writes, and the only one that it reads.
const VERSION: u32 = 1;

/// Device ids, in no order of the kubelet's.
pub type Ids = BTreeSet<String>;

/// One grant's devices. The kubelet reuses ids, so an id belongs to the newest pairing that has it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pairing {
    version: u32,
    /// Higher is newer.
    pub serial: u64,
    pub slices: Ids,
    pub tokens: Ids,
    /// Unknown until the API server has shown the pod.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub owner: Option<Owner>,
    /// The grant's cards in their order, which the slices do not tell. An earlier build may have left it out.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub cards: Vec<CardGrant>,
    /// The names of the builds that the pod's containers mount. Empty means that they are unknown.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub builds: BTreeSet<String>,
    /// The grant's terms. A pod whose shim knows of none has none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub terms: Option<Terms>,
}

/// What the API server said of the pod that holds the slices.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Owner {
    pub uid: String,
    /// How many cards it asked for.
    pub cards: usize,
}

impl Pairing {
    pub fn new(serial: u64, slices: Ids) -> Self {
        Self {
            version: VERSION,
            serial,
            slices,
            tokens: Ids::new(),
            owner: None,
            cards: Vec::new(),
            builds: BTreeSet::new(),
            terms: None,
        }
    }

    pub fn decode(file: &[u8]) -> Result<Self, FormatError> {
        decode_stored(file, VERSION)
    }

    pub fn encode(&self) -> String {
        serde_json::json!(self).to_string() + "\n"
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_is_pinned() {
        let pairing = Pairing::decode(br#"{"version":1,"serial":4,"slices":["a"],"tokens":["t"]}"#).unwrap();
        assert_eq!(pairing, Pairing { tokens: ["t".into()].into(), ..Pairing::new(4, ["a".into()].into()) });
        assert_eq!(Pairing::decode(pairing.encode().as_bytes()).unwrap(), pairing);
    }

    #[test]
    fn an_owner_is_a_new_field_of_version_1() {
        let file = br#"{"version":1,"serial":4,"slices":[],"tokens":[],"owner":{"uid":"u","cards":2}}"#;
        assert_eq!(Pairing::decode(file).unwrap().owner, Some(Owner { uid: "u".into(), cards: 2 }));
    }

    #[test]
    fn another_version_is_named_whatever_its_shape() {
        let error = Pairing::decode(br#"{"version":2}"#).unwrap_err().to_string();
        assert!(error.contains("format version 2"), "{error}");
    }
}
