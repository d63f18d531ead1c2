//! Applies a plan to a pod's JSON. Applying it again changes nothing.

use gpuslice_api::names::{ACCESS_RESOURCE, SLICES_RESOURCE};
use serde::Deserialize;
use serde_json::{Value, json};

use super::Injection;
use super::containers::{self, SIDECAR, STAGE};
use super::plan::Plan;
use super::pod::Pod;
use super::refusal::Refusal;
use crate::layout::Part;

/// The pod as it must be to run under its annotations.
pub fn inject(original: &Value, injection: &Injection) -> Result<Value, Refusal> {
    let pod = Pod::deserialize(original)?;
    let mut patched = original.clone();
    let Some(plan) = Plan::of(&pod, injection)? else { return Ok(patched) };
    let spec = field(&mut patched, "spec");
    if !plan.has_card() {
        add(spec, "volumes", "name", containers::volume());
    }

    // Others may have changed our containers since an earlier pass, as registry mirrors and defaults
    // do. That stands, except in the fields on which the budget depends.
    let init = list(spec, "initContainers");
    let mut place = 0;
    if !plan.has_card() {
        place = position_or_insert(init, 0, "name", containers::stage(&pod.spec, injection)) + 1;
    }
    let wanted = containers::sidecar(&plan, &pod.spec, injection);
    let place = position_or_insert(init, place, "name", wanted.clone());
    let sidecar = &mut init[place];
    for key in ["args", "restartPolicy"] {
        *field(sidecar, key) = wanted[key].clone();
    }
    if plan.has_card() {
        request(sidecar, SLICES_RESOURCE, plan.settings.memory.units(injection.slice_size));
    }

    for kind in ["initContainers", "containers"] {
        list(spec, kind).iter_mut().for_each(|container| equip(container, &plan));
    }
    for secret in &injection.image_pull_secret {
        add(spec, "imagePullSecrets", "name", json!({"name": secret}));
    }
    Ok(patched)
}

/// Refuses a pod that [`inject`] would still change. It runs after every mutating webhook.
pub fn verify(pod: &Value, injection: &Injection) -> Result<(), Refusal> {
    match json_patch::diff(pod, &inject(pod, injection)?).first() {
        Some(change) => Err(Refusal::Incomplete(change.path().to_string())),
        None => Ok(()),
    }
}

fn equip(container: &mut Value, plan: &Plan) {
    let name = container["name"].as_str().unwrap_or_default();
    let (ours, chosen) = ([SIDECAR, STAGE].contains(&name), plan.is_chosen(name));
    if chosen && plan.has_card() {
        return request(container, ACCESS_RESOURCE, 1);
    }
    if chosen {
        Part::all().for_each(|part| add(container, "volumeMounts", "mountPath", containers::mount(part)));
    }
    if !ours {
        add(container, "env", "name", containers::no_devices());
    }
}

fn request(container: &mut Value, resource: &str, count: u64) {
    for bound in ["limits", "requests"] {
        *field(field(field(container, "resources"), bound), resource) = quantity(count).into();
    }
}

/// A count as the API server writes it back, so that a second pass finds nothing to change.
fn quantity(mut count: u64) -> String {
    let mut suffix = "";
    for larger in ["k", "M"] {
        if count > 0 && count.is_multiple_of(1000) {
            (count, suffix) = (count / 1000, larger);
        }
    }
    format!("{count}{suffix}")
}

/// Appends `item` to a list, unless one with the same `identity` is there.
fn add(owner: &mut Value, key: &str, identity: &str, item: Value) {
    let items = list(owner, key);
    position_or_insert(items, items.len(), identity, item);
}

fn position_or_insert(items: &mut Vec<Value>, place: usize, identity: &str, item: Value) -> usize {
    items.iter().position(|other| other[identity] == item[identity]).unwrap_or_else(|| {
        items.insert(place, item);
        place
    })
}

fn field<'a>(owner: &'a mut Value, key: &str) -> &'a mut Value {
    if !owner.is_object() {
        *owner = json!({});
    }
    &mut owner[key]
}

fn list<'a>(owner: &'a mut Value, key: &str) -> &'a mut Vec<Value> {
    let value = field(owner, key);
    if !value.is_array() {
        *value = json!([]);
    }
    value.as_array_mut().expect("it was just made an array")
}
