//! Runs an arbiter for each card on which a pod lends or borrows. Each has a thread, as the driver can block.

mod home;
mod telling;

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::thread;

use anyhow::Context;
use gpuslice_api::CardUuid;
use gpuslice_ledger::ring_pipe;
use gpuslice_lending::Bell;

use self::home::OnNode;
use super::Core;
use super::audit::Findings;
use crate::node::options::Options;

/// Starts arbiters as they are needed, and stirs them when their pods change.
pub async fn keep(core: &Arc<Core>, options: &Options) -> anyhow::Result<()> {
    let (mut pods, mut findings) = (core.store().changed.subscribe(), core.findings.subscribe());
    let mut stirs = BTreeMap::<CardUuid, PathBuf>::new();
    loop {
        for card in arbitrated_cards(core) {
            if let Entry::Vacant(place) = stirs.entry(card) {
                place.insert(start(core, card, options)?);
            }
        }
        stirs.values().for_each(|stir| ring_pipe(stir));
        // A sandbox may keep a pod's ring from getting out.
        let someone_waits =
            async { while findings.changed().await.is_ok() && !has_waiter(&findings.borrow_and_update()) {} };
        tokio::select! {
            _ = pods.changed() => {}
            () = someone_waits => {}
        }
    }
}

/// The cards on which some pod lends or borrows.
pub fn arbitrated_cards(core: &Core) -> BTreeSet<CardUuid> {
    let store = core.store();
    let grants = store.entries().iter().map(|entry| &entry.grant).filter(|grant| grant.is_arbitrated());
    grants.flat_map(|grant| grant.cards()).map(|share| share.uuid).collect()
}

fn has_waiter(findings: &Findings) -> bool {
    let ledgers =
        findings.pods.iter().filter(|pod| pod.entry.grant.is_arbitrated()).flat_map(|pod| &pod.ledger);
    ledgers.flat_map(|ledger| &ledger.snapshot.processes).any(|process| process.want.is_some())
}

/// Returns the pipe that stirs the new arbiter.
fn start(core: &Arc<Core>, card: CardUuid, options: &Options) -> anyhow::Result<PathBuf> {
    let path = options.pods_dir.join(format!("arbiter-{card}"));
    let stir = Bell::hang(&path, 0o600).with_context(|| format!("cannot make {}", path.display()))?;
    let (core, driver_dir, return_within) = (core.clone(), options.driver_dir.clone(), options.return_within);
    let serve =
        move || gpuslice_lending::serve(card, stir, return_within, &mut OnNode::new(core, card, driver_dir));
    thread::Builder::new().name("arbiter".into()).spawn(serve)?;
    Ok(path)
}
