//! What a pod has lent or borrowed, and the runs that share a workstation's cards.

use std::collections::BTreeSet;
use std::path::PathBuf;

use gpuslice_api::names::FOLDER_VARIABLE;
use gpuslice_api::{Bytes, CardUuid, Priority, Standing, Terms};
use serde::Serialize;

use super::CardReport;
use crate::pod::Pod;
use crate::{neighbours, runs};

#[derive(Serialize)]
pub struct TermsReport {
    pub lend: bool,
    pub max_pause_seconds: f64,
    pub priority: Priority,
    pub compute_weight: Option<u8>,
}

impl From<Terms> for TermsReport {
    fn from(terms: Terms) -> Self {
        let Terms { priority, compute_weight, .. } = terms;
        Self {
            lend: terms.lends(),
            max_pause_seconds: terms.max_pause.as_secs_f64(),
            priority,
            compute_weight,
        }
    }
}

/// One run on one card.
#[derive(Serialize)]
pub struct RunReport {
    pub folder: PathBuf,
    pub is_this_run: bool,
    /// That of its first process on a card.
    pub command: Option<String>,
    pub priority: Priority,
    #[serde(flatten)]
    pub card: CardReport,
}

fn runs_on(matters: impl Fn(CardUuid) -> bool, this: Option<&Pod>) -> Vec<RunReport> {
    let mut reports = Vec::new();
    for run in neighbours::on(&matters) {
        let ledger = run.ledger.unwrap_or_default();
        let first = ledger.snapshot.processes.iter().find(|process| process.state.is_some());
        for (index, share) in run.grant.cards().iter().enumerate().filter(|(_, share)| matters(share.uuid)) {
            let mut usage = ledger.cards.get(index).copied().unwrap_or_default();
            // A run that was killed whole has nobody to clear its slots.
            let dead = ledger.snapshot.processes.iter().filter(|process| process.is_leaving());
            usage.used -= dead.map(|process| process.on(index).total).sum();
            reports.push(RunReport {
                folder: run.folder.root().into(),
                is_this_run: this.is_some_and(|pod| pod.folder.root() == run.folder.root()),
                command: first.map(|process| process.command.clone()),
                priority: run.grant.terms.unwrap_or_default().priority,
                card: CardReport::of(share.uuid, run.grant.bounds(index), usage),
            });
        }
    }
    reports
}

pub fn runs_beside(pod: &Pod) -> Vec<RunReport> {
    if !runs::is_run(&pod.folder) {
        return Vec::new();
    }
    let all = runs_on(|card| pod.grant.index_of(card).is_some(), Some(pod));
    if all.iter().all(|run| run.is_this_run) { Vec::new() } else { all }
}

/// All of this user's runs, for someone who is in none of them.
pub fn overview() -> Vec<String> {
    let mut lines = table(&runs_on(|_| true, None));
    lines.push("for one run's processes, set one of these:".into());
    lines
        .extend(runs::own_folders().map(|folder| format!("  {FOLDER_VARIABLE}={}", folder.root().display())));
    lines
}

/// A heading for each card, and a line for each of its runs.
pub fn table(runs: &[RunReport]) -> Vec<String> {
    let mut lines = Vec::new();
    for uuid in runs.iter().map(|run| run.card.uuid).collect::<BTreeSet<_>>() {
        let here = || runs.iter().filter(move |run| run.card.uuid == uuid);
        let sum = |part: fn(&CardReport) -> Bytes| here().map(|run| part(&run.card)).sum::<Bytes>();
        let (promised, used, borrowed) =
            (sum(|card| card.budget), sum(|card| card.used), sum(|card| card.borrowed));
        lines.push(format!("your runs on {uuid}: {promised} promised, {used} used, {borrowed} borrowed"));
        lines.push(format!(
            "  {:<8}{:>11}{:>11}{:>11}{:>11}  {:<9}COMMAND",
            "RUN", "BUDGET", "LIMIT", "USED", "AWAY", "STATE"
        ));
        lines.extend(here().map(|run| {
            let name = run.folder.to_string_lossy();
            let (name, mark) =
                (name.rsplit('-').next().unwrap_or_default(), if run.is_this_run { '*' } else { ' ' });
            let (CardReport { budget, limit, used, away, .. }, command) = (&run.card, run.command.as_deref());
            let (state, command) = (state(&run.card), command.unwrap_or("-"));
            format!("{mark} {name:<8}{budget:>11}{limit:>11}{used:>11}{away:>11}  {state:<9}{command}")
        }));
    }
    lines
}

fn state(card: &CardReport) -> &'static str {
    match card.standing {
        Standing::Paused => "paused",
        Standing::Queued | Standing::Denied => "waits",
        Standing::Served if !card.borrowed.is_zero() => "borrows",
        Standing::Served if !card.lent.is_zero() => "lends",
        Standing::Served => "-",
    }
}

/// One sentence, unless the pod has exactly its budget and may have no more.
pub fn sentence(card: &CardReport) -> Option<String> {
    let loan = match (card.lent.is_zero(), card.borrowed.is_zero()) {
        (_, false) => format!(", {} borrowed", card.borrowed),
        (false, true) => format!(", {} lent", card.lent),
        (true, true) if card.limit > card.budget => String::new(),
        (true, true) => return None,
    };
    let standing = match card.standing {
        Standing::Served => "",
        Standing::Queued => "; it waits for a turn, or is giving idle memory back",
        Standing::Paused => "; it is paused, to give memory back",
        Standing::Denied => "; it asks for more than its neighbours lend",
    };
    Some(format!("budget {}, limit {}{loan}{standing}", card.budget, card.limit))
}
