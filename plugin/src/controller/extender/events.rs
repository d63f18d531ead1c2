//! The extender's events on pods.

use std::time::SystemTime;

use k8s_openapi::api::events::v1::Event;
use kube::api::{ApiResource, DynamicObject, PostParams};
use kube::{Api, Client};
use serde_json::json;

use super::tenant::PodName;

pub async fn warn(client: &Client, pod: &PodName, reason: &str, note: &str) -> anyhow::Result<()> {
    let resource = ApiResource::erase::<Event>(&());
    let mut event = DynamicObject::new("", &resource).data(json!({
        "eventTime": timestamp(),
        "type": "Warning",
        "reason": reason,
        "action": "Scheduling",
        "note": note,
        "regarding": {"apiVersion": "v1", "kind": "Pod", "namespace": pod.namespace, "name": pod.name, "uid": pod.uid},
        "reportingController": "gpuslice.io/extender",
        "reportingInstance": "gpuslice-controller",
    }));
    event.metadata.generate_name = Some(format!("{}-", pod.uid));
    Api::namespaced_with(client.clone(), &pod.namespace, &resource)
        .create(&PostParams::default(), &event)
        .await?;
    Ok(())
}

pub fn timestamp() -> String {
    humantime::format_rfc3339_micros(SystemTime::now()).to_string()
}
