//! `gpuslice reclaim`: the whole ladder for every idle process. It needs no sidecar.

use std::io::{self, Write};
use std::process::ExitCode;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use gpuslice_api::{Bytes, Reclaim};
use gpuslice_ledger::{Frees, LADDER, Order, Process, State, Step};

use crate::cli::Depth;
use crate::pod::Pod;
use crate::status::explain;

/// A process counts as idle after this long without a CUDA call.
const IDLE: Duration = Duration::from_millis(100);
const POLL: Duration = Duration::from_millis(2);
/// How long a park may take. The driver moves about 1 GiB a second.
const PARK_PATIENCE: Duration = Duration::from_secs(120);

pub fn now(depth: Option<Depth>, force: bool) -> Result<ExitCode> {
    let pod = crate::runs::find()?;
    let setting = pod.ledger.pacing().reclaim;
    ensure!(setting != Reclaim::Off, "reclaim is off here; set it to caches or processes");
    let allowed = if setting == Reclaim::Processes { Depth::Park } else { Depth::Caches };
    ensure!(
        depth.is_none_or(|depth| depth <= allowed),
        "reclaim is set to caches here; set it to processes to shrink, swap or park"
    );

    ensure!(depth != Some(Depth::Swap) || pod.ledger.swaps(), "swap is off here; set it to true");

    let deepest = match depth.unwrap_or(allowed) {
        Depth::Caches => Step::Caches,
        Depth::Shrink => Step::Shrink,
        Depth::Swap => Step::Swap,
        Depth::Park => Step::Park,
    };
    let mut steps: Vec<Step> =
        LADDER.into_iter().take_while(|step| *step != deepest).chain([deepest]).collect();
    // What the caches drop goes to the heap, and a parked process takes no orders.
    steps.insert(1, Step::Trim);
    steps.retain(|step| *step != Step::Swap || pod.ledger.swaps());
    let mut out = io::stdout().lock();
    for step in steps {
        let takes_part = |process: &Process| step.rule().is_for(process.notes);
        if step.rule().only_for.is_some() && !pod.snapshot().processes.iter().any(takes_part) {
            continue;
        }
        let total = || pod.ledger.counters().reclaimed[step as usize].bytes;
        let before = total();
        let silent =
            carry_out(&pod, Order { step, if_idle: if force { Duration::ZERO } else { IDLE } }, takes_part);
        let freed: Bytes = total() - before;
        writeln!(
            out,
            "{:<7}{freed:>10}{}",
            step.name(),
            if step.rule().frees == Frees::HostMemory { " of host memory" } else { "" }
        )?;
        for process in silent {
            writeln!(out, "pid {} did not answer; is it stopped?", process.pid)?;
        }
    }
    if depth.unwrap_or(allowed) == Depth::Park {
        let holds_memory = |process: &&Process| process.state.is_some() && !process.total().is_zero();
        for process in pod.snapshot().processes.iter().filter(holds_memory) {
            let reasons = explain::blockers(process).unwrap_or("it is active".into());
            writeln!(out, "pid {} stays on the card: {reasons}", process.pid)?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// Gives `order` to every `chosen` process that is on a card, and waits. Returns those that did not answer.
pub fn carry_out(pod: &Pod, order: Order, chosen: impl Fn(&Process) -> bool) -> Vec<Process> {
    let pacing = pod.ledger.pacing();
    // A swap or a park that has begun is waited for apart.
    let patience = if order.step.rule().evicts() { pacing.step_timeout } else { pacing.patience(order.step) };
    let began = Instant::now();
    // Each with the number of its order, once it could be given one.
    let mut open: Vec<(Process, Option<u32>)> = pod
        .snapshot()
        .processes
        .into_iter()
        .filter(|process| process.takes_orders() && chosen(process))
        .map(|process| (process, None))
        .collect();
    loop {
        let snapshot = pod.snapshot();
        open.retain_mut(|(process, number)| {
            let same = |now: &&Process| {
                (now.slot, now.generation) == (process.slot, process.generation) && now.state.is_some()
            };
            let Some(now) = snapshot.processes.iter().find(same) else { return false };
            *process = now.clone();
            match number {
                Some(number) => now.pending.is_some_and(|pending| pending.number == *number),
                None => {
                    *number = now.takes_orders().then(|| pod.ledger.order(now.slot, order)).flatten();
                    now.takes_orders()
                }
            }
        });
        let parking =
            open.iter().any(|(process, _)| matches!(process.state, Some(State::Parking | State::Swapping)));
        if open.is_empty() || began.elapsed() > if parking { PARK_PATIENCE } else { 2 * patience } {
            return open.into_iter().map(|(process, _)| process).collect();
        }
        sleep(POLL);
    }
}
