//! Fits the containers that we add to the namespace's LimitRanges, and the pod's own resources to them.

use gpuslice_api::Key;
use k8s_openapi::api::core::v1::LimitRangeItem;
use serde_json::Value;

use super::amount::{Compute, number};
use super::edit::field;
use super::mutation::{PRELOAD, SIDECAR, STAGE};
use crate::controller::pod::Pod;

/// `patched` is what has become of `pod`. Containers that it had already are left as they are.
pub fn fit(patched: &mut Value, pod: &Pod, ranges: &[LimitRangeItem]) {
    let is_new = |container: &&mut Value| {
        let is_ours = [SIDECAR, STAGE, PRELOAD].iter().any(|name| container["name"] == *name);
        is_ours && pod.spec.init_containers.iter().all(|old| container["name"] != old.name)
    };
    for (compute, key) in Compute::ALL.into_iter().zip([Key::EngineCpu, Key::EngineMemory]) {
        // The sidecar runs beside all others, and our other two each run alone beside it.
        let (mut beside, mut alone) = ([0; 2], [0; 2]);
        let init = patched.pointer_mut("/spec/initContainers").and_then(Value::as_array_mut);
        for container in init.into_iter().flatten().filter(is_new) {
            let is_sidecar = container["name"] == SIDECAR;
            // The API server's refusal tells more than a figure that is silently not the one asked for.
            if !(is_sidecar && pod.metadata.annotations.contains_key(&key.annotation())) {
                ranges
                    .iter()
                    .filter(|range| range.type_ == "Container")
                    .for_each(|range| clamp(container, compute, range));
            }
            let [request, limit] = BOUNDS.map(|bound| read(container, bound, compute));
            let amounts = [request.or(limit), limit.or(request)].map(Option::unwrap_or_default);
            *if is_sidecar { &mut beside } else { &mut alone } = amounts;
        }
        let spec = field(patched, "spec");
        for (index, bound) in BOUNDS.into_iter().enumerate() {
            if let Some(own) = read(spec, bound, compute) {
                write(spec, bound, compute, own.max(alone[index]).saturating_add(beside[index]));
            }
        }
    }
}

const BOUNDS: [&str; 2] = ["requests", "limits"];

fn clamp(container: &mut Value, compute: Compute, range: &LimitRangeItem) {
    let [least, most, default, ratio] =
        [&range.min, &range.max, &range.default, &range.max_limit_request_ratio]
            .map(|amounts| Some(&*amounts.as_ref()?.get(compute.name())?.0));
    let [least, most, default] = [least, most, default].map(|text| compute.parse(text?));
    let within = |amount: u64| amount.max(least.unwrap_or(0)).min(most.unwrap_or(u64::MAX));
    let [request, limit] = BOUNDS.map(|bound| read(container, bound, compute).map(within));
    // Left to the API server, the default limit might be below our request.
    let limit = limit.or(default.map(|default| within(default.max(request.unwrap_or(0)))));
    let ratio = ratio.and_then(number).filter(|ratio| *ratio >= 1.0);
    let limit = limit.or(request.filter(|_| ratio.is_some()));
    let floor = limit.zip(ratio).map(|(limit, ratio)| (limit as f64 / ratio).ceil() as u64);
    for (bound, amount) in
        BOUNDS.into_iter().zip([request.map(|request| request.max(floor.unwrap_or(0))), limit])
    {
        amount.into_iter().for_each(|amount| write(container, bound, compute, amount));
    }
}

fn read(owner: &Value, bound: &str, compute: Compute) -> Option<u64> {
    match &owner["resources"][bound][compute.name()] {
        Value::String(text) => compute.parse(text),
        other => compute.parse(&other.as_number()?.to_string()),
    }
}

fn write(owner: &mut Value, bound: &str, compute: Compute, amount: u64) {
    if read(owner, bound, compute) != Some(amount) {
        *field(field(field(owner, "resources"), bound), compute.name()) = compute.format(amount).into();
    }
}

#[cfg(test)]
mod tests {
    use serde::Deserialize;
    use serde_json::json;

    use super::super::golden::injection;
    use super::super::inject::inject;
    use super::*;

    /// The spec of a pod with the engine on, whose sidecar requests 1 CPU and has 4Gi.
    fn fitted(resources: Value, range: Value) -> Value {
        let annotations = json!({"gpuslice.io/memory": "1Gi", "gpuslice.io/engine": "true"});
        let spec = json!({"containers": [{"name": "app"}], "resources": resources});
        let ranges = [serde_json::from_value(range).unwrap()];
        let pass = |pod: &Value| {
            let mut patched = inject(pod, &injection()).unwrap();
            fit(&mut patched, &Pod::deserialize(pod).unwrap(), &ranges);
            patched
        };
        let patched = pass(&json!({"metadata": {"annotations": annotations}, "spec": spec}));
        assert_eq!(pass(&patched), patched);
        patched["spec"].clone()
    }

    #[test]
    fn the_sidecar_is_brought_within_a_limit_range() {
        for (mut range, name, expected) in [
            (json!({"max": {"memory": "2Gi"}}), "memory", ["2Gi", "2Gi"]),
            (json!({"min": {"memory": "5Gi"}}), "memory", ["5Gi", "5Gi"]),
            (json!({"default": {"cpu": "500m"}}), "cpu", ["1", "1000m"]),
            (
                json!({"default": {"cpu": "4"}, "maxLimitRequestRatio": {"cpu": "2"}}),
                "cpu",
                ["2000m", "4000m"],
            ),
        ] {
            range["type"] = "Container".into();
            let resources = &fitted(json!({}), range)["initContainers"][0]["resources"];
            assert_eq!(BOUNDS.map(|bound| &resources[bound][name]), expected);
        }
    }

    #[test]
    fn a_pods_own_resources_grow_by_the_sidecars_once() {
        let own = json!({"requests": {"cpu": "500m"}, "limits": {"cpu": "500m", "memory": "1Gi"}});
        let grown = json!({"requests": {"cpu": "1500m"}, "limits": {"cpu": "1500m", "memory": "5Gi"}});
        assert_eq!(fitted(own, json!({"type": "Pod", "max": {"memory": "1Gi"}}))["resources"], grown);
    }
}
