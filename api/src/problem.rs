//! Why a setting is refused, and what to write in its place.

use crate::{Bytes, Key, MAX_CARDS, SizeError};

/// A refused setting, named as the user wrote it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{name}: {problem}")]
pub struct SettingsError {
    /// The annotation or flag.
    pub name: String,
    /// What is wrong with it.
    pub problem: Problem,
}

/// What can be wrong with a setting.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs)]
pub enum Problem {
    #[error("no such annotation; did you mean {}?", .nearest.annotation())]
    Unknown { nearest: Key },
    #[error("it is required; give the budget, such as 4Gi")]
    Missing,
    #[error("there is no card to budget when cards is 0; remove one of the two")]
    MemoryWithoutCards,
    #[error("the value is {0} characters long, and the limit is {1}")]
    TooLong(usize, usize),
    #[error(transparent)]
    Size(#[from] SizeError),
    #[error("{0:?} is not a number of cards; write a whole number from 0 to {MAX_CARDS}")]
    Cards(String),
    #[error("it names no container; list them with commas, or leave it out")]
    NoContainers,
    #[error("it names no model; list parts of their names with commas, such as A100,H100, or leave it out")]
    NoCardModels,
    #[error("{0:?} is not a placement; write pack or spread")]
    Packing(String),
    #[error("{0:?} is not a depth of reclaim; write off, caches or processes")]
    Reclaim(String),
    #[error(
        "{0:?} is not a duration from 1ms to 7 days; write a number and a unit, such as 500ms, 60s or 5m"
    )]
    Duration(String),
    #[error("{0:?} is neither true nor false")]
    Switch(String),
    #[error("it needs exactly one card, and reclaim set to processes")]
    CannotSwap,
    #[error("{limit} is less than the budget of {memory}; write at least that much, or leave it out")]
    LimitBelowMemory { limit: Bytes, memory: Bytes },
    #[error(
        "a borrower must be able to leave its card, which takes exactly one card, and reclaim set to processes"
    )]
    CannotBorrow,
    #[error("{0:?} is not a priority; write high, normal or low")]
    Priority(String),
    #[error("{0:?} is not a weight; write a whole number from 1 to 100")]
    Weight(String),
    #[error("it has no effect while the engine is off; set engine to \"true\", or remove it")]
    EngineIsOff,
    #[error("{0}")]
    Models(String),
    #[error("{0} is too little for Python and a model; give at least {1}, such as 4Gi")]
    EngineMemory(Bytes, Bytes),
    #[error("{0:?} is not an amount of CPU; write cores or thousandths of one, such as 2 or 500m")]
    Cpu(String),
    #[error(
        "{0:?} is not an address; write a port on loopback such as 8001, IP:PORT such as 0.0.0.0:8001, or off"
    )]
    Address(String),
}
