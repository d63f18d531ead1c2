//! Tests of the whole patch. Each `golden/NAME.json` must become `golden/NAME.patched.json`; after a
//! change that is meant, `UPDATE_GOLDEN=1 cargo test` rewrites the latter.

use std::fs;
use std::path::{Path, PathBuf};

use clap::{Args, Command, FromArgMatches};
use gpuslice_api::names::HOST_SHARING_VARIABLE;
use serde_json::{Value, json};

use super::Injection;
use super::inject::{inject, verify};

const CASES: [&str; 8] = ["job", "mesh", "chosen", "no-card", "queued", "engine", "engine-no-card", "traced"];

pub fn injection() -> Injection {
    let flags = [
        "controller",
        "--image=registry.example/gpuslice:1",
        "--image-pull-secret=registry",
        r#"--sidecar-resources={"limits": {"memory": "64Mi"}}"#,
        r#"--engine-resources={"requests": {"cpu": "1", "memory": "4Gi"}, "limits": {"memory": "4Gi"}}"#,
        r#"--toleration={"key": "nvidia.com/gpu", "operator": "Exists", "effect": ""}"#,
        "--runtime-class=nvidia",
        "--scrape-annotations",
        "--extender-scheduler=hub",
        "--single-card-scheduler=single",
    ];
    Injection::from_arg_matches(&Injection::augment_args(Command::new("test")).get_matches_from(flags))
        .unwrap()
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
        ("/spec/schedulerName", json!("default-scheduler")),
        ("/spec/containers/1", json!({"name": "late"})),
    ] {
        let message = check(pointer, value).unwrap_err().to_string();
        assert!(message.contains(pointer), "{message}");
    }
}

#[test]
fn the_sidecar_of_a_pod_in_the_hosts_namespaces_is_told_so() {
    for case in ["job", "engine"] {
        let is_told = |pod: &Value| {
            let patched = inject(pod, &injection()).unwrap();
            verify(&patched, &injection()).unwrap();
            patched["spec"]["initContainers"][0]["env"].to_string().contains(HOST_SHARING_VARIABLE)
        };
        assert!(!is_told(&read(case)));
        assert!(["/spec/hostIPC", "/spec/hostPID"].iter().all(|field| is_told(&edited(
            case,
            field,
            json!(true)
        ))));
    }
}

#[test]
fn a_thousand_slices_are_written_as_the_api_server_writes_them() {
    let pod = edited("job", "/metadata/annotations/gpuslice.io~1memory", json!("250Gi"));
    let patched = inject(&pod, &injection()).unwrap();
    assert_eq!(patched["spec"]["initContainers"][0]["resources"]["limits"]["gpuslice.io/slices"], "1k");
}

#[test]
fn only_the_default_scheduler_is_replaced_and_only_for_pods_with_cards() {
    for (case, own, expected) in [
        ("job", "default-scheduler", "gpuslice"),
        ("job", "single", "single"),
        ("queued", "hub", "hub"),
        ("no-card", "default-scheduler", "default-scheduler"),
        ("no-card", "volcano", "volcano"),
    ] {
        let patched = inject(&edited(case, "/spec/schedulerName", json!(own)), &injection()).unwrap();
        assert_eq!(patched["spec"]["schedulerName"], expected, "{case}");
    }
}

#[test]
fn a_pod_may_request_nvidias_network_cards() {
    let pod = edited("job", "/spec/containers/0/resources", json!({"limits": {"nvidia.com/hostdev": "1"}}));
    let patched = inject(&pod, &injection()).unwrap();
    assert_eq!(patched["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/hostdev"], "1");
}

#[test]
fn a_copy_without_annotations_gets_the_same_spec_again() {
    for case in CASES {
        let patched = inject(&read(case), &injection()).unwrap();
        let mut copy = json!({"spec": patched["spec"]});
        let stripped = serde_json::from_value(copy.clone()).unwrap();
        super::copy::restore(&mut copy, &stripped);
        assert_eq!(inject(&copy, &injection()).unwrap()["spec"], patched["spec"], "{case}");
    }
}

#[test]
fn a_model_cannot_be_chosen_around_the_extender() {
    let mut pod = edited("job", "/metadata/annotations/gpuslice.io~1card-models", json!("H100"));
    inject(&pod, &injection()).unwrap();
    pod["spec"]["nodeName"] = "a".into();
    assert!(inject(&pod, &injection()).unwrap_err().to_string().contains("model, and nodeName goes around"));
}

#[test]
fn each_refusal_names_its_cause() {
    let visible = |value| json!([{"name": "NVIDIA_VISIBLE_DEVICES", "value": value}]);
    let limit = |resource: &str| json!({"limits": {resource: "2"}});
    let mount = |path| json!([{"name": "own", "mountPath": path}]);
    let early = json!({"name": "server", "restartPolicy": "Always"});
    let containers = "/metadata/annotations/gpuslice.io~1containers";
    for (case, pointer, value, cause) in [
        ("job", "/spec/schedulerName", json!("volcano"), "\"volcano\" does not know which card has room"),
        (
            "queued",
            "/spec/schedulerName",
            json!("single"),
            "can choose 2 cards, and schedulerName goes around",
        ),
        ("queued", "/spec/nodeName", json!("a"), "can choose 2 cards, and nodeName goes around"),
        ("queued", "/metadata/annotations", json!({}), "requests gpuslice.io/slices, and the pod has no"),
        ("job.patched", "/metadata/annotations", json!({}), "\"gpuslice\" requests gpuslice.io/slices"),
        ("no-card", "/spec/containers/0/resources", limit("gpuslice.io/slices"), "the annotations imply 0"),
        ("engine", "/spec/containers/1/ports", json!([{"containerPort": 8001}]), "the engine serves gRPC"),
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
        (
            "job",
            "/spec/containers/0/resources",
            limit("gpuslice.io/slices"),
            "request 2 gpuslice.io/slices, and the annotations imply 15",
        ),
        ("job", "/spec/containers/0/resources", limit("gpuslice.io/access"), "requests gpuslice.io/access"),
        ("job", "/spec/containers/0/volumeMounts", mount("/usr/local/bin/gpuslice"), "mounts a volume at"),
        ("job", "/spec/containers/0/volumeMounts", mount("/run/gpuslice/grant/"), "mounts a volume at"),
        ("job", "/spec/containers/0/ports", json!([{"containerPort": 19477}]), "uses port 19477"),
        ("chosen.patched", "/spec/initContainers/0", early, "\"server\" comes before the gpuslice sidecar"),
        ("job", "/spec/containers", json!(7), "this is not a pod"),
    ] {
        let message = inject(&edited(case, pointer, value), &injection()).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}
