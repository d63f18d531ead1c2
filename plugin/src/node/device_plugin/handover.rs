//! The replies to `Allocate`: what the holder of slices, and the holder of a token, are given.

use std::path::Path;

use anyhow::Context;
use gpuslice_api::{Grant, Terms};

use super::Node;
use super::kubelet::{Handover, Mount};
use crate::layout::Part;
use crate::node::core::cards::Card;
use crate::node::core::pairing::Ids;
use crate::node::core::slice;

/// Makes a grant of these slices, with its cards in NVML's order, and hands it to the sidecar.
pub fn for_slices(node: &Node, slices: Ids) -> anyhow::Result<Handover> {
    let mut shares = slice::shares(&slices, node.core.slicing.size)?;
    shares.sort_by_key(|share| node.core.cards.borrow().iter().position(|card| card.uuid == share.uuid));
    let grant = Grant::new(shares)?.with_terms(Some(Terms::default()));
    let mut handover = node.driver.hand_over(&cards(node, &grant)?)?;
    let folder = node.core.store().create(&grant, slices).context("cannot make the pod's folder")?;
    for share in grant.cards() {
        tracing::info!("granted {} of {} in {}", share.bytes, share.uuid, folder.display());
    }
    handover.mounts.extend(mounts(&Part::OF_SIDECAR, &folder, &node.core.build));
    Ok(handover)
}

/// Pairs a token with the newest grant, and hands that to the container, with the shim preloaded.
pub fn for_token(node: &Node, tokens: Ids) -> anyhow::Result<Handover> {
    let (folder, grant) = node.core.store().pair(tokens)?;
    let mut handover = node.driver.hand_over(&cards(node, &grant)?)?;
    handover.mounts.extend(mounts(&Part::OF_APP, &folder, &node.core.build));
    Ok(handover)
}

fn cards(node: &Node, grant: &Grant) -> anyhow::Result<Vec<Card>> {
    let known = node.core.cards.borrow();
    let cards = grant.cards().iter().map(|share| {
        let card = known.iter().find(|card| card.uuid == share.uuid).cloned();
        card.with_context(|| format!("the card {} is no longer on this node", share.uuid))
    });
    cards.collect()
}

fn mounts(parts: &[Part], folder: &Path, build: &Path) -> impl Iterator<Item = Mount> {
    parts.iter().map(move |part| {
        let root = if Part::POD.contains(part) { folder } else { build };
        Mount::new(&part.under(root), &part.in_container(), part.is_read_only())
    })
}
