//! `kubectl gpuslice`: every card of the cluster with its pods, and why each Pending pod waits.

mod table;
mod usage;

use std::collections::HashMap;
use std::io::Write;

use anyhow::Context;
use gpuslice_api::{Bytes, CardUuid};
use k8s_openapi::api::core::v1::Node;
use kube::api::{ListParams, ObjectMeta};
use kube::config::KubeConfigOptions;
use kube::{Api, Client, Config};
use serde::Serialize;

use self::usage::{Figure, Usage};
use super::answers;
use super::card::Lack;
use super::rooms::{Claims, Rooms};
use super::summary::{ApiPod, PodSummary, UNFINISHED, pod_resource};
use crate::records::NodeRecord;

const PAGE: u32 = 500;

/// Show each card with its pods, and why each Pending pod waits
#[derive(clap::Parser)]
#[command(name = "kubectl-gpuslice", version)]
pub struct Options {
    /// Print JSON, with sizes in bytes
    #[arg(long)]
    json: bool,
    /// The kubeconfig's context to use, in place of the current one
    #[arg(long)]
    context: Option<String>,
}

#[derive(Default, Serialize)]
struct Overview {
    cards: Vec<Card>,
    pending: Vec<Pending>,
}

#[derive(Serialize)]
struct Card {
    node: String,
    uuid: CardUuid,
    model: String,
    offered: Bytes,
    promised: Bytes,
    /// Unknown if the node's plugin could not be asked.
    used: Option<Bytes>,
    /// The sum of its pods' limits.
    limits: Bytes,
    /// The part of its pods' budgets that is open to borrowers. Unknown as `used` is.
    lent: Option<Bytes>,
    /// What pods use beyond their budgets, out of that and of memory that is promised to nobody.
    borrowed: Option<Bytes>,
    free: Bytes,
    note: Option<String>,
    pods: Vec<Share>,
}

#[derive(Serialize)]
struct Share {
    pod: String,
    promised: Bytes,
    used: Option<Bytes>,
    limit: Bytes,
}

#[derive(Serialize)]
struct Pending {
    pod: String,
    reason: String,
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let config = match options.context {
        None => Config::infer().await.map_err(anyhow::Error::from),
        context => Config::from_kubeconfig(&KubeConfigOptions { context, ..Default::default() })
            .await
            .map_err(Into::into),
    };
    let client = Client::try_from(config.context("cannot find the cluster; set KUBECONFIG")?)?;
    let nodes = Api::<Node>::all(client.clone()).list_metadata(&ListParams::default()).await;
    let nodes = nodes.context("cannot list the nodes")?.into_iter().map(|node| node.metadata).collect();
    let overview = Overview::of(nodes, &pods(&client).await?, &Usage::read(&client).await);
    let text =
        if options.json { format!("{:#}\n", serde_json::json!(overview)) } else { table::of(&overview) };
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => Ok(()),
        written => Ok(written?),
    }
}

async fn pods(client: &Client) -> anyhow::Result<Vec<PodSummary>> {
    let api = Api::<ApiPod>::all_with(client.clone(), &pod_resource());
    let (mut request, mut pods) = (ListParams::default().fields(UNFINISHED).limit(PAGE), Vec::new());
    loop {
        let page = api.list(&request).await.context("cannot list the pods")?;
        pods.extend(page.items.into_iter().filter_map(PodSummary::of));
        request.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if request.continue_token.is_none() {
            return Ok(pods);
        }
    }
}

impl Overview {
    fn of(nodes: Vec<ObjectMeta>, pods: &[PodSummary], usage: &Usage) -> Self {
        let mut bound = HashMap::<&str, Claims>::new();
        for (node, pod) in pods.iter().filter_map(|pod| Some((pod.node.as_deref()?, pod))) {
            bound.entry(node).or_default().insert(pod.id.uid.clone(), pod.claim.clone());
        }
        let read = |node: ObjectMeta| {
            Some((node.name?, NodeRecord::decode(node.annotations?.get(NodeRecord::ANNOTATION)?).ok()?))
        };
        let (mut overview, mut all) = (Self::default(), Vec::new());
        for (node, record) in nodes.into_iter().filter_map(read) {
            let rooms = Rooms::of(&record, bound.get(&*node).into_iter().flatten());
            overview.cards.extend(cards(&node, &record, &rooms, usage));
            all.push((rooms, record.slice_size));
        }
        let waiting = pods.iter().filter(|pod| pod.node.is_none());
        let name = |pod: &PodSummary| format!("{}/{}", pod.id.namespace, pod.id.name);
        overview.pending.extend(waiting.map(|pod| Pending { pod: name(pod), reason: reason(pod, &all) }));
        overview
    }
}

