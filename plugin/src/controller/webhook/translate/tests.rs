//! Pods in the forms of the other tools' examples, on a node with a T4 of 15 GiB and one with an A100 of 40.

use clap::{Args, Command, FromArgMatches};

use super::super::golden::injection;
use super::super::inject::inject;
use super::*;

/// Its containers `c0`, `c1` and so on have these limits, and it selects the A100's node.
fn pod(annotations: Value, limits: &[Value]) -> Value {
    let container = |(index, limits)| json!({"name": format!("c{index}"), "resources": {"limits": limits}});
    let containers: Vec<_> = limits.iter().enumerate().map(container).collect();
    json!({"metadata": {"annotations": annotations}, "spec": {"containers": containers, "nodeSelector": {"pool": "A100"}}})
}

fn translated(pod: &Value, flags: &[&str]) -> Result<Value, String> {
    let matches =
        Translation::augment_args(Command::new("test").no_binary_name(true)).get_matches_from(flags);
    let (options, nodes) = (
        Translation::from_arg_matches(&matches).unwrap(),
        [Stock::with_card("T4", 15), Stock::with_card("A100", 40)],
    );
    let context =
        Context { options: &options, slice_size: Bytes::mib(256), default: None, nodes: &nodes.each_ref() };
    let patched = translate(pod, &context).map_err(|refusal| refusal.to_string())?;
    let admitted = inject(&patched, &injection()).unwrap();
    assert_eq!(translate(&admitted, &context).unwrap(), admitted);
    Ok(patched)
}

/// Its memory, cards and containers.
fn budget(pod: &Value, flags: &[&str]) -> String {
    let annotations = &translated(pod, flags).unwrap()["metadata"]["annotations"];
    [Key::Memory, Key::Cards, Key::Containers]
        .map(|key| annotations[key.annotation()].as_str().unwrap())
        .join(" ")
}

#[test]
fn resources_become_the_budget_that_their_author_meant() {
    for (limits, expected) in [
        (vec![json!({"nvidia.com/gpu": "2"})], "40Gi 2 c0"),
        (vec![json!({"nvidia.com/gpu": "2", "nvidia.com/gpumem": "3k"})], "3000Mi 2 c0"),
        (vec![json!({"nvidia.com/gpumem": "100", "nvidia.com/gpumem-percentage": "50"})], "528Mi 1 c0"),
        (vec![json!({"nvidia.com/gpumem": "0", "nvidia.com/gpumem-percentage": "35"})], "14Gi 1 c0"),
        (vec![json!({"nvidia.com/gpucores": "100"})], "40Gi 1 c0"),
        (
            vec![
                json!({"nvidia.com/gpumem": "1024"}),
                json!({"nvidia.com/gpu": "0"}),
                json!({"aliyun.com/gpu-mem": "2"}),
            ],
            "3Gi 1 c0,c2",
        ),
    ] {
        assert_eq!(budget(&pod(json!({}), &limits), &[]), expected);
    }
    for (resource, flag, expected) in [
        ("nvidia.com/gpu", "--gpu-size=4Gi", "4Gi 2 c0"),
        ("nvidia.com/gpu.shared", "--gpu-size=4Gi", "4Gi 1 c0"),
        ("aliyun.com/gpu-mem", "--aliyun-unit=512Mi", "1Gi 1 c0"),
    ] {
        assert_eq!(budget(&pod(json!({}), &[json!({resource: "2"})]), &[flag]), expected);
    }
}

#[test]
fn annotations_do_too() {
    let [request, limit] =
        ["request", "limit"].map(|bound| format!("nvidia.com/container.c1.gpu-memory.{bound}"));
    for (annotations, expected) in [
        (json!({"gpu-memory": "2000"}), "2000Mi 1 c0"),
        (
            json!({"gpu-fraction": "0.33", "gpu-fraction-num-devices": "2", "gpu-fraction-container-name": "c1"}),
            "13Gi 2 c1",
        ),
        (json!({request: "4Gi", limit: "4096Mi"}), "4Gi 1 c1"),
    ] {
        let mut pod = pod(annotations, &[json!({}), json!({})]);
        pod["spec"]["schedulerName"] = "runai-scheduler".into();
        assert_eq!(budget(&pod, &[]), expected);
    }
}

#[test]
fn bursts_shares_of_compute_and_priorities_become_terms() {
    let terms = |pod: &Value| {
        let annotations = &translated(pod, &[]).unwrap()["metadata"]["annotations"];
        [Key::Memory, Key::MemoryLimit, Key::ComputeWeight, Key::Priority]
            .map(|key| annotations[key.annotation()].as_str().unwrap_or("-"))
            .join(" ")
    };
    let with = |mut pod: Value, name, value| {
        pod["spec"]["containers"][0]["env"] = json!([{"name": name, "value": value}]);
        pod
    };
    let quarter = || pod(json!({"gpu-fraction": "0.25"}), &[json!({})]);
    let sizes = json!({"nvidia.com/container.c0.gpu-memory.request": "4Gi", "nvidia.com/container.c0.gpu-memory.limit": "8Gi"});
    let part = json!({"gpu-memory": "1024", "kai.scheduler/container.c0.gpu-memory.portion.limit": "0.5"});
    let hami = |priority| json!({"nvidia.com/gpumem": "1024", "nvidia.com/gpucores": "30", "nvidia.com/priority": priority});
    for (pod, expected) in [
        (pod(sizes, &[json!({}), json!({"nvidia.com/gpumem": "1024"})]), "5Gi 9Gi - -"),
        (pod(part, &[json!({})]), "1Gi 20Gi - -"),
        (pod(json!({"nvidia.com/container.c0.gpu-memory.limit": "8Gi"}), &[json!({})]), "8Gi - - -"),
        (with(quarter(), "RUNAI_GPU_MEMORY_LIMIT", "0.8"), "10Gi 32Gi - -"),
        (with(quarter(), "RUNAI_GPU_MEMORY_LIMIT", "12Gi"), "10Gi 12Gi - -"),
        (pod(json!({}), &[hami("1")]), "1Gi - 30 -"),
        (pod(json!({}), &[hami("0"), hami("1")]), "2Gi - 60 high"),
        (pod(json!({"gpuslice.io/priority": "low"}), &[hami("0")]), "1Gi - 30 low"),
        (with(pod(json!({}), &[hami("1")]), "GPU_CORE_UTILIZATION_POLICY", "disable"), "1Gi - - -"),
    ] {
        assert_eq!(terms(&pod), expected);
    }
    let capped = with(pod(json!({}), &[hami("1")]), "GPU_CORE_UTILIZATION_POLICY", "FORCE");
    assert!(
        translated(&capped, &[]).unwrap_err().starts_with("GPU_CORE_UTILIZATION_POLICY cannot be translated")
    );
}

