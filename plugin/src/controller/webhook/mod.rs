//! The admission webhooks.
//!
//! [`mutation`] reads a pod and decides what it gets, or why it is refused. [`inject`] applies the mutation, and
//! [`admission`] answers the API server. What depends on the pod's [`surroundings`] comes before and after: the
//! namespace's [`policy`], and the [`fit`] to its LimitRanges. A webhook of its own may first [`translate`] a pod
//! that was written for another tool. A pod's [`terms`] are checked when it is created, and at each edit.

mod admission;
mod amount;
mod containers;
mod copy;
mod edit;
mod fit;
#[cfg(test)]
mod golden;
mod inject;
mod mutation;
mod policy;
mod preload;
mod refusal;
mod scheduler;
mod stock;
mod surroundings;
mod terms;
mod translate;

use gpuslice_api::{Bytes, parse_size};
use serde_json::{Map, Value};

pub use self::admission::routes;
pub use self::surroundings::Surroundings;

/// What the operator chose for every annotated pod.
#[derive(clap::Args)]
pub struct Injection {
    /// The size of one slice; the node plugin must be given the same
    #[arg(long, value_parser = parse_size, default_value = "256Mi")]
    pub slice_size: Bytes,
    /// The image of the sidecar
    #[arg(long)]
    image: String,
    /// Its pull policy
    #[arg(long, default_value = "IfNotPresent")]
    image_pull_policy: String,
    /// A Secret, in each pod's own namespace, to pull it with; may be repeated
    #[arg(long)]
    image_pull_secret: Vec<String>,
    /// The sidecar's requests and limits, as JSON
    #[arg(long, value_parser = json_object, default_value = "{}")]
    sidecar_resources: Map<String, Value>,
    /// The same in a pod that runs the engine
    #[arg(long, value_parser = json_object, default_value = "{}")]
    engine_resources: Map<String, Value>,
    /// The port on which each sidecar serves /metrics
    #[arg(long, default_value_t = 19477)]
    metrics_port: u16,
    /// Name that port in prometheus.io annotations, on pods that have none
    #[arg(long)]
    scrape_annotations: bool,
    /// A toleration for pods with cards, as JSON; may be repeated
    #[arg(long, value_parser = json_object)]
    toleration: Vec<Map<String, Value>>,
    /// The RuntimeClass for pods with cards that name none
    #[arg(long)]
    runtime_class: Option<String>,
    /// Another scheduler that calls the extender; may be repeated
    #[arg(long)]
    extender_scheduler: Vec<String>,
    /// Another scheduler that only serves nodes with one card; may be repeated
    #[arg(long)]
    single_card_scheduler: Vec<String>,
    #[command(flatten)]
    defaults: policy::Defaults,
    #[command(flatten)]
    translation: translate::Translation,
}

fn json_object(text: &str) -> serde_json::Result<Map<String, Value>> {
    serde_json::from_str(text)
}
