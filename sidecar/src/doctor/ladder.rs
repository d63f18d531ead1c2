//! Takes a trial process down the ladder and back, which tests NVML's pids and the checkpoint API too.

use std::time::Duration;

use anyhow::{Context, Result};
use gpuslice_ledger::{Note, Order, State, Step};

use super::TRIAL_BUDGET;
use super::findings::Findings;
use super::trial::Trial;
use crate::pod::Pod;
use crate::reclaim;
use crate::shim::Environment;
use crate::status::explain;

pub fn examine(findings: &mut Findings, pod: &Pod, environment: &Environment) -> Result<()> {
    let (budget, used) = (pod.grant.bounds(0).limit, pod.snapshot().used(0));
    if !used.is_zero() && used + TRIAL_BUDGET > budget {
        findings.note(format!(
            "the ladder was not tried: with {} of the budget free, a trial's context could push another process out",
            budget - used
        ));
        return Ok(());
    }
    let trial = Trial::start(environment).context("a process could not make a context")?;
    let look = || {
        let mut processes = pod.snapshot().processes.into_iter();
        processes.find(|process| trial.is(process)).context("the trial process left the ledger")
    };
    let take = |step| {
        reclaim::carry_out(pod, Order { step, if_idle: Duration::ZERO }, |process| trial.is(process));
        look()
    };

    let fresh = look()?;
    if fresh.notes.has(Note::Estimated) {
        findings.warn(format!(
            "a context takes {}: each process {}; allow for that in budgets, or use a newer driver",
            fresh.total(),
            explain::note(Note::Estimated)
        ));
    } else {
        findings.ok(format!("a context takes {}, and NVML confirms each process's charge", fresh.total()));
    }
    let shrunk = take(Step::Shrink)?;
    if shrunk.state == Some(State::Shrunk) {
        findings.ok(format!("shrinking gives back {}", fresh.total() - shrunk.total()));
    } else {
        findings.warn("the driver would not shrink a context");
    }
    let parked = take(Step::Park)?;
    trial.finish().context("the process did not work after being reclaimed; set reclaim to caches")?;
    match (parked.state, explain::blockers(&parked)) {
        (Some(State::Parked), _) => findings.ok("parking and waking work"),
        (_, None) => findings.warn("no parking: the driver did not finish a checkpoint"),
        (_, Some(reasons)) => findings.warn(format!("no parking: {reasons}")),
    }
    Ok(())
}