fn cards(node: &str, record: &NodeRecord, rooms: &Rooms, usage: &Usage) -> Vec<Card> {
    let size = |slices| record.slice_size.times(slices);
    let cards = record.cards.iter().filter_map(|offer| {
        let room = rooms.cards().iter().find(|room| room.uuid == offer.uuid)?;
        let shares = room.held.iter().map(|share| {
            let pod = format!("{}/{}", share.tenant.id.namespace, share.tenant.id.name);
            let used = usage.of(offer.uuid, Figure::Pod(pod.clone()));
            Share { pod, promised: size(share.slices), used, limit: share.limit }
        });
        let mut pods: Vec<Share> = shares.collect();
        pods.sort_by(|a, b| a.pod.cmp(&b.pod));
        Some(Card {
            node: node.into(),
            uuid: offer.uuid,
            model: offer.model.clone(),
            offered: size(offer.slices),
            promised: pods.iter().map(|share| share.promised).sum(),
            used: usage.of(offer.uuid, Figure::Used),
            limits: room.limits,
            lent: usage.of(offer.uuid, Figure::Lent),
            borrowed: usage.of(offer.uuid, Figure::Borrowed),
            free: size(room.free),
            note: offer.note.clone(),
            pods,
        })
    });
    cards.collect()
}

fn reason(pod: &PodSummary, nodes: &[(Rooms, Bytes)]) -> String {
    let Some((_, slice_size)) = nodes.first() else { return "no node offers a card".into() };
    let need = pod.claim.need;
    let rooms = nodes.iter().map(|(rooms, _)| rooms.seen_by(&pod.claim.tenant, std::iter::empty()));
    let largest = rooms.clone().filter_map(|rooms| rooms.largest(need.cards)).max();
    let lacks: Option<Vec<Lack>> = rooms.map(|rooms| rooms.lack(need)).collect();
    match (lacks.into_iter().flatten().max(), &pod.verdict) {
        (Some(lack), _) => answers::reason(lack, need, largest, *slice_size),
        (_, Some(verdict)) => format!("some card has room, and the scheduler says: {verdict}"),
        (_, None) => "some card has room, and the scheduler has yet to try the pod".into(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::super::fixtures::{borrowing, need, node, pod, running, summary};
    use super::*;

    #[test]
    fn the_table_has_each_card_its_pods_and_the_reasons_for_waiting() {
        let mut tainted = pod("tainted", need(4, 1));
        tainted["status"] =
            json!({"conditions": [{"reason": "Unschedulable", "message": "1 node had a taint"}]});
        let pods = [
            borrowing(running("p", 8, "a", &[0]), 20),
            pod("large", need(28, 1)),
            borrowing(pod("wide", need(4, 1)), 40),
            tainted,
        ]
        .map(|pod| summary(&pod));
        let card = CardUuid([0; 16]);
        let usage = Usage::parse(&format!(
            "# HELP x\ngpuslice_card_used_bytes{{card=\"{card}\"}} 1073741824\n\
             gpuslice_card_lent_bytes{{card=\"{card}\"}} 268435456\n\
             gpuslice_card_borrowed_bytes{{card=\"{card}\"}} 805306368\n\
             gpuslice_pod_used_bytes{{card=\"{card}\",namespace=\"team\",pod=\"p\"}} 536870912\n"
        ));
        let nodes = vec![serde_json::from_value(node("a", &[30, 4])["metadata"].clone()).unwrap()];
        let expected = "\
NODE  CARD          MODEL    OFFERED  PROMISED  LIMIT   USED    LENT   BORROWED  FREE    NOTE
a     GPU-00000000  Model 0  7680Mi   2048Mi    5120Mi  1024Mi  256Mi  768Mi     5632Mi
        team/p                        2048Mi    5120Mi  512Mi
a     GPU-01010101  Model 1  1024Mi   0Mi       0Mi     ?       ?      ?         1024Mi

PENDING       REASON
team/large    the pod needs 7168Mi on one card, and the largest room is 5632Mi
team/wide     the pod's memory-limit of 10240Mi is larger than each card that has room
team/tainted  some card has room, and the scheduler says: 1 node had a taint
";
        assert_eq!(table::of(&Overview::of(nodes, &pods, &usage)), expected);
    }
}
