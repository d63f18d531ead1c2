//! The few fields of a pod that decisions depend on. Changes are made to the pod's JSON, never to
//! these, so that fields which this build does not know are kept.

use std::collections::BTreeMap;

use gpuslice_api::names::{ANNOTATION_PREFIX, SLICES_RESOURCE};
use gpuslice_api::{Settings, SettingsError};
use serde::Deserialize;

use crate::count;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Pod {
    pub metadata: Metadata,
    pub spec: Spec,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Metadata {
    pub uid: String,
    pub annotations: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Spec {
    pub init_containers: Vec<Container>,
    pub containers: Vec<Container>,
    pub volumes: Vec<Volume>,
    pub resources: Resources,
    pub node_name: String,
    pub node_selector: BTreeMap<String, String>,
    pub scheduler_name: String,
    pub runtime_class_name: Option<String>,
    pub host_network: bool,
    #[serde(rename = "hostIPC")]
    pub host_ipc: bool,
    #[serde(rename = "hostPID")]
    pub host_pid: bool,
    pub priority: i32,
    pub preemption_policy: Option<String>,
    pub security_context: SecurityContext,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SecurityContext {
    pub run_as_user: Option<i64>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Container {
    pub name: String,
    pub command: Vec<String>,
    pub args: Vec<String>,
    pub restart_policy: Option<String>,
    pub env: Vec<Variable>,
    pub ports: Vec<Port>,
    pub resources: Resources,
    pub volume_mounts: Vec<Mount>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Variable {
    pub name: String,
    pub value: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Port {
    pub container_port: i64,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Resources {
    pub requests: BTreeMap<String, String>,
    pub limits: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Mount {
    pub name: String,
    pub mount_path: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Volume {
    pub name: String,
    pub empty_dir: Option<serde::de::IgnoredAny>,
}

impl Metadata {
    /// The annotations that are ours, in order of name.
    pub fn ours(&self) -> impl Iterator<Item = (&str, &str)> {
        let annotations = self.annotations.iter().map(|(name, value)| (name.as_str(), value.as_str()));
        annotations.filter(|(name, _)| name.starts_with(ANNOTATION_PREFIX))
    }

    /// What they say. `None` means that there are none.
    pub fn settings(&self) -> Result<Option<Settings>, SettingsError> {
        Settings::from_annotations(self.ours())
    }
}

impl Spec {
    /// Every container, in the order in which the kubelet allocates their devices.
    pub fn all_containers(&self) -> impl Iterator<Item = &Container> {
        self.init_containers.iter().chain(&self.containers)
    }
}

impl Container {
    /// For an init container, whether it runs beside the app and not before it.
    pub fn is_native_sidecar(&self) -> bool {
        self.restart_policy.as_deref() == Some("Always")
    }

    /// The slices that it asks for. The API server sees to it that a request equals the limit.
    pub fn slices(&self) -> u64 {
        self.resources.limits.get(SLICES_RESOURCE).and_then(|amount| count::parse(amount)).unwrap_or(0)
    }
}

impl Resources {
    /// Each limit and request that is not zero.
    pub fn amounts(&self) -> impl Iterator<Item = (&String, &String)> {
        self.limits.iter().chain(&self.requests).filter(|(_, amount)| *amount != "0")
    }
}
