//! Checks of the settings that may change while a pod runs.

use gpuslice_api::{Bytes, Key, Settings, Terms};

use super::amount::Compute;
use super::containers::FOLLOWS_EDITS;
use super::mutation::{SIDECAR, choose};
use super::refusal::Refusal;
use super::stock::{self, Stock};
use crate::controller::pod::{Pod, Resources, Spec};

/// Refuses an edit of any setting but the terms, and of those on a pod that would not follow it.
pub fn check_edit(old: &Pod, new: &Pod) -> Result<(), Refusal> {
    let sidecar = old.spec.init_containers.iter().find(|container| container.name == SIDECAR);
    let differs =
        |(_, name): &(Key, String)| old.metadata.annotations.get(name) != new.metadata.annotations.get(name);
    for (key, name) in Key::ALL.into_iter().map(|key| (key, key.annotation())).filter(differs) {
        let Some(sidecar) = sidecar.filter(|_| Terms::KEYS.contains(&key)) else {
            return Err(Refusal::Changed(name));
        };
        if sidecar.env.iter().all(|variable| variable.name != FOLLOWS_EDITS) {
            return Err(Refusal::Outdated(name));
        }
    }
    Ok(())
}

/// Refuses a limit above every card that the pod may get. While none is up, a node of any size may yet come.
pub fn check_size(settings: &Settings, spec: &Spec, nodes: &[&Stock]) -> Result<(), Refusal> {
    let Some(limit) = settings.terms.memory_limit else { return Ok(()) };
    let sizes = stock::sizes(nodes, spec, &settings.placement);
    if sizes.clone().any(|size| size >= limit) {
        return Ok(());
    }
    sizes.max().map_or(Ok(()), |largest| Err(Refusal::AboveCards { limit, largest }))
}

/// One for each limit on host memory that cannot hold what the pod may borrow. The pod then borrows less.
pub fn warnings(settings: &Settings, spec: &Spec) -> Vec<String> {
    // A park moves all of a process, and not only what it has borrowed.
    let borrowed = settings.terms.memory_limit.filter(|limit| *limit > settings.memory).unwrap_or_default();
    let mut users = choose(spec, settings.containers.as_deref()).unwrap_or_default();
    users.extend(settings.engine.is_some().then(|| SIDECAR.into()));
    let containers = spec.all_containers().filter(|container| users.contains(&container.name));
    let limits =
        containers.map(|container| (format!("container {:?}", container.name), &container.resources));
    let warning = |(owner, resources): (String, &Resources)| {
        let limit = Bytes::new(Compute::Memory.parse(resources.limits.get(Compute::Memory.name())?)?);
        (!limit.is_zero() && limit <= borrowed).then(|| {
            format!(
                "gpuslice.io/memory-limit: {owner} may use {limit} of host memory, too little to swap out the \
                 {borrowed} that it may use, so it cannot borrow up to that; add {} to its memory limit",
                borrowed.quantity()
            )
        })
    };
    limits.chain([("the pod".into(), &spec.resources)]).filter_map(warning).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::super::golden::injection;
    use super::super::inject::inject;
    use super::*;

    fn read(pod: &Value) -> Pod {
        serde_json::from_value(pod.clone()).unwrap()
    }

    fn borrower(limit: &str, spec: Value) -> (Settings, Spec) {
        let annotations = json!({"gpuslice.io/memory": "1Gi", "gpuslice.io/memory-limit": limit});
        let pod = read(&json!({"metadata": {"annotations": annotations}, "spec": spec}));
        (pod.metadata.settings().unwrap().unwrap(), pod.spec)
    }

    #[test]
    fn only_the_terms_may_be_edited_and_only_where_the_sidecar_follows_them() {
        let edit = |old: &Value, name: &str| {
            let mut new = old.clone();
            new["metadata"]["annotations"][name] = "edited".into();
            check_edit(&read(old), &read(&new))
        };
        for engine in ["true", "false"] {
            let annotations = json!({"gpuslice.io/memory": "1Gi", "gpuslice.io/engine": engine});
            let plain =
                json!({"metadata": {"annotations": annotations}, "spec": {"containers": [{"name": "app"}]}});
            let admitted = inject(&plain, &injection()).unwrap();
            let mut released = admitted.clone();
            released["spec"]["initContainers"][0]["env"] = json!([]);
            for key in Key::ALL {
                let outcomes = [&admitted, &released, &plain].map(|pod| edit(pod, &key.annotation()));
                match outcomes {
                    [Ok(()), Err(Refusal::Outdated(_)), Err(Refusal::Changed(_))]
                        if Terms::KEYS.contains(&key) => {}
                    [Err(Refusal::Changed(_)), Err(_), Err(_)] if !Terms::KEYS.contains(&key) => {}
                    other => panic!("{key:?}: {other:?}"),
                }
            }
        }
    }

    #[test]
    fn a_limit_is_refused_if_cards_are_up_for_the_pod_and_all_are_smaller() {
        let nodes = [Stock::with_card("T4", 15), Stock::with_card("A100", 40)];
        let largest = |limit, spec| {
            let (settings, spec) = borrower(limit, spec);
            let refusal = check_size(&settings, &spec, &nodes.each_ref()).err()?.to_string();
            refusal.rsplit(' ').next().map(String::from)
        };
        assert_eq!([largest("40Gi", json!({})), largest("41Gi", json!({}))], [None, Some("40Gi".into())]);
        assert_eq!(largest("16Gi", json!({"nodeSelector": {"pool": "T4"}})), Some("15Gi".into()));
        assert_eq!(largest("16Gi", json!({"nodeName": "T4"})), Some("15Gi".into()));
        assert_eq!(largest("80Gi", json!({"nodeSelector": {"pool": "H100"}})), None);
    }

    #[test]
    fn each_host_limit_with_no_room_to_swap_gets_a_warning() {
        let container = |name, limit| json!({"name": name, "resources": {"limits": {"memory": limit}}});
        let containers = [
            container("tight", "4Gi"),
            container("roomy", "6Gi"),
            container("istio-proxy", "1Gi"),
            json!({"name": "free"}),
        ];
        let spec = json!({"containers": containers, "resources": {"limits": {"memory": "3G"}}});
        let told = |limit| {
            let (settings, spec) = borrower(limit, spec.clone());
            warnings(&settings, &spec)
        };
        let [container, pod] = &told("5Gi")[..] else { panic!("{:?}", told("5Gi")) };
        assert!(
            container.contains("\"tight\" may use 4096 MiB")
                && container.ends_with("add 5Gi to its memory limit")
        );
        assert!(pod.contains("the pod may use") && told("1Gi").is_empty());
    }
}
