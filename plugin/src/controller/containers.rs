//! What gpuslice adds to a pod, as JSON.

use std::path::Path;

use serde_json::{Value, json};

use super::Injection;
use super::plan::Plan;
use super::pod::Spec;
use crate::layout::{BINARY, NO_DEVICES, Part, VISIBLE_DEVICES};

/// The native sidecar.
pub const SIDECAR: &str = "gpuslice";
/// The init container that fills [`VOLUME`] in a pod with no card.
pub const STAGE: &str = "gpuslice-stage";
/// In a pod with no card, the volume that stands in for the node plugin's folders.
pub const VOLUME: &str = "gpuslice-files";
const STAGE_DIR: &str = "/run/gpuslice-stage";
/// The user that our image runs as.
const USER: i64 = 65532;

/// As a native sidecar it is allocated before the app's containers, and does not keep a Job from ending.
pub fn sidecar(plan: &Plan, spec: &Spec, injection: &Injection) -> Value {
    // On the host's network, a fixed port would let only one such pod run on each node.
    let port = (!spec.host_network).then_some(injection.metrics_port);
    let address = port.map_or_else(|| "127.0.0.1:0".into(), |port| format!("0.0.0.0:{port}"));
    let args = [vec!["sidecar".into()], plan.settings.to_flags(), vec![format!("--metrics-addr={address}")]];
    let mut sidecar = container(SIDECAR, &args.concat(), spec, injection);
    sidecar["restartPolicy"] = "Always".into();
    if let Some(port) = port {
        sidecar["ports"] = json!([{"name": "gpuslice", "containerPort": port, "protocol": "TCP"}]);
    }
    if !plan.has_card() {
        sidecar["volumeMounts"] = Part::POD.into_iter().map(mount).collect();
    }
    sidecar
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
fn container(name: &str, args: &[String], spec: &Spec, injection: &Injection) -> Value {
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
