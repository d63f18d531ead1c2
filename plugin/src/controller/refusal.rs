//! Why a pod is refused. The user reads these in `kubectl`'s output, or in their workload's events.

use gpuslice_api::SettingsError;

#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error(transparent)]
    Settings(#[from] SettingsError),
    #[error("this is not a pod: {0}")]
    Malformed(#[from] serde_json::Error),
    #[error(
        "gpuslice.io/cards: {0} cards were asked for, and a pod can have only one; write \"1\" or leave it out"
    )]
    ManyCards(usize),
    #[error("gpuslice.io/containers: the pod has no container {name:?}; it has {}", .known.join(", "))]
    UnknownContainer { name: String, known: Vec<String> },
    #[error(
        "gpuslice.io/containers: {0:?} is an ordinary init container, which cannot be chosen; \
         move its work into an app container or a native sidecar"
    )]
    InitContainer(String),
    #[error("the pod has only mesh proxies; name the containers to use in gpuslice.io/containers")]
    NoContainers,
    #[error("the {kind} name {name:?} is taken by what gpuslice adds to the pod; choose another")]
    ReservedName { kind: &'static str, name: String },
    #[error(
        "container {0:?} sets NVIDIA_VISIBLE_DEVICES, which would override the pod's grant; \
         remove it, and gpuslice will set it"
    )]
    VisibleDevices(String),
    #[error(
        "container {container:?} requests {resource}, and the gpuslice.io annotations decide what the pod gets; remove the request"
    )]
    Resource { container: String, resource: String },
    #[error(
        "container {container:?} mounts a volume at {path:?}, where gpuslice mounts its own files; mount it elsewhere"
    )]
    Mount { container: String, path: String },
    #[error(
        "container {container:?} uses port {port}, on which the sidecar serves metrics; change it, or the chart's sidecar.metricsPort"
    )]
    Port { container: String, port: u16 },
    #[error(
        "container {0:?} comes before the gpuslice sidecar, so it would miss the pod's grant; move it after"
    )]
    BeforeSidecar(String),
    #[error("the pod lacks what gpuslice adds at {0}; check whether a later admission webhook changed it")]
    Incomplete(String),
    #[error(
        "gpuslice.io annotations take effect when a pod is created; change the pod's template, or create it again"
    )]
    Changed,
}
