//! Makes room for another tool's `/etc/ld.so.preload`, such as Datadog's.
//!
//! The other tool's mount moves to a last init container, which writes a file with both. The app mounts that.

use serde_json::{Value, json};

use super::Injection;
use super::containers;
use super::edit::{add, list};
use super::mutation::{JOINER, Mutation, PRELOAD, VOLUME};
use crate::controller::pod::Spec;
use crate::layout::Part;

const THEIRS: &str = "/run/gpuslice-preload/theirs";
const JOINED: &str = "/run/gpuslice-preload/joined";

pub fn is_preload(mount: &Value) -> bool {
    mount["mountPath"].as_str() == Part::Preload.in_container().to_str()
}

pub fn join(spec: &mut Value, read: &Spec, mutation: &Mutation, injection: &Injection) {
    let mut moved = Vec::new();
    for container in list(spec, "containers") {
        let name = container["name"].as_str().unwrap_or_default().to_owned();
        let mounts = container.get_mut("volumeMounts").and_then(Value::as_array_mut).into_iter().flatten();
        let is_theirs = |mount: &Value| mount["name"] != PRELOAD && mount["name"] != VOLUME;
        for mount in mounts.filter(|mount| mutation.is_chosen(&name) && is_preload(mount) && is_theirs(mount))
        {
            let ours =
                json!({"name": PRELOAD, "mountPath": mount["mountPath"], "subPath": name, "readOnly": true});
            let mut theirs = std::mem::replace(mount, ours);
            theirs["mountPath"] = format!("{THEIRS}/{name}").into();
            moved.push(theirs);
        }
    }
    if moved.is_empty() {
        return;
    }
    add(spec, "volumes", "name", json!({"name": PRELOAD, "emptyDir": {"medium": "Memory"}}));
    // The other tool's init container, which writes its file, may have been added since an earlier pass.
    let init = list(spec, "initContainers");
    let earlier = init.extract_if(.., |container| container["name"] == PRELOAD).last();
    let mut joiner = earlier.unwrap_or_else(|| {
        let mut joiner =
            containers::container(PRELOAD, &["preload", THEIRS, JOINED].map(String::from), read, injection);
        joiner["command"] = json!([JOINER]);
        joiner["volumeMounts"] = json!([{"name": PRELOAD, "mountPath": JOINED}]);
        joiner
    });
    moved.into_iter().for_each(|mount| add(&mut joiner, "volumeMounts", "mountPath", mount));
    init.push(joiner);
}
