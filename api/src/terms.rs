//! The settings that may change while a pod runs.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Bytes, Key, Problem, parse_budget, parse_duration};

/// Who computes first, and who keeps borrowed memory longest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs)]
pub enum Priority {
    Low,
    #[default]
    Normal,
    High,
}

impl Priority {
    /// Every priority, lowest first.
    pub const ALL: [Self; 3] = [Self::Low, Self::Normal, Self::High];

    /// The value as users write it.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Low => "low",
            Self::Normal => "normal",
            Self::High => "high",
        }
    }
}

/// How a pod shares its cards with its neighbours. They reach the pod through its grant.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Terms {
    /// The most that it may use by borrowing.
    pub memory_limit: Option<Bytes>,
    /// Whether others may use its budget while it does not, if that was said. See [`lends`](Self::lends).
    pub lend: Option<bool>,
    /// How long it may be kept off the card before a call returns out-of-memory.
    #[serde(with = "crate::stored::milliseconds")]
    pub max_pause: Duration,
    /// See [`Priority`].
    pub priority: Priority,
    /// From 1 to 100: its share of a busy card among the pods of its priority.
    pub compute_weight: Option<u8>,
}

impl Default for Terms {
    fn default() -> Self {
        Self {
            memory_limit: None,
            lend: None,
            max_pause: Duration::from_secs(600),
            priority: Priority::Normal,
            compute_weight: None,
        }
    }
}

impl Terms {
    /// The settings that make them up.
    pub const KEYS: [Key; 5] =
        [Key::MemoryLimit, Key::Lend, Key::MaxPause, Key::Priority, Key::ComputeWeight];

    /// Whether others may use its budget while it does not. A pod that borrows also lends, unless it says not.
    pub fn lends(&self) -> bool {
        self.lend.unwrap_or(self.memory_limit.is_some())
    }

    /// The most that a pod with this budget may use.
    pub fn limit(&self, memory: Bytes) -> Bytes {
        self.memory_limit.map_or(memory, |limit| limit.max(memory))
    }

    /// Sets one of [`KEYS`](Self::KEYS) from its text. Any other key changes nothing.
    pub fn set(&mut self, key: Key, text: &str) -> Result<(), Problem> {
        let value = text.trim();
        match key {
            Key::MemoryLimit => self.memory_limit = Some(parse_budget(value)?),
            Key::Lend => self.lend = Some(parse_switch(value)?),
            Key::MaxPause => self.max_pause = parse_duration(value)?,
            Key::Priority => {
                let named = Priority::ALL.into_iter().find(|each| each.name().eq_ignore_ascii_case(value));
                self.priority = named.ok_or_else(|| Problem::Priority(value.into()))?;
            }
            Key::ComputeWeight => {
                let weight = value.parse().ok().filter(|weight| (1..=100).contains(weight));
                self.compute_weight = Some(weight.ok_or_else(|| Problem::Weight(value.into()))?);
            }
            _ => {}
        }
        Ok(())
    }

    /// Checks the limit against the pod's budget, and against whether the pod can be moved off its card.
    pub fn check(&self, memory: Bytes, cards: usize, reclaims_processes: bool) -> Result<(), Problem> {
        match self.memory_limit {
            Some(limit) if limit < memory => Err(Problem::LimitBelowMemory { limit, memory }),
            Some(limit) if limit > memory && (cards != 1 || !reclaims_processes) => {
                Err(Problem::CannotBorrow)
            }
            _ => Ok(()),
        }
    }
}

pub(crate) fn parse_switch(value: &str) -> Result<bool, Problem> {
    value.to_ascii_lowercase().parse().map_err(|_| Problem::Switch(value.into()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Settings;

    fn read(flags: &[(Key, &str)]) -> Result<Terms, String> {
        let flags = [(Key::Memory, "4Gi")].into_iter().chain(flags.iter().copied());
        Settings::from_flags(flags).map(|settings| settings.terms).map_err(|error| error.to_string())
    }

    #[test]
    fn a_pod_with_a_limit_lends_unless_it_says_not() {
        let lends = |flags| read(flags).unwrap().lends();
        assert!(!lends(&[]) && lends(&[(Key::Lend, " True")]) && lends(&[(Key::MemoryLimit, "8 GiB")]));
        assert!(!lends(&[(Key::MemoryLimit, "8Gi"), (Key::Lend, "false")]));
    }

    #[test]
    fn a_bad_term_is_refused_with_its_cause() {
        for (flags, start) in [
            (
                &[(Key::MemoryLimit, "2Gi")][..],
                "--memory-limit: 2048 MiB is less than the budget of 4096 MiB",
            ),
            (&[(Key::MemoryLimit, "8Gi"), (Key::Cards, "2")], "--memory-limit: a borrower must be able"),
            (
                &[(Key::MemoryLimit, "8Gi"), (Key::Reclaim, "caches")],
                "--memory-limit: a borrower must be able",
            ),
            (&[(Key::Priority, "urgent")], "--priority: \"urgent\" is not a priority"),
            (&[(Key::ComputeWeight, "0")], "--compute-weight: \"0\" is not a weight"),
            (&[(Key::ComputeWeight, "101")], "--compute-weight: \"101\" is not a weight"),
            (&[(Key::MaxPause, "10")], "--max-pause: \"10\" is not a duration"),
        ] {
            assert!(read(flags).is_err_and(|message| message.starts_with(start)), "{:?}", read(flags));
        }
    }
}
