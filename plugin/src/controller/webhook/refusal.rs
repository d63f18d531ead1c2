//! Why a pod is refused. The user reads these in `kubectl`'s output, or in their workload's events.

use gpuslice_api::{Bytes, Key, Priority, Problem, SettingsError};

use crate::controller::extender::Overreach;

#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error(transparent)]
    Settings(#[from] SettingsError),
    #[error("the namespace's {name} is wrong: {cause}")]
    Policy { name: &'static str, cause: Problem },
    #[error("{}: the pod asks for {asked}, and the namespace's {name} allows at most {maximum} on a card", .key.annotation())]
    AboveMaximum { key: Key, asked: Bytes, name: &'static str, maximum: Bytes },
    #[error(
        "gpuslice.io/priority: the pod asks for {}, and its namespace allows at most {}; an operator can change \
         that with the namespace's annotation gpuslice.io/max-priority", .asked.name(), .maximum.name()
    )]
    AbovePriority { asked: Priority, maximum: Priority },
    #[error(
        "gpuslice.io/memory-limit: {limit} is more than the largest card that the pod may get, which offers \
         {largest}; write at most {}", .largest.quantity()
    )]
    AboveCards { limit: Bytes, largest: Bytes },
    #[error("gpuslice.io/memory-limit: {0}")]
    Overreach(#[from] Overreach),
    #[error("{name} cannot be translated to gpuslice: {cause}")]
    Untranslatable { name: String, cause: String },
    #[error("this is not a pod: {0}")]
    Malformed(#[from] serde_json::Error),
    #[error(
        "the scheduler {0:?} does not know which card has room; remove schedulerName, or list it in the chart's \
         scheduler.others.callingExtender if it calls the gpuslice extender, or in scheduler.others.singleCard \
         if it only serves nodes with one card"
    )]
    Scheduler(String),
    #[error(
        "gpuslice.io/cards: only the gpuslice extender can choose {cards} cards, and {field} goes around it; \
         remove {field} (a nodeSelector can choose the node), or ask for one card"
    )]
    Unplanned { cards: usize, field: &'static str },
    #[error(
        "only the gpuslice extender can choose a card's model, and {0} goes around it; remove one of the two"
    )]
    Unchosen(&'static str),
    #[error(
        "container {container:?} requests {resource}, and the pod has no gpuslice.io/memory annotation, \
         so nothing would hold it to a budget; add the annotation and remove the request"
    )]
    Unannotated { container: String, resource: String },
    #[error(
        "the containers request {requested} gpuslice.io/slices, and the annotations imply {implied}; \
         request exactly that many, or none"
    )]
    Slices { requested: u64, implied: u64 },
    #[error("gpuslice.io/containers: the pod has no container {name:?}; it has {}", .known.join(", "))]
    UnknownContainer { name: String, known: Vec<String> },
    #[error(
        "gpuslice.io/containers: {0:?} is an ordinary init container, whose card the kubelet reports only \
         through an app container; name one of those too"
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
        "container {container:?} uses port {port}, on which the engine serves gRPC; set gpuslice.io/grpc-addr to another port, or to off"
    )]
    GrpcPort { container: String, port: u16 },
    #[error(
        "container {0:?} comes before the gpuslice sidecar, so it would miss the pod's grant; move it after"
    )]
    BeforeSidecar(String),
    #[error("the pod lacks what gpuslice adds at {0}; check whether a later admission webhook changed it")]
    Incomplete(String),
    #[error(
        "{0} can only take effect when a pod is created; change the pod's template, or create it again. \
         A pod with a budget takes edits of memory-limit, lend, max-pause, priority and compute-weight"
    )]
    Changed(String),
    #[error("{0}: the pod was created under an earlier gpuslice, and cannot follow an edit; create it again")]
    Outdated(String),
}
