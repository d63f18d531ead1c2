//! What is really in use, from the node plugins' metrics, which the API server passes on.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::Context;
use axum::http::Request;
use futures_util::{StreamExt, stream};
use gpuslice_api::{Bytes, CardUuid};
use k8s_openapi::api::core::v1::Pod;
use kube::api::ListParams;
use kube::{Api, Client, ResourceExt};
use tokio::time::timeout;

const PLUGINS: &str = "app.kubernetes.io/name=gpuslice,app.kubernetes.io/component=node";
const AT_ONCE: usize = 32;
const PATIENCE: Duration = Duration::from_secs(5);

pub struct Usage(HashMap<(CardUuid, Figure), Bytes>);

/// What is known of a card.
#[derive(PartialEq, Eq, Hash)]
pub enum Figure {
    Used,
    Lent,
    Borrowed,
    /// What the pod NAMESPACE/NAME uses.
    Pod(String),
}

impl Usage {
    /// What cannot be read is left out, and the first cause is told.
    pub async fn read(client: &Client) -> Self {
        let plugins = Api::<Pod>::all(client.clone()).list(&ListParams::default().labels(PLUGINS)).await;
        let pages: Vec<_> = match plugins {
            Ok(plugins) => {
                stream::iter(&plugins)
                    .map(|pod| scrape(client, pod))
                    .buffer_unordered(AT_ONCE)
                    .collect()
                    .await
            }
            Err(error) => vec![Err(error.into())],
        };
        if let Some(Err(error)) = pages.iter().find(|page| page.is_err()) {
            eprintln!("gpuslice: some use is unknown: {error:#}");
        }
        Self(pages.iter().flatten().flat_map(|page| Self::parse(page).0).collect())
    }

    pub fn parse(page: &str) -> Self {
        Self(page.lines().filter_map(sample).collect())
    }

    pub fn of(&self, card: CardUuid, figure: Figure) -> Option<Bytes> {
        self.0.get(&(card, figure)).copied()
    }
}

async fn scrape(client: &Client, plugin: &Pod) -> anyhow::Result<String> {
    let ports = plugin
        .spec
        .iter()
        .flat_map(|spec| &spec.containers)
        .flat_map(|container| container.ports.iter().flatten());
    let port = ports.map(|port| port.container_port).next().context("a plugin has no port")?;
    let (namespace, name) = (plugin.namespace().unwrap_or_default(), plugin.name_any());
    let request = Request::get(format!("/api/v1/namespaces/{namespace}/pods/{name}:{port}/proxy/metrics"))
        .body(Vec::new())?;
    let page = timeout(PATIENCE, client.request_text(request)).await;
    page.map_err(anyhow::Error::from).and_then(|page| Ok(page?)).with_context(|| format!("cannot ask {name}"))
}

/// Our labels are UUIDs and Kubernetes' names, so none has a quote, a comma or a brace.
fn sample(line: &str) -> Option<((CardUuid, Figure), Bytes)> {
    let (name, rest) = line.split_once('{')?;
    let (labels, value) = rest.split_once("} ")?;
    let label = |wanted| {
        labels
            .split(',')
            .find_map(|pair| pair.strip_prefix(wanted))
            .map(|value: &str| value.trim_matches('"'))
    };
    let figure = match name {
        "gpuslice_card_used_bytes" => Figure::Used,
        "gpuslice_card_lent_bytes" => Figure::Lent,
        "gpuslice_card_borrowed_bytes" => Figure::Borrowed,
        "gpuslice_pod_used_bytes" => Figure::Pod(format!("{}/{}", label("namespace=")?, label("pod=")?)),
        _ => return None,
    };
    Some(((label("card=")?.parse().ok()?, figure), Bytes::new(value.parse::<f64>().ok()? as u64)))
}
