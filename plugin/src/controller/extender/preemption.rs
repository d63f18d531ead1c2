//! Evicts pods to make room on cards, where the scheduler, which sees only a node's total, cannot.

use std::time::{Duration, Instant};

use anyhow::Context;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use kube::api::{DeleteParams, EvictParams, ListParams, Preconditions};
use kube::{Api, Client};
use tokio::time::{sleep, timeout};

use super::Extender;
use super::events::warn;
use super::leader::Holder;
use super::rooms::Claim;
use super::tenant::PodName;
use super::victims::{self, Choice, Disruptions};
use crate::complaint::Complaint;

/// Also how long the scheduler gets to name all the nodes for one pod, which it does in two calls.
const PERIOD: Duration = Duration::from_millis(250);
const TIMEOUT: Duration = Duration::from_secs(20);

/// Serves one pod in each period, the most important first.
pub async fn serve(extender: &Extender) {
    let mut complaint = Complaint::default();
    loop {
        sleep(PERIOD).await;
        let Some(uid) = next(extender) else { continue };
        let outcome = timeout(TIMEOUT, make_room(extender, &uid)).await;
        match outcome.context("the API server did not answer").flatten() {
            Ok(()) => complaint.clear(),
            Err(error) => {
                extender.cluster().release(&uid);
                complaint.raise(format!("cannot preempt: {error:#}"));
            }
        }
    }
}

fn next(extender: &Extender) -> Option<String> {
    let cluster = extender.cluster();
    let due = cluster.hopes.iter().filter(|(_, hope)| hope.since.elapsed() >= PERIOD);
    let (uid, _) = due.min_by_key(|(_, hope)| (std::cmp::Reverse(hope.claim.tenant.priority), hope.since))?;
    (extender.leader.last_seen() == Holder::Us && cluster.is_whole()).then(|| uid.clone())
}

async fn make_room(extender: &Extender, uid: &str) -> anyhow::Result<()> {
    let budgets = budgets(&extender.client).await.context("cannot list the disruption budgets")?;
    let Some((pod, Choice { node, victims, .. })) = decide(extender, uid, &budgets) else { return Ok(()) };
    for victim in &victims {
        let PodName { namespace, name, uid } = &victim.id;
        let preconditions = Some(Preconditions { uid: Some(uid.clone()), resource_version: None });
        let delete_options = Some(DeleteParams { preconditions, ..DeleteParams::default() });
        let pods = Api::<Pod>::namespaced(extender.client.clone(), namespace);
        match pods.evict(name, &EvictParams { delete_options, ..EvictParams::default() }).await {
            Err(kube::Error::Api(status)) if status.is_not_found() => continue,
            result => drop(result.with_context(|| format!("cannot evict {namespace}/{name}"))?),
        }
        extender.cluster().evicted(&node, uid);
        tracing::info!("evicted {namespace}/{name} from {node} for {}/{}", pod.namespace, pod.name);
        // By UID, as the scheduler does: the victim's owner may not be allowed to see the other's name.
        let note = format!("Evicted to make room on its card for the pod {}, of a higher priority.", pod.uid);
        drop(warn(&extender.client, &victim.id, "Preempted", &note).await);
    }
    Ok(())
}

/// The room is kept from before the first eviction, so that a victim's replacement cannot take it.
fn decide(extender: &Extender, uid: &str, budgets: &[Disruptions]) -> Option<(PodName, Choice)> {
    let mut cluster = extender.cluster();
    let hope = cluster.hopes.remove(uid)?;
    let choice = victims::choose(&cluster, &hope, budgets)?;
    let pod = hope.claim.tenant.id.clone();
    cluster.keep(&choice.node, Claim { plan: Some(choice.plan.clone()), ..hope.claim }, Instant::now());
    Some((pod, choice))
}

async fn budgets(client: &Client) -> kube::Result<Vec<Disruptions>> {
    let all = Api::<PodDisruptionBudget>::all(client.clone()).list(&ListParams::default()).await?;
    let read = |budget: PodDisruptionBudget| {
        let allowed = budget.status.and_then(|status| usize::try_from(status.disruptions_allowed).ok());
        let selector = budget.spec?.selector?.try_into().ok()?;
        Some(Disruptions { namespace: budget.metadata.namespace?, selector, allowed: allowed.unwrap_or(0) })
    };
    Ok(all.into_iter().filter_map(read).collect())
}
