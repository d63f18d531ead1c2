//! A pod's or a run's own parts: the grant, the ledger, the sidecar, and the shim in new processes.

use std::path::Path;

use anyhow::{Result, anyhow};
use gpuslice_api::names::FOLDER_VARIABLE;
use gpuslice_api::{Folder, Reclaim};

use super::findings::Findings;
use crate::pod::Pod;
use crate::shim::Environment;
use crate::status::{Report, explain};

pub fn is_kubernetes(folder: &Folder) -> bool {
    folder.root() == Path::new(Folder::IN_POD)
}

pub fn examine(findings: &mut Findings, folder: &Folder) -> Result<Pod> {
    let mend = match (is_kubernetes(folder), folder.root().exists()) {
        (true, _) => "no process gets a GPU until the pod is replaced".into(),
        (false, true) => "no new process gets a GPU, so start the run again".into(),
        (false, false) => format!("that run has ended, so unset {FOLDER_VARIABLE}"),
    };
    let pod = Pod::open(folder.clone()).map_err(|error| anyhow!("{error:#}; {mend}"))?;
    let report = Report::of_ledger(&pod);
    findings.ok(match report.cards.as_slice() {
        [] => format!("the grant has {}", explain::NO_CARDS),
        [card] => format!("the grant gives {} on one card", card.budget),
        cards @ [card, ..] => format!("the grant gives {} on each of {} cards", card.budget, cards.len()),
    });
    findings.ok(format!("the ledger is sound; processes in it: {}", report.processes.len()));
    for (index, card) in report.cards.iter().enumerate().filter(|(_, card)| card.used > card.budget) {
        findings.warn(format!(
            "card {index} is {} over its budget, so nothing more can be allocated; `gpuslice status` says who holds it",
            card.used - card.budget
        ));
    }
    if report.swap {
        let (out, back) = (&report.counters.swap_out, &report.counters.swap_in);
        findings.ok(format!("swap is on; out {out}; back in {back}"));
    } else if pod.ledger.pacing().swap.is_none() {
        findings.note(
            "swap is off, as there is an RDMA or GDRCopy device here; set swap to true if no program uses it",
        );
    } else if report.cards.len() == 1 {
        findings.ok("swap is off");
    }
    if let refusals @ 1.. = report.counters.refusals {
        findings.note(format!(
            "requests that ran out of memory: {refusals}; raise the budget, or see in `gpuslice status` what cannot be parked"
        ));
    }
    if !pod.ledger.sidecar_is_up() {
        let mend = if is_kubernetes(folder) { "see its container's log" } else { "start the run again" };
        findings.warn(format!("{}; {mend}", explain::SIDECAR_DOWN));
    } else if report.reclaim == Reclaim::Processes.name() {
        findings.ok("the sidecar is running");
    } else {
        findings
            .note(format!("the sidecar is running, but reclaim is {}, so nothing is parked", report.reclaim));
    }
    Ok(pod)
}

pub fn examine_shim(findings: &mut Findings, folder: &Folder, environment: &Environment) -> Result<()> {
    let mend = if is_kubernetes(folder) {
        "/etc/ld.so.preload must name it: run this in a GPU container, not in the sidecar, and mount nothing over /etc"
    } else {
        "run this inside the run, with its LD_PRELOAD"
    };
    environment.check_that_it_loads().map_err(|error| anyhow!("{error:#}; {mend}"))?;
    findings.ok("the shim loads");
    Ok(())
}
