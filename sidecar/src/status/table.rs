//! The report as people read it.

use std::fmt;

use gpuslice_engine::{Facts, ModelStatus};

use super::{HoldingReport, ProcessReport, Report, TrafficReport, explain, loans};

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, card) in self.cards.iter().enumerate() {
            writeln!(
                f,
                "card {index}: {} of {} used, peak {} ({})",
                card.used, card.limit, card.peak, card.uuid
            )?;
            loans::sentence(card).iter().try_for_each(|sentence| writeln!(f, "  {sentence}"))?;
        }
        if self.cards.is_empty() {
            writeln!(f, "{}", explain::NO_CARDS)?;
        }
        if !self.sidecar_is_up() {
            writeln!(f, "{}", explain::SIDECAR_DOWN)?;
        }
        if !self.processes.is_empty() {
            writeln!(
                f,
                "{:>7}  {:<8}{:>6}{:>11}{:>11}{:>11}{:>11}  COMMAND",
                "PID", "STATE", "IDLE", "ON CARDS", "CONTEXT", "AWAY", "HOST"
            )?;
        }
        self.processes.iter().try_for_each(|process| row(f, process))?;
        for process in &self.processes {
            process.notes.iter().try_for_each(|note| writeln!(f, "pid {} {note}", process.pid))?;
        }
        self.engine.iter().try_for_each(|engine| models(f, &engine.models))?;
        self.compute.lines().iter().try_for_each(|line| writeln!(f, "{line}"))?;
        loans::table(&self.runs).iter().try_for_each(|line| writeln!(f, "{line}"))?;
        let counters = &self.counters;
        if counters.paused_seconds > 0.0 || counters.returns > 0 {
            let (paused, returning) = (counters.paused_seconds, counters.return_seconds);
            writeln!(
                f,
                "waited {paused:.1} s for borrowed memory, and {returning:.1} s for memory that it had lent"
            )?;
        }
        if !counters.swap_out.bytes.is_zero() {
            writeln!(f, "swapped out {}; back in {}", counters.swap_out, counters.swap_in)?;
        }
        let steps = counters.reclaims.iter().filter(|(_, step)| step.count > 0);
        let steps: Vec<String> = steps.map(|(name, step)| format!("{name} {}", step.bytes)).collect();
        let reclaimed = if steps.is_empty() { "nothing".into() } else { steps.join(", ") };
        writeln!(
            f,
            "reclaim is {}; taken back: {reclaimed}; out-of-memory avoided {}, suffered {}",
            self.reclaim, counters.waits_granted, counters.refusals
        )
    }
}

fn row(f: &mut fmt::Formatter<'_>, process: &ProcessReport) -> fmt::Result {
    let context = process.sum(HoldingReport::context);
    let (total, away) = (process.sum(|holding| holding.total), process.sum(|holding| holding.away));
    let ProcessReport { pid, state, idle_seconds, host_resident, command, .. } = process;
    writeln!(
        f,
        "{pid:>7}  {state:<8}{idle_seconds:>5.0}s{total:>11}{context:>11}{away:>11}{host_resident:>11}  {command}"
    )
}

impl fmt::Display for TrafficReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.bytes.is_zero() {
            return write!(f, "nothing");
        }
        write!(f, "{} at {:.1} GB/s", self.bytes, self.bytes.get() as f64 / 1e9 / self.seconds.max(1e-6))
    }
}

fn models(f: &mut fmt::Formatter<'_>, models: &[ModelStatus]) -> fmt::Result {
    let Some(width) = models.iter().map(|model| model.name.len().max("MODEL".len())).max() else {
        return Ok(());
    };
    writeln!(
        f,
        "{:<width$}  STATE     ON    BATCHING  GRAPHS  HOLDERS  QUEUED    REQUESTS   BATCHES",
        "MODEL"
    )?;
    for ModelStatus { name, state, holders, queued, requests, batches, facts, .. } in models {
        let Facts { device, batching, graphs, .. } = facts;
        writeln!(
            f,
            "{name:<width$}  {state:<10}{device:<6}{batching:<8}{graphs:>8}{holders:>9}{queued:>8}{requests:>12}{batches:>10}"
        )?;
    }
    models.iter().try_for_each(|model| {
        model.facts.notes.iter().try_for_each(|note| writeln!(f, "model {} {note}", model.name))
    })
}
