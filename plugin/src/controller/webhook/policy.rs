//! The defaults and maximums that a namespace's annotations set, and the chart's for every namespace.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use gpuslice_api::names::ANNOTATION_PREFIX;
use gpuslice_api::{Bytes, Key, Priority, Problem, Reclaim, Settings, Terms, parse_budget};
use serde::Deserialize;
use serde_json::Value;

use super::edit::annotate;
use super::refusal::Refusal;
use crate::controller::pod::Metadata;

const DEFAULT_MEMORY: &str = "gpuslice.io/default-memory";
const MAX_MEMORY: &str = "gpuslice.io/max-memory";
const DEFAULT_LIMIT: &str = "gpuslice.io/default-memory-limit";
const MAX_LIMIT: &str = "gpuslice.io/max-memory-limit";
const MAX_PRIORITY: &str = "gpuslice.io/max-priority";
const NAMES: [&str; 5] = [DEFAULT_MEMORY, MAX_MEMORY, DEFAULT_LIMIT, MAX_LIMIT, MAX_PRIORITY];

/// What the operator chose for every namespace.
#[derive(clap::Args)]
pub struct Defaults {
    /// Make pods with cards lend their idle memory, unless they say otherwise
    #[arg(long)]
    lend: bool,
    /// The highest priority in a namespace that names none
    #[arg(long, value_parser = parse_priority, default_value = "high")]
    max_priority: Priority,
}

/// The values are kept as text, so that a bad one is reported to those whom it concerns.
#[derive(Clone, Debug, Default)]
pub struct Policy(BTreeMap<String, String>);

impl Policy {
    pub fn of(annotations: &BTreeMap<String, String>) -> Self {
        let ours = annotations.iter().filter(|(name, _)| name.starts_with(ANNOTATION_PREFIX));
        Self(ours.map(|(name, value)| (name.clone(), value.clone())).collect())
    }

    pub fn default_memory(&self) -> Result<Option<Bytes>, Refusal> {
        self.size(DEFAULT_MEMORY)
    }

    /// Writes the defaults on a pod that asks for cards, so that its node needs to know none of them.
    pub fn complete(&self, patched: &mut Value, defaults: &Defaults) -> Result<(), Refusal> {
        let mut metadata = Option::<Metadata>::deserialize(&patched["metadata"])?.unwrap_or_default();
        let value = |key: Key| metadata.annotations.get(&key.annotation());
        let has_cards = metadata.annotations.keys().any(|name| name.starts_with(ANNOTATION_PREFIX))
            && value(Key::Cards).is_none_or(|cards| cards.trim().parse() != Ok(0));
        if !has_cards {
            return Ok(());
        }
        let mut fill = |metadata: &mut Metadata, key: Key, value: String| {
            if let Entry::Vacant(entry) = metadata.annotations.entry(key.annotation()) {
                annotate(patched, &key.annotation(), entry.insert(value));
            }
        };
        if value(Key::Memory).is_none()
            && let Some(memory) = self.default_memory()?
        {
            fill(&mut metadata, Key::Memory, memory.quantity());
        }
        let Some(settings) = metadata.settings()? else { return Ok(()) };
        let can_borrow = settings.cards == 1 && settings.reclaim == Reclaim::Processes;
        if let Some(limit) = self.size(DEFAULT_LIMIT)?.filter(|limit| can_borrow && *limit > settings.memory)
        {
            fill(&mut metadata, Key::MemoryLimit, limit.quantity());
        }
        // Also beside a limit, so that the pod goes on lending if that is removed.
        if defaults.lend {
            fill(&mut metadata, Key::Lend, true.to_string());
        }
        if self.max_priority(defaults)? == Priority::Low {
            fill(&mut metadata, Key::Priority, Priority::Low.name().into());
        }
        Ok(())
    }

    /// Of an edited pod, only what differs from its `old` settings is checked: the policy may be newer than it.
    pub fn check(&self, new: &Settings, old: Option<&Settings>, defaults: &Defaults) -> Result<(), Refusal> {
        let limit = |settings: &Settings| settings.terms.limit(settings.memory);
        for (name, key, asked, had) in [
            (MAX_MEMORY, Key::Memory, new.memory, old.map(|old| old.memory)),
            (MAX_LIMIT, Key::MemoryLimit, limit(new), old.map(limit)),
        ] {
            if new.cards > 0
                && had < Some(asked)
                && let Some(maximum) = self.size(name)?.filter(|maximum| asked > *maximum)
            {
                let key = if asked == new.memory { Key::Memory } else { key };
                return Err(Refusal::AboveMaximum { key, asked, name, maximum });
            }
        }
        let asked = new.terms.priority;
        if new.cards > 0 && old.map(|old| old.terms.priority) < Some(asked) {
            let maximum = self.max_priority(defaults)?;
            if asked > maximum {
                return Err(Refusal::AbovePriority { asked, maximum });
            }
        }
        Ok(())
    }

    /// A misspelt maximum would otherwise be no maximum, in silence.
    pub fn warnings(&self) -> impl Iterator<Item = String> {
        let unknown = self.0.keys().filter(|name| !NAMES.contains(&name.as_str()));
        unknown.map(|name| format!("the namespace's {name} has no effect; known are {}", NAMES.join(", ")))
    }

    fn max_priority(&self, defaults: &Defaults) -> Result<Priority, Refusal> {
        Ok(self.read(MAX_PRIORITY, parse_priority)?.unwrap_or(defaults.max_priority))
    }

