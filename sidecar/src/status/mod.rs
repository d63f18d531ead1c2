//! `gpuslice status`: who holds what. The JSON is the report itself, and the table is a view of it.

mod compute;
pub mod explain;
pub mod loans;
mod table;

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use gpuslice_api::{Bounds, Bytes, CardUuid, Standing};
use gpuslice_ledger::{ACTIVE, Blocker, Kind, Loan, Note, Process, State, Step, Summary, Traffic, Usage};
use serde::Serialize;

use self::compute::ComputeReport;
use self::loans::{RunReport, TermsReport};
use crate::pod::Pod;
use crate::runs;

/// Every value of a process's `state`.
pub const STATES: [&str; 10] =
    ["active", "idle", "waiting", "shrunk", "swapping", "swapped", "parking", "parked", "waking", "dead"];

#[derive(Serialize)]
pub struct Report {
    pub version: u32,
    pub sidecar: &'static str,
    pub reclaim: &'static str,
    pub swap: bool,
    pub terms: TermsReport,
    pub cards: Vec<CardReport>,
    /// All of this user's runs on its cards, unless it is a pod or the only one.
    pub runs: Vec<RunReport>,
    pub processes: Vec<ProcessReport>,
    pub counters: CounterReport,
    pub compute: ComputeReport,
    /// `None` if it does not answer.
    pub engine: Option<gpuslice_engine::Status>,
}

#[derive(Serialize)]
pub struct CardReport {
    pub uuid: CardUuid,
    pub budget: Bytes,
    pub limit: Bytes,
    pub allowance: Bytes,
    pub lent: Bytes,
    pub borrowed: Bytes,
    pub standing: Standing,
    pub used: Bytes,
    pub peak: Bytes,
    pub context: Bytes,
    pub away: Bytes,
    pub swapped: Bytes,
}

#[derive(Serialize)]
pub struct ProcessReport {
    pub slot: usize,
    pub generation: u32,
    pub pid: u32,
    pub command: String,
    pub state: &'static str,
    pub idle_seconds: f64,
    /// Whether NVML confirms its charge.
    pub measured: bool,
    pub cannot_park: Vec<&'static str>,
    /// Sentences for people.
    pub notes: Vec<String>,
    pub host_resident: Bytes,
    pub cards: Vec<HoldingReport>,
}

#[derive(Serialize)]
pub struct HoldingReport {
    pub uuid: CardUuid,
    pub total: Bytes,
    #[serde(flatten)]
    pub kinds: BTreeMap<&'static str, Bytes>,
    pub away: Bytes,
    pub swapped: Bytes,
    pub stray: bool,
}

#[derive(Serialize)]
pub struct CounterReport {
    pub refusals: u64,
    pub waits_granted: u64,
    pub wait_seconds: f64,
    pub paused_seconds: f64,
    pub returns: u64,
    pub return_seconds: f64,
    pub wakes: u64,
    pub wake_seconds: f64,
    pub swap_out: TrafficReport,
    pub swap_in: TrafficReport,
    pub reclaims: BTreeMap<&'static str, StepReport>,
}

#[derive(Serialize)]
pub struct StepReport {
    pub count: u64,
    pub bytes: Bytes,
}

#[derive(Serialize)]
pub struct TrafficReport {
    pub bytes: Bytes,
    pub seconds: f64,
}

impl From<Traffic> for TrafficReport {
    fn from(Traffic { bytes, time }: Traffic) -> Self {
        Self { bytes, seconds: time.as_secs_f64() }
    }
}

pub fn show(json: bool) -> Result<ExitCode> {
    if !json && runs::are_several() {
        writeln!(io::stdout(), "{}", loans::overview().join("\n"))?;
        return Ok(ExitCode::SUCCESS);
    }
    let report = Report::of(&runs::find()?);
    let text = if json { serde_json::to_string_pretty(&report)? + "\n" } else { report.to_string() };
    io::stdout().write_all(text.as_bytes())?;
    Ok(ExitCode::SUCCESS)
}

/// One of [`STATES`].
pub fn state(process: &Process, now: Duration) -> &'static str {
    match process.state {
        None => "dead",
        Some(_) if process.want.is_some() => "waiting",
        Some(State::Running) if now.saturating_sub(process.last_active) < ACTIVE => "active",
        Some(State::Running) => "idle",
        Some(state) => state.name(),
    }
}

impl Report {
    pub fn of(pod: &Pod) -> Self {
        let report = Self::of_ledger(pod);
        let engine = report
            .sidecar_is_up()
            .then(|| gpuslice_engine::Status::ask(&pod.folder.engine_socket()).ok())
            .flatten();
        Self { engine, runs: loans::runs_beside(pod), ..report }
    }

