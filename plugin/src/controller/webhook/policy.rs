//! A namespace's default and maximum budget, from its annotations.

use std::collections::BTreeMap;

use gpuslice_api::{Bytes, Key, Settings, parse_budget};
use serde_json::Value;

use super::edit::annotate;
use super::refusal::Refusal;
use crate::controller::pod::Pod;

const DEFAULT: &str = "gpuslice.io/default-memory";
const MAXIMUM: &str = "gpuslice.io/max-memory";

/// The values are kept as text, so that a bad one is reported to those whom it concerns.
#[derive(Clone, Debug, Default)]
pub struct Policy {
    default: Option<String>,
    maximum: Option<String>,
}

impl Policy {
    pub fn of(annotations: &BTreeMap<String, String>) -> Self {
        Self { default: annotations.get(DEFAULT).cloned(), maximum: annotations.get(MAXIMUM).cloned() }
    }

    pub fn default_memory(&self) -> Result<Option<Bytes>, Refusal> {
        read(DEFAULT, self.default.as_deref())
    }

    /// Gives the default to a pod that asks for cards and names no budget.
    pub fn complete(&self, patched: &mut Value, pod: &Pod) -> Result<(), Refusal> {
        let value = |key: Key| pod.metadata.annotations.get(&key.annotation());
        let has_cards = pod.our_annotations().next().is_some()
            && value(Key::Cards).is_none_or(|cards| cards.trim().parse() != Ok(0));
        if has_cards
            && value(Key::Memory).is_none()
            && let Some(default) = self.default_memory()?
        {
            annotate(patched, &Key::Memory.annotation(), &default.quantity());
        }
        Ok(())
    }

    pub fn check(&self, pod: &Pod) -> Result<(), Refusal> {
        let settings = Settings::from_annotations(pod.our_annotations())?;
        let Some(Settings { memory, cards: 1.., .. }) = settings else { return Ok(()) };
        match read(MAXIMUM, self.maximum.as_deref())? {
            Some(maximum) if memory > maximum => Err(Refusal::AboveMaximum { memory, maximum }),
            _ => Ok(()),
        }
    }
}

fn read(name: &'static str, value: Option<&str>) -> Result<Option<Bytes>, Refusal> {
    value.map(parse_budget).transpose().map_err(|cause| Refusal::Policy { name, cause })
}

#[cfg(test)]
mod tests {
    use serde::Deserialize;
    use serde_json::json;

    use super::*;

    /// The budget of a pod with these annotations, in a namespace with this default and a maximum of 4Gi.
    fn budget(default: &str, annotations: Value) -> Result<Value, String> {
        let policy = Policy::of(&[(DEFAULT.into(), default.into()), (MAXIMUM.into(), "4GiB".into())].into());
        let mut pod = json!({"metadata": {"annotations": annotations}});
        let read = Pod::deserialize(&pod).unwrap();
        let outcome = policy.complete(&mut pod, &read).and_then(|()| policy.check(&Pod::deserialize(&pod)?));
        outcome
            .map(|()| pod["metadata"]["annotations"]["gpuslice.io/memory"].clone())
            .map_err(|refusal| refusal.to_string())
    }

    #[test]
    fn only_a_pod_with_cards_and_no_budget_gets_the_default() {
        assert_eq!(budget("2Gi", json!({"gpuslice.io/cards": "1"})), Ok(json!("2Gi")));
        assert_eq!(budget("2Gi", json!({"gpuslice.io/memory": "4Gi"})), Ok(json!("4Gi")));
        assert_eq!(budget("2Gi", json!({"gpuslice.io/cards": "0"})), Ok(Value::Null));
        assert_eq!(budget("2Gi", json!({})), Ok(Value::Null));
    }

    #[test]
    fn a_budget_above_the_maximum_and_a_bad_policy_are_refused() {
        assert!(
            budget("2Gi", json!({"gpuslice.io/memory": "4097Mi"})).unwrap_err().contains("at most 4096 MiB")
        );
        let message = budget("2048", json!({"gpuslice.io/cards": "1"})).unwrap_err();
        assert!(
            message.contains("the namespace's gpuslice.io/default-memory") && message.contains("2048Mi?")
        );
    }
}
