//! HAMi's annotations about which cards a pod gets.

use std::collections::BTreeMap;

use gpuslice_api::Key;

use super::super::refusal::Refusal;
use super::refuse;

/// Each with the annotation of ours that takes its place, if one can.
const NAMES: [(&str, Option<Key>); 8] = [
    ("nvidia.com/use-gputype", Some(Key::CardModels)),
    ("nvidia.com/use-gpuuuid", Some(Key::CardModels)),
    ("nvidia.com/nouse-gputype", Some(Key::AvoidCardModels)),
    ("nvidia.com/nouse-gpuuuid", Some(Key::AvoidCardModels)),
    ("hami.io/node-scheduler-policy", Some(Key::Placement)),
    ("hami.io/gpu-scheduler-policy", Some(Key::Placement)),
    ("nvidia.com/numa-bind", None),
    ("nvidia.com/vgpu-mode", None),
];

pub fn of(annotations: &BTreeMap<String, String>) -> Result<Vec<(Key, String)>, Refusal> {
    let mut wishes: Vec<(Key, String)> = Vec::new();
    for (name, key) in NAMES {
        let Some(text) = annotations.get(name).map(|text| text.trim()).filter(|text| !text.is_empty()) else {
            continue;
        };
        let (key, value) = match (key, text) {
            (None, "false" | "hami-core") => continue,
            (None, _) => return Err(refuse(name, "gpuslice has nothing like it; remove this")),
            (Some(Key::Placement), "binpack") => (Key::Placement, "pack"),
            (Some(Key::Placement), "spread") => (Key::Placement, "spread"),
            (Some(Key::Placement), _) => return Err(refuse(name, "only binpack and spread are known")),
            (Some(key), _) => (key, text),
        };
        match wishes.iter_mut().find(|(earlier, _)| *earlier == key) {
            None => wishes.push((key, value.into())),
            Some((Key::AvoidCardModels, earlier)) => *earlier += &format!(",{value}"),
            Some((_, earlier)) if earlier == value => {}
            Some(_) => {
                return Err(refuse(
                    name,
                    &format!("it and another annotation both become {}; remove one", key.annotation()),
                ));
            }
        }
    }
    Ok(wishes)
}
