//! `gpuslice set`: changing a run's terms while it goes on.

use std::fs;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow, ensure};
use gpuslice_api::{Bytes, Folder, Grant, Key, Reclaim};
use gpuslice_ledger::announce_grant;

use crate::cards::Card;
use crate::cli::TermFlags;
use crate::{neighbours, runs, stage};

/// Inside a run, NVML gives the limit as the card's size. So the real one is kept from the start.
fn room_file(folder: &Folder) -> PathBuf {
    folder.grant_dir().join("card-size")
}

pub fn record_room(folder: &Folder, grant: &Grant, cards: &[Card]) -> Result<()> {
    let smallest =
        cards.iter().filter(|card| grant.index_of(card.uuid).is_some()).map(|card| card.total).min();
    Ok(fs::write(room_file(folder), smallest.unwrap_or_default().get().to_string())?)
}

pub fn terms(flags: &TermFlags) -> Result<ExitCode> {
    let (run, given) = (runs::find()?, flags.given());
    ensure!(!given.is_empty(), "nothing to set; give a flag, such as --memory-limit 8Gi");
    ensure!(
        runs::is_run(&run.folder),
        "a pod's terms are its annotations; change them with `kubectl annotate --overwrite`"
    );
    let moves = run.ledger.pacing().reclaim == Reclaim::Processes;
    stage::amend(&run.folder, |grant| {
        let mut terms = grant
            .terms
            .context("an earlier gpuslice started this run, and it cannot change; start it again")?;
        let refuse = |key: Key, problem| anyhow!("--{}: {problem}", key.name());
        given
            .iter()
            .try_for_each(|(key, text)| terms.set(*key, text).map_err(|problem| refuse(*key, problem)))?;
        let memory = grant.bounds(0).memory;
        terms
            .check(memory, grant.cards().len(), moves)
            .map_err(|problem| refuse(Key::MemoryLimit, problem))?;
        let total = Bytes::new(fs::read_to_string(room_file(&run.folder))?.parse()?);
        if let Some(share) = grant.cards().first() {
            Card { uuid: share.uuid, total }.check_room(Key::MemoryLimit, terms.limit(memory))?;
        }
        grant.terms = Some(terms);
        Ok(())
    })?;
    announce_grant(&run.folder.ledger_file(), run.snapshot().processes.iter().map(|process| process.slot))?;
    neighbours::stir(&run.grant);
    Ok(ExitCode::SUCCESS)
}
