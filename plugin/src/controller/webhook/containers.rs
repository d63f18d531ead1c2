//! What gpuslice adds to a pod, as JSON.

use std::path::Path;

use gpuslice_api::EngineSettings;
use serde_json::{Value, json};

use super::Injection;
use super::edit::{add, list, remove};
use super::mutation::{Mutation, SIDECAR, STAGE, VOLUME};
use crate::controller::pod::Spec;
use crate::layout::{BINARY, NO_DEVICES, Part, VISIBLE_DEVICES};

/// A sidecar's variable that marks its pod as one that follows edits of its terms. Unlike an annotation, it
/// cannot be added to a pod of an earlier release.
pub const FOLLOWS_EDITS: &str = "GPUSLICE_FOLLOWS_EDITS";
const STAGE_DIR: &str = "/run/gpuslice-stage";
/// The user that our image runs as.
const USER: i64 = 65532;
/// What the engine's sidecar takes from the app, so that its executor imports and reads what the app does.
const INHERITED: [&str; 7] =
    ["image", "imagePullPolicy", "env", "envFrom", "volumeMounts", "workingDir", "securityContext"];

/// As a native sidecar it is allocated before the app's containers, and does not keep a Job from ending.
/// It has no probe, so nothing waits for a model.
pub fn sidecar(mutation: &Mutation, spec: &Spec, first_chosen: &Value, injection: &Injection) -> Value {
    // On the host's network, a fixed port would let only one such pod run on each node.
    let port = (!spec.host_network).then_some(injection.metrics_port);
    let address = port.map_or_else(|| "127.0.0.1:0".into(), |port| format!("0.0.0.0:{port}"));
    let args =
        [vec!["sidecar".into()], mutation.settings.to_flags(), vec![format!("--metrics-addr={address}")]];
    let mut sidecar = container(SIDECAR, &args.concat(), spec, injection);
    sidecar["restartPolicy"] = "Always".into();
    let grpc = mutation.grpc().filter(|address| !address.ip().is_loopback()).map(|address| address.port());
    for (name, port) in [("gpuslice", port), ("gpuslice-grpc", grpc)] {
        if let Some(port @ 1..) = port {
            list(&mut sidecar, "ports").push(json!({"name": name, "containerPort": port, "protocol": "TCP"}));
        }
    }
    if let Some(engine) = &mutation.settings.engine {
        for key in INHERITED {
            match first_chosen.get(key) {
                Some(value) => sidecar[key] = value.clone(),
                None => remove(&mut sidecar, "", key),
            }
        }
        sidecar["resources"] = engine_resources(engine, first_chosen, injection);
    }
    add(&mut sidecar, "env", "name", json!({"name": FOLLOWS_EDITS, "value": "true"}));
    sidecar
}

fn engine_resources(engine: &EngineSettings, first_chosen: &Value, injection: &Injection) -> Value {
    let mut resources = Value::Object(injection.engine_resources.clone());
    if let Some(memory) = engine.memory {
        for bound in ["requests", "limits"] {
            resources[bound]["memory"] = memory.quantity().into();
        }
    }
    if let Some(millicores) = engine.cpu {
        resources["requests"]["cpu"] = format!("{millicores}m").into();
        remove(&mut resources, "/limits", "cpu");
    }
    // Where the app has a CPU limit, a quota may demand one, and a Guaranteed pod must stay so.
    let wants_limit = injection
        .engine_resources
        .get("limits")
        .into_iter()
        .chain([&first_chosen["resources"]["limits"]])
        .any(|limits| limits.get("cpu").is_some());
    if let (true, None, Some(cpu)) =
        (wants_limit, resources.pointer("/limits/cpu"), resources.pointer("/requests/cpu"))
    {
        resources["limits"]["cpu"] = cpu.clone();
    }
    resources
}

pub fn stage(spec: &Spec, injection: &Injection) -> Value {
    let mut stage = container(STAGE, &["stage".into(), STAGE_DIR.into()], spec, injection);
    stage["volumeMounts"] = json!([{"name": VOLUME, "mountPath": STAGE_DIR}]);
    stage
}

pub fn volume() -> Value {
    json!({"name": VOLUME, "emptyDir": {"medium": "Memory"}})
}

/// Mounts one part of [`VOLUME`] where the node plugin would have put it.
pub fn mount(part: Part) -> Value {
    let mut mount =
        json!({"name": VOLUME, "mountPath": part.in_container(), "subPath": part.under(Path::new(""))});
    if part.is_read_only() {
        mount["readOnly"] = true.into();
    }
    mount
}

/// Overrides the `all` that CUDA images set, under which NVIDIA's runtime would hand over every card.
pub fn no_devices() -> Value {
    json!({"name": VISIBLE_DEVICES, "value": NO_DEVICES})
}

/// A container from our image that passes the `restricted` Pod Security level by itself.
pub fn container(name: &str, args: &[String], spec: &Spec, injection: &Injection) -> Value {
    // The kubelet would expand `$(NAME)`, and reads `$$` as `$`.
    let args: Vec<String> = args.iter().map(|arg| arg.replace('$', "$$")).collect();
    let mut container = json!({
        "name": name,
        "image": injection.image,
        "imagePullPolicy": injection.image_pull_policy,
        "command": [BINARY],
        "args": args,
        "resources": injection.sidecar_resources,
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {
            "allowPrivilegeEscalation": false,
            "capabilities": {"drop": ["ALL"]},
            "readOnlyRootFilesystem": true,
            "runAsNonRoot": true,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    });
    // Any user will do but root, so the pod's or the platform's choice stands unless it is that.
    if spec.security_context.run_as_user == Some(0) {
        container["securityContext"]["runAsUser"] = USER.into();
    }
    container
}

#[cfg(test)]
mod tests {
    use super::super::golden::injection;
    use super::*;

    #[test]
    fn a_dollar_in_an_argument_stays_text() {
        let container = container(SIDECAR, &["--models=$(HOME)$$".into()], &Spec::default(), &injection());
        assert_eq!(container["args"], json!(["--models=$$(HOME)$$$$"]));
    }
}