    pub fn sidecar_is_up(&self) -> bool {
        self.sidecar == "running"
    }

    /// All but the engine.
    pub fn of_ledger(pod: &Pod) -> Self {
        let Summary { snapshot, cards, counters, .. } = pod.summary();
        let uuids: Vec<CardUuid> = pod.grant.cards().iter().map(|card| card.uuid).collect();
        let cards = uuids.iter().zip(pod.bounds()).zip(cards);
        let steps = Step::ALL.into_iter().zip(counters.reclaimed);
        Self {
            version: 1,
            engine: None,
            sidecar: if pod.ledger.sidecar_is_up() { "running" } else { "down" },
            reclaim: pod.ledger.pacing().reclaim.name(),
            swap: pod.ledger.swaps(),
            terms: pod.grant.terms.unwrap_or_default().into(),
            cards: cards.map(|((uuid, bounds), usage)| CardReport::of(*uuid, bounds, usage)).collect(),
            runs: Vec::new(),
            processes: snapshot
                .processes
                .iter()
                .map(|process| ProcessReport::of(process, &uuids, snapshot.now))
                .collect(),
            compute: ComputeReport::of(pod.grant.terms.unwrap_or_default(), counters.compute),
            counters: CounterReport {
                refusals: counters.refusals,
                waits_granted: counters.waits_granted,
                wait_seconds: counters.waited.as_secs_f64(),
                paused_seconds: counters.paused.as_secs_f64(),
                returns: counters.returns,
                return_seconds: counters.returning.as_secs_f64(),
                wakes: counters.wakes,
                wake_seconds: counters.woke.as_secs_f64(),
                swap_out: counters.swapped_out.into(),
                swap_in: counters.swapped_in.into(),
                reclaims: steps
                    .map(|(step, total)| (step.name(), StepReport { count: total.count, bytes: total.bytes }))
                    .collect(),
            },
        }
    }
}

impl CardReport {
    pub fn of(uuid: CardUuid, bounds: Bounds, Usage { used, peak, context, away, swapped }: Usage) -> Self {
        let Loan { limit, allowance, lent, borrowed, standing } = Loan::of(bounds, used);
        let budget = bounds.memory;
        Self { uuid, budget, limit, allowance, lent, borrowed, standing, used, peak, context, away, swapped }
    }
}

impl HoldingReport {
    /// The part that contexts and the driver itself take.
    pub fn context(&self) -> Bytes {
        self.kinds.get(Kind::Context.name()).copied().unwrap_or_default()
    }
}

impl ProcessReport {
    /// One part of its holdings, over all cards.
    pub fn sum(&self, part: fn(&HoldingReport) -> Bytes) -> Bytes {
        self.cards.iter().map(part).sum()
    }

    fn of(process: &Process, uuids: &[CardUuid], now: Duration) -> Self {
        let idle = now.saturating_sub(process.last_active);
        let holdings =
            process.cards.iter().zip(uuids).enumerate().map(|(card, (holding, uuid))| HoldingReport {
                uuid: *uuid,
                total: holding.total,
                kinds: Kind::ALL.into_iter().map(|kind| (kind.name(), holding.of(kind))).collect(),
                away: holding.away,
                swapped: holding.swapped,
                stray: process.is_stray_on(card),
            });
        let strays = (0..uuids.len()).filter(|card| process.is_stray_on(*card)).map(|card| {
            format!(
                "has a stray context of {} on card {card}; select the device before the first CUDA call",
                process.on(card).total
            )
        });
        let blockers =
            process.blockers.iter().map(|blocker| format!("cannot be parked: {}", explain::blocker(blocker)));
        let want = process.want.map(|want| format!("waits for {} on card {}", want.bytes, want.card));
        Self {
            slot: process.slot,
            generation: process.generation,
            pid: process.pid,
            command: process.command.clone(),
            state: state(process, now),
            idle_seconds: idle.as_millis() as f64 / 1000.0,
            measured: !process.notes.has(Note::Estimated),
            cannot_park: process.blockers.iter().map(Blocker::name).collect(),
            notes: want
                .into_iter()
                .chain(process.inherited.then(|| explain::INHERITED.into()))
                .chain(strays)
                .chain(process.notes.iter().map(|note| explain::note(note).into()))
                .chain(blockers)
                .collect(),
            host_resident: process.host_resident,
            cards: holdings.collect(),
        }
    }
}
