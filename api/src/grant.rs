//! The grant: which cards a pod may use, its budget on each, and what it may use of them just now.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{Allowance, Bounds, Bytes, FormatError, MAX_CARDS, Terms, decode_stored};

/// The format that this build writes, and the newest that it reads.
const VERSION: u32 = 1;

/// A card's identity, which CUDA gives as 16 bytes and NVML as `GPU-8-4-4-4-12` in hexadecimal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct CardUuid(pub [u8; 16]);

/// One card of a grant.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CardGrant {
    /// The card.
    pub uuid: CardUuid,
    /// The budget on it.
    pub bytes: Bytes,
}

/// The only source of a pod's limit. A card's place in it is that card's index in the ledger, so a
/// replacement may change budgets but keeps the cards and their order.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    version: u32,
    cards: Vec<CardGrant>,
    /// There are none if the pod runs a build that knows of none. It then neither lends nor borrows.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub terms: Option<Terms>,
    /// One for each card, or none while each is the whole budget.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    allowances: Vec<Allowance>,
}

/// Why a grant was refused.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum GrantError {
    #[error(transparent)]
    Format(#[from] FormatError),
    #[error("it has {0} cards, and the limit is {MAX_CARDS}")]
    TooManyCards(usize),
    #[error("it names the card {0} twice")]
    RepeatedCard(CardUuid),
    #[error("{0:?} is not a card's UUID, which `nvidia-smi -L` lists")]
    Uuid(String),
}

impl Grant {
    /// A grant of these cards, in this order. With none, it gives heap trimming alone.
    pub fn new(cards: Vec<CardGrant>) -> Result<Self, GrantError> {
        if cards.len() > MAX_CARDS {
            return Err(GrantError::TooManyCards(cards.len()));
        }
        for (index, card) in cards.iter().enumerate() {
            if cards.iter().take(index).any(|earlier| earlier.uuid == card.uuid) {
                return Err(GrantError::RepeatedCard(card.uuid));
            }
        }
        Ok(Self { version: VERSION, cards, terms: None, allowances: Vec::new() })
    }

    /// Reads a grant file. Fields that this build does not know are ignored.
    pub fn decode(file: &[u8]) -> Result<Self, GrantError> {
        let Self { cards, terms, allowances, .. } = decode_stored(file, VERSION)?;
        Ok(Self { terms, allowances, ..Self::new(cards)? })
    }

    /// The text of the grant file.
    pub fn encode(&self) -> String {
        serde_json::json!(self).to_string() + "\n"
    }

    /// The cards, in ledger order.
    pub fn cards(&self) -> &[CardGrant] {
        &self.cards
    }

    /// The same grant with these terms.
    pub fn with_terms(self, terms: Option<Terms>) -> Self {
        Self { terms, ..self }
    }

    /// What bounds the pod on the card with this index. All is zero on a card that it does not have.
    pub fn bounds(&self, card: usize) -> Bounds {
        let Some(&CardGrant { bytes: memory, .. }) = self.cards.get(card) else { return Bounds::default() };
        let allowance = self.allowances.get(card).copied().unwrap_or(Allowance::whole(memory));
        Bounds { memory, limit: self.terms.unwrap_or_default().limit(memory), allowance }
    }

    /// Sets the allowance on one card.
    pub fn allow(&mut self, card: usize, allowance: Allowance) {
        let each = |index| if index == card { allowance } else { self.bounds(index).allowance };
        let all: Vec<Allowance> = (0..self.cards.len()).map(each).collect();
        let is_whole = all.iter().zip(&self.cards).all(|(each, card)| *each == Allowance::whole(card.bytes));
        self.allowances = if is_whole { Vec::new() } else { all };
    }

    /// Whether the arbiter has a say in what the pod may use, as it lends, may borrow, or has yet to get its budget.
    pub fn is_arbitrated(&self) -> bool {
        !self.allowances.is_empty()
            || self.terms.is_some_and(|terms| terms.lends() || terms.memory_limit.is_some())
    }

    /// The ledger index of a card.
    pub fn index_of(&self, uuid: CardUuid) -> Option<usize> {
        self.cards.iter().position(|card| card.uuid == uuid)
    }
}

impl FromStr for CardUuid {
    type Err = GrantError;

    fn from_str(text: &str) -> Result<Self, GrantError> {
        let hex = text.strip_prefix("GPU-").unwrap_or_default().replace('-', "");
        let valid = hex.len() == 32 && hex.bytes().all(|digit| digit.is_ascii_hexdigit());
        let number = u128::from_str_radix(&hex, 16).ok().filter(|_| valid);
        number.map(|number| Self(number.to_be_bytes())).ok_or_else(|| GrantError::Uuid(text.into()))
    }
}

impl fmt::Display for CardUuid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("GPU")?;
        for (index, byte) in self.0.iter().enumerate() {
            let dash = if matches!(index, 0 | 4 | 6 | 8 | 10) { "-" } else { "" };
            write!(f, "{dash}{byte:02x}")?;
        }
        Ok(())
    }
}

impl TryFrom<String> for CardUuid {
    type Error = GrantError;

    fn try_from(text: String) -> Result<Self, GrantError> {
        text.parse()
    }
}

impl From<CardUuid> for String {
    fn from(uuid: CardUuid) -> Self {
        uuid.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERSION_1: &str = "{\"cards\":[{\"bytes\":4294967296,\"uuid\":\"GPU-00010203-0405-0607-0809-0a0b0c0d0e0f\"}],\"version\":1}\n";

    fn card() -> CardGrant {
        CardGrant { uuid: CardUuid(std::array::from_fn(|index| index as u8)), bytes: Bytes::mib(4096) }
    }

    #[test]
    fn version_1_is_pinned() {
        let grant = Grant::new(vec![card()]).unwrap();
        assert_eq!(Grant::decode(VERSION_1.as_bytes()).unwrap(), grant);
        let json = |text: &str| serde_json::from_str::<serde_json::Value>(text).unwrap();
        assert_eq!(json(&grant.encode()), json(VERSION_1));
    }

    #[test]
    fn terms_and_allowances_are_new_fields_of_version_1() {
        let text = VERSION_1.replace(
            ",\"version",
            r#","terms":{"memory_limit":8589934592,"max_pause":5000,"priority":"high"},
                "allowances":[{"bytes":7,"firm":5,"until":1500,"standing":"paused"}],"version"#,
        );
        let mut grant = Grant::decode(text.as_bytes()).unwrap();
        let Bounds { limit, allowance, .. } = grant.bounds(0);
        assert_eq!((limit, allowance.bytes.get(), allowance.until.as_millis()), (Bytes::mib(8192), 7, 1500));
        assert_eq!(Grant::decode(grant.encode().as_bytes()).unwrap(), grant);
        grant.allow(0, Allowance::whole(card().bytes));
        assert_eq!(grant.with_terms(None), Grant::new(vec![card()]).unwrap());
    }

    #[test]
    fn every_truncation_is_refused() {
        for length in 0..VERSION_1.trim_end().len() {
            assert!(Grant::decode(&VERSION_1.as_bytes()[..length]).is_err(), "{length}");
        }
    }

    #[test]
    fn a_newer_version_is_named_whatever_its_shape() {
        let error = Grant::decode(br#"{"version":2,"cards":7}"#).unwrap_err();
        assert_eq!(error.to_string(), "it has format version 2, and this build reads version 1");
    }

    #[test]
    fn a_card_given_twice_is_refused() {
        assert!(matches!(Grant::new(vec![card(), card()]), Err(GrantError::RepeatedCard(_))));
    }
}
