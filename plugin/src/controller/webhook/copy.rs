//! Recognizes a copy of an admitted pod that has lost its annotations, as `kubectl debug --copy-to` makes.

use gpuslice_api::Key;
use gpuslice_api::names::{ACCESS_RESOURCE, ANNOTATION_PREFIX};
use serde_json::Value;

use super::edit::annotate;
use super::mutation::{SIDECAR, VOLUME};
use crate::controller::pod::{Container, Pod};
use crate::layout::{BINARY, Part};

/// Writes the annotations again from the sidecar's flags. They are then checked like any others.
pub fn restore(patched: &mut Value, pod: &Pod) {
    let is_sidecar = |container: &&Container| container.name == SIDECAR && container.command == [BINARY];
    let sidecar = pod.spec.init_containers.iter().find(is_sidecar);
    let Some(sidecar) = sidecar.filter(|_| pod.metadata.ours().next().is_none()) else { return };
    for (name, value) in sidecar.args.iter().filter_map(|arg| arg.strip_prefix("--")?.split_once('=')) {
        if Key::ALL.iter().any(|key| key.name() == name) {
            annotate(patched, &format!("{ANNOTATION_PREFIX}{name}"), &value.replace("$$", "$"));
        }
    }
    let libraries = Part::Libraries.in_container();
    let was_chosen = |container: &&Container| {
        let mut mounts = container.volume_mounts.iter().filter(|mount| mount.name == VOLUME);
        container.resources.limits.contains_key(ACCESS_RESOURCE)
            || (container.name != SIDECAR
                && mounts.any(|mount| libraries.to_str() == Some(&mount.mount_path)))
    };
    let chosen: Vec<&str> =
        pod.spec.all_containers().filter(was_chosen).map(|container| &*container.name).collect();
    annotate(patched, &Key::Containers.annotation(), &chosen.join(","));
}
