//! Tests of the whole patch. Each `golden/NAME.json` must become `golden/NAME.patched.json`; after a
//! change that is meant, `UPDATE_GOLDEN=1 cargo test` rewrites the latter.

use std::fs;
use std::path::{Path, PathBuf};

use gpuslice_api::Bytes;
use serde_json::{Value, json};

use super::inject::{inject, verify};
use super::{Injection, json_object};

const CASES: [&str; 4] = ["job", "mesh", "chosen", "no-card"];

fn injection() -> Injection {
    Injection {
        slice_size: Bytes::mib(256),
        image: "registry.example/gpuslice:1".into(),
        image_pull_policy: "IfNotPresent".into(),
        image_pull_secret: vec!["registry".into()],
        sidecar_resources: json_object(r#"{"limits": {"memory": "64Mi"}}"#).unwrap(),
        metrics_port: 19477,
    }
}

fn path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("golden/{name}.json"))
}

fn read(name: &str) -> Value {
    serde_json::from_slice(&fs::read(path(name)).unwrap()).unwrap()
}

/// A golden file with one value set. Its parent must exist.
fn edited(name: &str, pointer: &str, value: Value) -> Value {
    let mut pod = read(name);
    let patch =
        serde_json::from_value::<json_patch::Patch>(json!([{"op": "add", "path": pointer, "value": value}]));
    json_patch::patch(&mut pod, &patch.unwrap()).unwrap();
    pod
}

#[test]
fn pods_are_patched_as_the_golden_files_show() {
    for case in CASES {
        let patched = inject(&read(case), &injection()).unwrap();
        let golden = format!("{case}.patched");
        if std::env::var_os("UPDATE_GOLDEN").is_some() {
            fs::write(path(&golden), format!("{patched:#}\n")).unwrap();
        }
        assert_eq!(patched, read(&golden), "{case}");
    }
}

#[test]
fn a_patched_pod_passes_unchanged_and_an_unpatched_one_does_not() {
    for case in CASES {
        let patched = inject(&read(case), &injection()).unwrap();
        assert_eq!(inject(&patched, &injection()).unwrap(), patched, "{case}");
        verify(&patched, &injection()).unwrap();
        assert!(verify(&read(case), &injection()).is_err(), "{case}");
    }
}

#[test]
fn a_pod_without_our_annotations_is_left_alone() {
    let pod = edited("job", "/metadata/annotations", json!({"example.com/memory": "4"}));
    assert_eq!(inject(&pod, &injection()).unwrap(), pod);
}

#[test]
fn a_later_webhook_may_mirror_the_sidecars_image_but_not_undo_the_budget() {
    let check = |pointer, value| verify(&edited("job.patched", pointer, value), &injection());
    check("/spec/initContainers/0/image", json!("mirror.example/gpuslice:1")).unwrap();
    for (pointer, value) in [
        ("/spec/initContainers/0/resources/limits/gpuslice.io~1slices", json!("400")),
        ("/spec/initContainers/0/restartPolicy", json!("Never")),
        ("/spec/containers/0/resources", json!({})),
        ("/spec/containers/1", json!({"name": "late"})),
    ] {
        let message = check(pointer, value).unwrap_err().to_string();
        assert!(message.contains(pointer), "{message}");
    }
}

#[test]
fn a_thousand_slices_are_written_as_the_api_server_writes_them() {
    let pod = edited("job", "/metadata/annotations/gpuslice.io~1memory", json!("250Gi"));
    let patched = inject(&pod, &injection()).unwrap();
    assert_eq!(patched["spec"]["initContainers"][0]["resources"]["limits"]["gpuslice.io/slices"], "1k");
}

#[test]
fn each_refusal_names_its_cause() {
    let visible = |value| json!([{"name": "NVIDIA_VISIBLE_DEVICES", "value": value}]);
    let limit = |resource: &str| json!({"limits": {resource: "2"}});
    let mount = |path| json!([{"name": "own", "mountPath": path}]);
    let early = json!({"name": "server", "restartPolicy": "Always"});
    let containers = "/metadata/annotations/gpuslice.io~1containers";
    for (case, pointer, value, cause) in [
        ("job", "/metadata/annotations/gpuslice.io~1cards", json!("2"), "can have only one"),
        ("job", containers, json!("\"$(x)"), r#"no container "\"$(x)"; it has fetch, train"#),
        ("job", containers, json!("fetch"), "\"fetch\" is an ordinary init container"),
        ("job", "/spec/containers/0/name", json!("istio-proxy"), "only mesh proxies"),
        ("job", "/spec/containers/0/name", json!("gpuslice"), "container name \"gpuslice\" is taken"),
        ("job", "/spec/initContainers/0/name", json!("gpuslice"), "container name \"gpuslice\" is taken"),
        (
            "no-card",
            "/spec/volumes/0/name",
            json!("gpuslice-files"),
            "volume name \"gpuslice-files\" is taken",
        ),
        ("job", "/spec/containers/0/env", visible("all"), "\"train\" sets NVIDIA_VISIBLE_DEVICES"),
        ("job", "/spec/containers/0/env", visible("void"), "\"train\" sets NVIDIA_VISIBLE_DEVICES"),
        ("job", "/spec/initContainers/0/env", visible("all"), "\"fetch\" sets NVIDIA_VISIBLE_DEVICES"),
        ("job", "/spec/containers/0/resources", limit("nvidia.com/gpu"), "requests nvidia.com/gpu"),
        ("job", "/spec/containers/0/resources", limit("gpuslice.io/slices"), "requests gpuslice.io/slices"),
        ("job", "/spec/containers/0/resources", limit("gpuslice.io/access"), "requests gpuslice.io/access"),
        ("job", "/spec/containers/0/volumeMounts", mount("/etc/ld.so.preload"), "mounts a volume at"),
        ("job", "/spec/containers/0/volumeMounts", mount("/run/gpuslice/grant/"), "mounts a volume at"),
        ("job", "/spec/containers/0/ports", json!([{"containerPort": 19477}]), "uses port 19477"),
        ("chosen.patched", "/spec/initContainers/0", early, "\"server\" comes before the gpuslice sidecar"),
        ("job", "/spec/containers", json!(7), "this is not a pod"),
    ] {
        let message = inject(&edited(case, pointer, value), &injection()).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}
