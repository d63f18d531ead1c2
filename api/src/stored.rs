//! JSON that one build writes and another may read.

use serde::Deserialize;
use serde::de::DeserializeOwned;

/// Why stored JSON cannot be read.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum FormatError {
    #[error("it is cut short or corrupt ({0})")]
    Malformed(#[from] serde_json::Error),
    #[error("it has format version {found}, and this build reads version {known}")]
    Version { found: u32, known: u32 },
}

/// Reads an object whose `version` is the `known` one. Any other is named, whatever the rest looks like.
pub fn decode_stored<T: DeserializeOwned>(text: &[u8], known: u32) -> Result<T, FormatError> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u32,
    }
    match serde_json::from_slice::<Versioned>(text)?.version {
        found if found == known => Ok(serde_json::from_slice(text)?),
        found => Err(FormatError::Version { found, known }),
    }
}

/// Stores a duration as a whole number of milliseconds.
pub(crate) mod milliseconds {
    use std::time::Duration;

    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(duration: &Duration, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_u64(duration.as_millis().try_into().unwrap_or(u64::MAX))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Duration, D::Error> {
        u64::deserialize(from).map(Duration::from_millis)
    }
}