#[test]
fn an_init_container_is_not_added_to_the_app() {
    let mut pod = pod(json!({}), &[json!({"nvidia.com/gpu": "1"})]);
    pod["spec"]["initContainers"] =
        json!([{"name": "warm", "resources": {"limits": {"nvidia.com/gpu": "1"}}}]);
    assert_eq!(budget(&pod, &[]), "40Gi 1 warm,c0");
}

#[test]
fn a_part_needs_cards_of_one_size_or_the_operators_figure() {
    let mut pod = pod(json!({"gpu-fraction": "0.2"}), &[json!({})]);
    pod["spec"]["nodeSelector"] = json!({});
    assert!(translated(&pod, &[]).unwrap_err().contains("from 15360 MiB to 40960 MiB"));
    assert_eq!(budget(&pod, &["--card-size=10Gi"]), "2Gi 1 c0");
    pod["metadata"]["annotations"]["nvidia.com/use-gputype"] = "t4".into();
    assert_eq!(budget(&pod, &["--card-size=10Gi"]), "3Gi 1 c0");
}

#[test]
fn hamis_wishes_and_aliyuns_variables_are_kept() {
    let wishes = json!({"nvidia.com/nouse-gputype": "T4", "nvidia.com/nouse-gpuuuid": "GPU-1", "hami.io/gpu-scheduler-policy": "binpack"});
    let limits = ["1", "3"].map(|units| json!({"aliyun.com/gpu-mem": units}));
    let patched = translated(&pod(wishes, &limits), &[]).unwrap();
    let ours = [Key::AvoidCardModels, Key::Placement]
        .map(|key| &patched["metadata"]["annotations"][key.annotation()]);
    assert_eq!(ours, ["T4,GPU-1", "pack"]);
    assert_eq!([0, 1].map(|index| &patched["spec"]["containers"][0]["env"][index]["value"]), ["1", "4"]);
}

#[test]
fn what_cannot_be_honoured_is_refused_by_name() {
    let card = || json!({"nvidia.com/gpu": "1"});
    let burst = json!({"nvidia.com/container.c0.gpu-memory.request": "4G", "nvidia.com/container.c0.gpu-memory.limit": "2G"});
    let wide = json!({"gpu-memory": "2000", "gpu-fraction-num-devices": "2", "nvidia.com/container.c0.gpu-memory.limit": "8G"});
    let policies =
        json!({"hami.io/node-scheduler-policy": "binpack", "hami.io/gpu-scheduler-policy": "spread"});
    for (annotations, limits, name) in [
        (json!({}), vec![json!({"nvidia.com/gpucores": "101"})], "nvidia.com/gpucores"),
        (
            json!({}),
            vec![json!({"nvidia.com/gpucores": "100", "nvidia.com/gpumem": "1k"})],
            "nvidia.com/gpucores",
        ),
        (json!({}), vec![json!({"nvidia.com/gpu": "1", "nvidia.com/priority": "2"})], "nvidia.com/priority"),
        (json!({}), vec![json!({"nvidia.com/gpumem-percentage": "101"})], "nvidia.com/gpumem-percentage"),
        (json!({}), vec![json!({"nvidia.com/gpu.shared": "1"})], "nvidia.com/gpu.shared"),
        (json!({}), vec![json!({"nvidia.com/mig-1g.5gb": "1"})], "nvidia.com/mig-1g.5gb"),
        (json!({}), vec![card(), card()], "nvidia.com/gpu"),
        (
            json!({}),
            vec![
                json!({"aliyun.com/gpu-mem": "1"}),
                json!({"nvidia.com/gpu": "2", "nvidia.com/gpumem": "1k"}),
            ],
            "nvidia.com/gpumem",
        ),
        (json!({"gpu-memory": "2Gi"}), vec![json!({})], "gpu-memory"),
        (json!({"gpu-fraction": "NaN"}), vec![json!({})], "gpu-fraction"),
        (json!({"gpu-fraction": "0.5", "gpu-fraction-container-name": "x"}), vec![json!({})], "gpu-fraction"),
        (json!({"gpu-fraction": "0.5"}), vec![card()], "nvidia.com/gpu"),
        (burst, vec![json!({})], "nvidia.com/container.c0.gpu-memory.limit"),
        (wide, vec![json!({})], "nvidia.com/container.c0.gpu-memory.limit"),
        (policies, vec![card()], "hami.io/gpu-scheduler-policy"),
        (json!({"nvidia.com/vgpu-mode": "mig"}), vec![card()], "nvidia.com/vgpu-mode"),
    ] {
        let message = translated(&pod(annotations, &limits), &[]).unwrap_err();
        assert!(message.starts_with(&format!("{name} cannot be translated")), "{message}");
    }
}
