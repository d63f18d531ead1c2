//! Applies a mutation to a pod's JSON. Applying it again changes nothing.

use gpuslice_api::names::{ACCESS_RESOURCE, HOST_SHARING_VARIABLE, SLICES_RESOURCE};
use serde::Deserialize;
use serde_json::{Value, json};

use super::Injection;
use super::containers;
use super::edit::{add, field, list, position_or_insert, remove, request, withdraw};
use super::mutation::{Mutation, PRELOAD, SIDECAR, STAGE};
use super::preload;
use super::refusal::Refusal;
use crate::controller::pod::{Pod, Spec};
use crate::layout::Part;
use crate::records;

const KINDS: [&str; 2] = ["initContainers", "containers"];
const SCRAPE_PREFIX: &str = "prometheus.io/";

/// The pod as it must be to run under its annotations.
pub fn inject(original: &Value, injection: &Injection) -> Result<Value, Refusal> {
    let pod = Pod::deserialize(original)?;
    let mut patched = original.clone();
    let Some(mutation) = Mutation::of(&pod, injection)? else { return Ok(patched) };
    annotate(&mut patched, &pod, injection);
    let spec = field(&mut patched, "spec");
    add_ours(spec, &pod.spec, &mutation, injection);
    preload::join(spec, &pod.spec, &mutation, injection);
    for kind in KINDS {
        list(spec, kind).iter_mut().for_each(|container| equip(container, &mutation));
    }
    for secret in &injection.image_pull_secret {
        add(spec, "imagePullSecrets", "name", json!({"name": secret}));
    }
    if mutation.has_card() {
        steer(spec, &pod.spec, &mutation, injection);
    } else {
        add(spec, "volumes", "name", containers::volume());
    }
    Ok(patched)
}

/// Refuses a pod that [`inject`] would still change. It runs after every mutating webhook.
pub fn verify(pod: &Value, injection: &Injection) -> Result<(), Refusal> {
    // The API server merges tolerations that overlap, and no budget depends on them.
    let changes = json_patch::diff(pod, &inject(pod, injection)?);
    match changes
        .iter()
        .map(|change| change.path().to_string())
        .find(|path| !path.starts_with("/spec/tolerations"))
    {
        Some(path) => Err(Refusal::Incomplete(path)),
        None => Ok(()),
    }
}

fn annotate(patched: &mut Value, pod: &Pod, injection: &Injection) {
    // A copy of a pod that ran has one, and only the extender may write it.
    remove(patched, "/metadata/annotations", records::Plan::ANNOTATION);
    let is_scraped = pod.metadata.annotations.keys().any(|name| name.starts_with(SCRAPE_PREFIX));
    if injection.scrape_annotations && !is_scraped && !pod.spec.host_network {
        let annotations = field(field(patched, "metadata"), "annotations");
        for (name, value) in [("scrape", "true".into()), ("port", injection.metrics_port.to_string())] {
            *field(annotations, &format!("{SCRAPE_PREFIX}{name}")) = value.into();
        }
    }
}

/// Others may have changed our containers since an earlier pass, as registry mirrors and defaults do. That
/// stands, except in the fields on which the budget depends.
fn add_ours(spec: &mut Value, read: &Spec, mutation: &Mutation, injection: &Injection) {
    let mut all = KINDS.iter().filter_map(|kind| spec[kind].as_array()).flatten();
    let first_chosen =
        all.find(|container| container["name"].as_str() == mutation.chosen.first().map(String::as_str));
    let mut wanted = containers::sidecar(mutation, read, first_chosen.unwrap_or(&Value::Null), injection);
    // The engine's sidecar takes the app's mounts, but must see the real NVML.
    if let Some(mounts) = wanted.get_mut("volumeMounts").and_then(Value::as_array_mut) {
        mounts.retain(|mount| !preload::is_preload(mount));
    }

    let init = list(spec, "initContainers");
    let mut place = 0;
    if !mutation.has_card() {
        place = position_or_insert(init, 0, "name", containers::stage(read, injection)) + 1;
    }
    let place = position_or_insert(init, place, "name", wanted.clone());
    for key in ["args", "restartPolicy"] {
        *field(&mut init[place], key) = wanted[key].clone();
    }
    if read.host_ipc || read.host_pid {
        add(&mut init[place], "env", "name", json!({"name": HOST_SHARING_VARIABLE, "value": "1"}));
    }
}

fn equip(container: &mut Value, mutation: &Mutation) {
    let name = container["name"].as_str().unwrap_or_default().to_owned();
    let (is_sidecar, chosen) = (name == SIDECAR, mutation.is_chosen(&name));
    withdraw(container, SLICES_RESOURCE);
    if mutation.has_card() && is_sidecar {
        return request(container, SLICES_RESOURCE, mutation.slices);
    }
    if mutation.has_card() && chosen {
        return request(container, ACCESS_RESOURCE, 1);
    }
    let has_our_image =
        name == STAGE || name == PRELOAD || (is_sidecar && mutation.settings.engine.is_none());
    let parts: &[Part] = match (chosen, is_sidecar) {
        (true, _) => &Part::OF_APP,
        (_, true) if has_our_image => &Part::POD,
        (_, true) => &Part::OF_SIDECAR,
        _ => &[],
    };
    parts.iter().for_each(|part| add(container, "volumeMounts", "mountPath", containers::mount(*part)));
    if !has_our_image {
        add(container, "env", "name", containers::no_devices());
    }
}

/// Lets a pod with cards reach their nodes, and be given them there.
fn steer(spec: &mut Value, read: &Spec, mutation: &Mutation, injection: &Injection) {
    if let Some(scheduler) = mutation.scheduler {
        *field(spec, "schedulerName") = scheduler.into();
    }
    if let (Some(class), None) = (&injection.runtime_class, &read.runtime_class_name) {
        *field(spec, "runtimeClassName") = class.as_str().into();
    }
    for toleration in &injection.toleration {
        // The API server leaves out empty fields.
        let fields = toleration.iter().filter(|(_, value)| !value.is_null() && *value != "");
        let toleration = Value::from_iter(fields.map(|(key, value)| (key.clone(), value.clone())));
        let tolerations = list(spec, "tolerations");
        if !tolerations.contains(&toleration) {
            tolerations.push(toleration);
        }
    }
}
