//! The loop that keeps the store, the offer and the node's record in step with the kubelet and the cards.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::ensure;
use tokio::task::{JoinHandle, spawn_blocking};
use tokio::time::{sleep, timeout};

use super::Node;
use super::garbage::GarbageCollector;
use super::kubelet::Foreign;
use super::kubelet::Holder;
use super::offer::{Claims, Offer};
use super::owners;
use super::resource::Resource;
use super::rivals::Rivals;
use crate::complaint::Complaint;
use crate::node::core::api::Pods;
use crate::node::core::usage::Usage;
use crate::node::core::{install, lending, trash, update};
use crate::records::{CardOffer, NodeRecord};

const PERIOD: Duration = Duration::from_secs(2);
/// How long news is gathered before a survey, so that a burst of pods makes few.
const SETTLE: Duration = Duration::from_millis(100);

/// Surveys for ever, unless the slices are too many to offer. `own_pod` is the pod that the plugin runs in.
pub async fn keep(node: &Node, own_pod: Option<&str>) -> anyhow::Result<()> {
    let (mut claims, mut rivals, mut collector) =
        (Claims::default(), Rivals::default(), GarbageCollector::default());
    let (mut deaf, mut untidy) = (Complaint::default(), Complaint::default());
    let (mut emptying, mut heard, mut builds) = (None, false, None);
    let mut usage = Usage::default();
    loop {
        let (account, now) = (ask(node, own_pod).await, Instant::now());
        let cards = node.core.cards.borrow().clone();
        claims.rivals = rivals.update(&cards, account.as_ref().ok().map(|(_, foreign)| &foreign[..]), now);
        claims.outside = node.core.findings.borrow().outside();
        match account {
            Ok((holders, _)) => {
                heard = true;
                deaf.clear();
                claims.held = holders.iter().flat_map(|holder| holder.slices.iter().cloned()).collect();
                let tidied =
                    identify(node, &holders).and(collector.run(&mut node.core.store(), &holders, now));
                let tidied = tidied.and(prune(node, &mut builds));
                match tidied.and(empty_trash(node, &mut emptying).await) {
                    Ok(()) => untidy.clear(),
                    Err(error) => untidy.raise(format!("{error:#}")),
                }
            }
            Err(error) => {
                deaf.raise(format!("going by the last list of pods: {error:#}"));
                collector.forget();
            }
        }
        // Until the kubelet has answered once, a card may be another plugin's.
        if heard {
            usage.update(&cards, &lending::arbitrated_cards(&node.core), now);
            publish(node, node.core.slicing.offer(&cards, &claims)?, &usage);
        }
        drop(timeout(PERIOD, node.core.stirred.notified()).await);
        sleep(SETTLE).await;
    }
}

/// The kubelet's pods, and the devices of other plugins that are offered or held.
async fn ask(node: &Node, own_pod: Option<&str>) -> anyhow::Result<(Arc<Vec<Holder>>, Vec<Foreign>)> {
    let mut foreign = node.kubelet.foreign_offers().await?;
    let holders = node.kubelet.holders().await?;
    ensure!(is_informed(&holders, own_pod), "the kubelet has not yet learned which pods it runs");
    foreign.extend(holders.iter().flat_map(|holder| holder.foreign.iter().cloned()));
    Ok((holders, foreign))
}

/// A restarted kubelet lists nothing from the API server until it has reached it, while the pods run on.
fn is_informed(holders: &[Holder], own_pod: Option<&str>) -> bool {
    own_pod.is_none_or(|own| holders.iter().any(|holder| holder.pod == own))
}

/// Stores which pod each folder is for.
pub fn identify(node: &Node, holders: &[Holder]) -> anyhow::Result<()> {
    let pods = node.core.api.as_ref().map_or_else(Pods::new, |api| api.pods());
    let mut store = node.core.store();
    owners::identify(store.entries(), holders, &pods).into_iter().try_for_each(|entry| store.replace(entry))
}

/// Deletes unused builds, if those in use are no longer the `last` ones.
fn prune(node: &Node, last: &mut Option<BTreeSet<String>>) -> anyhow::Result<()> {
    let in_use = node.core.store().builds_in_use();
    if let Some(in_use) = in_use.as_ref().filter(|_| in_use != *last) {
        install::prune(&node.core.build, in_use)?;
    }
    *last = in_use;
    Ok(())
}

/// Starts emptying the trash on another thread, once the last time has ended, and says how that went.
async fn empty_trash(node: &Node, task: &mut Option<JoinHandle<std::io::Result<()>>>) -> anyhow::Result<()> {
    if task.as_ref().is_some_and(|task| !task.is_finished()) {
        return Ok(());
    }
    let folder = node.core.store().trash.clone();
    match task.replace(spawn_blocking(move || trash::empty(&folder))) {
        Some(last) => {
            last.await?.map_err(|error| anyhow::anyhow!("cannot delete an ended pod's files: {error}"))
        }
        None => Ok(()),
    }
}

fn publish(node: &Node, offer: Offer, usage: &Usage) {
    for card in offer.cards.iter().filter(|card| !node.offer.borrow().cards.contains(card)) {
        match &card.note {
            None => {
                tracing::info!("{} offers {} slices of {}", card.uuid, card.slices, node.core.slicing.size)
            }
            Some(note) => tracing::warn!("{} offers {} slices, because {note}", card.uuid, card.slices),
        }
    }
    let mut cards = offer.cards.clone();
    cards.iter_mut().for_each(|card| card.used = usage.of(card.uuid).units(node.core.slicing.size));
    update(&node.offer, offer);
    let Some(api) = &node.core.api else { return };
    if node.registered.borrow().len() < Resource::ALL.len() {
        // The kubelet would fail any pod that came now.
        let note = Some("the plugin is not registered with the kubelet".to_owned());
        cards = cards.into_iter().map(|card| CardOffer { slices: 0, note: note.clone(), ..card }).collect();
    }
    let store = node.core.store();
    let given = store.entries().iter().filter(|entry| entry.held).filter_map(|entry| {
        let cards = entry.grant.cards().iter().map(|share| share.uuid).collect();
        Some((entry.pairing.owner.as_ref()?.uid.clone(), cards))
    });
    api.publish(NodeRecord::new(node.core.slicing.size, cards, given.collect()));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kubelet_that_knows_only_its_static_pods_is_not_believed() {
        let holders = ["etcd", "plugin"].map(|pod| Holder { pod: pod.into(), ..Holder::default() });
        assert!(!is_informed(&holders[..1], Some("plugin")));
        assert!(is_informed(&holders, Some("plugin")) && is_informed(&[], None));
    }
}
