//! The replies to `Allocate`: what the holder of slices, and the holder of a token, are given.

use std::path::Path;

use anyhow::Context;
use gpuslice_api::{CardGrant, CardUuid, Grant};

use super::Node;
use super::driver::Purpose;
use super::kubelet::{Handover, Mount};
use super::pairing::Ids;
use super::slice;
use crate::layout::Part;

/// Makes a grant of these slices. The sidecar gets the pod's folder, and NVML with no shim before it: a
/// parked process asks it what is really free on the card.
pub fn for_slices(node: &Node, slices: Ids) -> anyhow::Result<Handover> {
    let uuid = slice::only_card(&slices)?;
    let mut handover = card(node, uuid, Purpose::Monitor)?;
    let bytes = node.slice_size.times(slices.len() as u64);
    let grant = Grant::new(vec![CardGrant { uuid, bytes }])?;
    let folder = node.store().create(&grant, slices).context("cannot make the pod's folder")?;
    tracing::info!("granted {bytes} of {uuid} in {}", folder.display());
    handover.mounts.extend(mounts(&folder, &Part::POD));
    Ok(handover)
}

/// Pairs a token with the newest grant. The container gets its card, its folder and the shim.
pub fn for_token(node: &Node, tokens: Ids) -> anyhow::Result<Handover> {
    let (folder, slices) = node.store().pair(tokens)?;
    let mut handover = card(node, slice::only_card(&slices)?, Purpose::Compute)?;
    handover.mounts.extend(mounts(&folder, &Part::POD).chain(mounts(&node.build, &Part::BUILD)));
    Ok(handover)
}

fn card(node: &Node, uuid: CardUuid, purpose: Purpose) -> anyhow::Result<Handover> {
    let card = node.cards.iter().find(|card| card.uuid == uuid);
    let card = card.with_context(|| format!("the card {uuid} is no longer on this node"))?;
    let mut handover = Handover::default();
    node.driver.hand_over(card, purpose, &mut handover)?;
    Ok(handover)
}

fn mounts<'a>(root: &'a Path, parts: &'a [Part]) -> impl Iterator<Item = Mount> + 'a {
    parts.iter().map(|part| Mount::new(&part.under(root), &part.in_container(), part.is_read_only()))
}