    fn size(&self, name: &'static str) -> Result<Option<Bytes>, Refusal> {
        self.read(name, |text| Ok(parse_budget(text)?))
    }

    fn read<T>(
        &self,
        name: &'static str,
        parse: fn(&str) -> Result<T, Problem>,
    ) -> Result<Option<T>, Refusal> {
        self.0.get(name).map(|text| parse(text)).transpose().map_err(|cause| Refusal::Policy { name, cause })
    }
}

fn parse_priority(text: &str) -> Result<Priority, Problem> {
    let mut terms = Terms::default();
    terms.set(Key::Priority, text).map(|()| terms.priority)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const CHART: Defaults = Defaults { lend: false, max_priority: Priority::High };

    /// From `NAME=VALUE` between spaces.
    fn annotations(text: &str) -> BTreeMap<String, String> {
        let pairs = text.split_whitespace().filter_map(|pair| pair.split_once('='));
        pairs.map(|(name, value)| (format!("{ANNOTATION_PREFIX}{name}"), value.into())).collect()
    }

    fn settings(text: &str) -> Settings {
        Metadata { annotations: annotations(text), ..Metadata::default() }.settings().unwrap().unwrap()
    }

    fn assert_completed(policy: &str, chart: &Defaults, pod: &str, added: &str) {
        let mut patched = json!({"metadata": {"annotations": annotations(pod)}});
        Policy::of(&annotations(policy)).complete(&mut patched, chart).unwrap();
        assert_eq!(patched["metadata"]["annotations"], json!(annotations(&format!("{pod} {added}"))));
    }

    fn refusal(policy: &str, chart: &Defaults, new: &str, old: Option<&str>) -> String {
        let checked =
            Policy::of(&annotations(policy)).check(&settings(new), old.map(settings).as_ref(), chart);
        checked.err().map(|refusal| refusal.to_string()).unwrap_or_default()
    }

    #[test]
    fn a_pod_gets_the_defaults_that_it_lacks_and_can_use() {
        for (pod, added) in [
            ("cards=1", "memory=2Gi memory-limit=6Gi"),
            ("memory=4Gi", "memory-limit=6Gi"),
            ("memory=4Gi memory-limit=4Gi", ""),
            ("memory=6Gi", ""),
            ("cards=2", "memory=2Gi"),
            ("reclaim=caches", "memory=2Gi"),
            ("cards=0", ""),
            ("", ""),
        ] {
            assert_completed("default-memory=2Gi default-memory-limit=6GiB", &CHART, pod, added);
        }
        assert_completed("max-priority=low", &CHART, "memory=1Gi", "priority=low");
    }

    #[test]
    fn the_chart_makes_pods_lend_unless_they_say_not() {
        for (pod, added) in [("memory=1Gi", "lend=true"), ("memory=1Gi lend=false", ""), ("cards=0", "")] {
            assert_completed("", &Defaults { lend: true, ..CHART }, pod, added);
        }
    }

    #[test]
    fn what_is_above_a_maximum_and_a_bad_policy_are_refused() {
        let policy = "max-memory=4GiB max-memory-limit=8Gi max-priority=normal";
        assert_eq!(refusal(policy, &CHART, "memory=4Gi memory-limit=8Gi", None), "");
        for (policy, pod, cause) in [
            (policy, "memory=4097Mi", "max-memory allows at most 4096 MiB"),
            (policy, "memory=1Gi memory-limit=9Gi", "max-memory-limit allows at most 8192 MiB"),
            ("max-memory-limit=8Gi", "memory=9Gi", "gpuslice.io/memory: the pod asks for 9216 MiB"),
            (policy, "memory=1Gi priority=high", "allows at most normal"),
            ("max-memory=2048", "memory=1Gi", "gpuslice.io/max-memory is wrong"),
            ("max-priority=yes", "memory=1Gi", "gpuslice.io/max-priority is wrong"),
        ] {
            let message = refusal(policy, &CHART, pod, None);
            assert!(message.contains(cause), "{message}");
        }
    }

    #[test]
    fn a_namespace_may_be_allowed_a_higher_priority_than_the_charts() {
        let chart = Defaults { max_priority: Priority::Normal, ..CHART };
        let is_refused = |policy| !refusal(policy, &chart, "memory=1Gi priority=high", None).is_empty();
        assert_eq!(["", "max-priority=High"].map(is_refused), [true, false]);
    }

    #[test]
    fn a_pod_that_is_older_than_the_policy_may_be_edited_but_not_raised() {
        let policy = "max-memory=1Gi max-memory-limit=2Gi max-priority=low";
        let old = Some("memory=4Gi memory-limit=8Gi");
        let is_refused = |edit| !refusal(policy, &CHART, &format!("memory=4Gi {edit}"), old).is_empty();
        let edits = ["memory-limit=8Gi lend=false", "memory-limit=6Gi", "memory-limit=9Gi", "priority=high"];
        assert_eq!(edits.map(is_refused), [false, false, true, true]);
    }

    #[test]
    fn a_misspelt_name_gets_a_warning() {
        let warnings: Vec<_> =
            Policy::of(&annotations("max-memory=1Gi max-priorty=low")).warnings().collect();
        assert!(matches!(&warnings[..], [only] if only.contains("max-priorty has no effect")));
    }
}
