//! A pod's wishes about which cards it gets.

use crate::{CardUuid, Key, Problem};

/// How to choose among the cards that have room.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Packing {
    /// The fullest.
    Pack,
    /// The emptiest.
    Spread,
}

/// The default is any card, by the cluster's policy.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Placement {
    /// Unless it is empty, a card must match one of these. Each is a part of a model's name or a UUID, in lower case.
    pub models: Vec<String>,
    /// A card must match none of these.
    pub avoided: Vec<String>,
    /// What replaces the cluster's policy.
    pub packing: Option<Packing>,
}

impl Placement {
    /// Reads its own annotations alone, and passes over a bad one. Another build may have admitted the pod.
    pub fn of<'a>(annotation: impl Fn(&str) -> Option<&'a str>) -> Self {
        let value = |key: Key| annotation(&key.annotation());
        let names = |key| value(key).and_then(|text| model_names(text).ok()).unwrap_or_default();
        let packing = value(Key::Placement).and_then(|text| packing(text).ok());
        Self { models: names(Key::CardModels), avoided: names(Key::AvoidCardModels), packing }
    }

    /// Whether it rules out any card.
    pub fn is_choosy(&self) -> bool {
        !self.models.is_empty() || !self.avoided.is_empty()
    }

    /// Whether the pod may have this card. One whose model is unknown suits no pod that is choosy.
    pub fn allows(&self, model: &str, uuid: CardUuid) -> bool {
        if !self.is_choosy() {
            return true;
        }
        // The extender asks this of every card in the cluster, so it allocates nothing.
        let halves =
            || uuid.0.into_iter().flat_map(|byte| [byte >> 4, byte & 15]).map(|half| Some(half.into()));
        let matches = |name: &String| match name.strip_prefix("gpu-") {
            Some(hex) => {
                hex.chars().filter(|digit| *digit != '-').map(|digit| digit.to_digit(16)).eq(halves())
            }
            None => model
                .as_bytes()
                .windows(name.len().max(1))
                .any(|part| part.eq_ignore_ascii_case(name.as_bytes())),
        };
        !model.is_empty()
            && (self.models.is_empty() || self.models.iter().any(matches))
            && !self.avoided.iter().any(matches)
    }
}

pub(crate) fn model_names(value: &str) -> Result<Vec<String>, Problem> {
    let names = value.split(',').map(str::trim).filter(|name| !name.is_empty());
    let names: Vec<String> = names.map(str::to_lowercase).collect();
    if names.is_empty() { Err(Problem::NoCardModels) } else { Ok(names) }
}

pub(crate) fn packing(value: &str) -> Result<Packing, Problem> {
    match value.trim().to_ascii_lowercase().as_str() {
        "pack" => Ok(Packing::Pack),
        "spread" => Ok(Packing::Spread),
        _ => Err(Problem::Packing(value.into())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Settings;

    fn allowed(name: &str, value: &str) -> [bool; 4] {
        let annotations = [("gpuslice.io/memory", "1Gi"), (name, value)];
        let placement = Settings::from_annotations(annotations).unwrap().unwrap().placement;
        assert_eq!(placement, Placement::of(|asked| (asked == name).then_some(value)));
        let cards = [(0, "NVIDIA H100 80GB HBM3"), (1, "Tesla T4"), (2, "Tesla T4"), (3, "")];
        cards.map(|(number, model)| placement.allows(model, CardUuid([number; 16])))
    }

    #[test]
    fn a_card_is_matched_by_a_part_of_its_models_name_in_any_case_or_by_its_uuid() {
        assert_eq!(allowed("gpuslice.io/card-models", "a100, h100"), [true, false, false, false]);
        assert_eq!(allowed("gpuslice.io/avoid-card-models", "H100"), [false, true, true, false]);
        assert_eq!(
            allowed("gpuslice.io/card-models", &CardUuid([2; 16]).to_string()),
            [false, false, true, false]
        );
        assert_eq!(allowed("gpuslice.io/card-models", "GPU-02020202"), [false; 4]);
        assert_eq!(allowed("gpuslice.io/placement", "Spread"), [true; 4]);
    }

    #[test]
    fn an_empty_list_and_an_unknown_policy_are_refused() {
        assert_eq!(
            (model_names(" ,"), packing("binpack")),
            (Err(Problem::NoCardModels), Err(Problem::Packing("binpack".into())))
        );
    }
}
