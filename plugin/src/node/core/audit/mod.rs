//! The backstop for what the shim misses: it compares the driver's figures with each pod's budget and ledger.
//!
//! After each reading of the cards, [`process`] finds the pod of each process, [`tally`] adds them up, and
//! [`verdict`] decides what has lasted long enough to be believed, and whom to tell.

pub mod process;
mod tally;
#[cfg(test)]
mod tests;
mod verdict;
mod wording;

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Context;
use gpuslice_api::Folder;
use gpuslice_ledger::Reader;

use self::process::Finder;
pub use self::tally::{Findings, PodFindings, Share};
use self::verdict::Judge;
use super::Core;
use super::api::Action;
use super::cards::Card;
use super::store::Entry;

/// Audits for ever. Unless it may `look` at processes, it has only the ledgers and the cards' totals.
pub async fn keep(core: &Core, look: bool, evict_after: Option<Duration>) -> anyhow::Result<()> {
    let (mut readings, mut sources, mut judge) =
        (core.cards.clone(), Sources::default(), Judge::new(evict_after));
    loop {
        readings.changed().await.context("the cards are no longer being read")?;
        let (cards, entries) = (readings.borrow_and_update().clone(), core.store().entries().to_vec());
        let gathering =
            tokio::task::spawn_blocking(move || (gather(&mut sources, &cards, entries, look), sources));
        let mut findings;
        (findings, sources) = gathering.await?;
        for notice in judge.review(&mut findings, Instant::now()) {
            if notice.action != Action::Evict {
                tracing::warn!("{}: {}", notice.pod, notice.message);
            }
            if let Some(api) = core.api.as_ref().filter(|_| !notice.uid.is_empty()) {
                api.send(notice);
            }
        }
        if !findings.offers_as(&core.findings.borrow(), core.slicing) {
            core.stirred.notify_one();
        }
        core.findings.send_replace(findings);
    }
}

#[derive(Default)]
struct Sources {
    reader: Reader,
    finder: Finder,
}

fn gather(
    Sources { reader, finder }: &mut Sources,
    cards: &[Card],
    entries: Vec<Entry>,
    look: bool,
) -> Findings {
    let mut read =
        |entry: &Entry| reader.read(&Folder::at(&entry.folder).ledger_file(), entry.grant.cards().len());
    let ledgers = entries.iter().map(|entry| read(entry).map_err(wording::damage)).collect();
    // After the ledgers, so that a process which is found here was alive when they were read.
    let pids = cards.iter().flat_map(|card| &card.processes).map(|listed| listed.pid).filter(|_| look);
    let seen = finder.find_all(Path::new("/proc"), pids, &entries);
    Findings { looked: look, ..tally::tally(cards, entries, ledgers, &seen) }
}
