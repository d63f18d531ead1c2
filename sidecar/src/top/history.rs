//! Recent reclaims, waits and refusals. The ledger keeps only totals, so these come from comparing reports.

use std::collections::VecDeque;
use std::time::Instant;

use gpuslice_api::Bytes;
use gpuslice_ledger::Step;
use ratatui::style::{Color, Stylize};
use ratatui::text::{Line, Span};

use super::columns;
use crate::status::{ProcessReport, Report};

const KEPT: usize = 50;

/// The newest comes first.
#[derive(Default)]
pub struct History(VecDeque<(Instant, Vec<Span<'static>>)>);

impl History {
    pub fn compare(&mut self, before: &Report, after: &Report) {
        let (was, is) = (&before.counters, &after.counters);
        let changed = |by: &dyn Fn(&ProcessReport, &ProcessReport) -> bool| {
            let has_changed = |now: &&ProcessReport| {
                let same = |then: &&ProcessReport| (then.slot, then.generation) == (now.slot, now.generation);
                before.processes.iter().find(same).is_some_and(|then| by(then, now))
            };
            let pids: Vec<u32> =
                after.processes.iter().filter(has_changed).map(|process| process.pid).collect();
            if pids.is_empty() { String::new() } else { format!(" ({})", columns::pids(&pids)) }
        };
        for step in Step::ALL {
            let total = |report: &Report| report.counters.reclaims.get(step.name()).map(|total| total.bytes);
            let freed = total(after).unwrap_or_default() - total(before).unwrap_or_default();
            if !freed.is_zero() {
                let kind = if step == Step::Trim { " of host memory" } else { "" };
                let whose = changed(&|then, now| took(step, then, now));
                self.note(step.name(), Color::Cyan, [format!("freed {freed}{kind}"), whose]);
            }
        }
        if let Some(took) = timed(is.wakes.saturating_sub(was.wakes), is.wake_seconds - was.wake_seconds) {
            let whose = changed(&|then, now| away(now) < away(then) && now.state != "dead");
            self.note("wake", Color::Green, [took, whose]);
        }
        let waits = is.waits_granted.saturating_sub(was.waits_granted);
        if let Some(took) = timed(waits, is.wait_seconds - was.wait_seconds) {
            self.note("wait", Color::Green, ["out-of-memory avoided".into(), format!(": {took}")]);
        }
        if let refusals @ 1.. = is.refusals.saturating_sub(was.refusals) {
            self.note("refused", Color::Red, ["out-of-memory suffered".into(), format!(": {refusals}")]);
        }
    }

    fn note(&mut self, what: &str, colour: Color, [text, detail]: [String; 2]) {
        self.0
            .push_front((Instant::now(), vec![format!("{what:<8}").fg(colour), text.into(), detail.into()]));
        self.0.truncate(KEPT);
    }

    /// A line loses its last parts whole, so that no figure is cut short.
    pub fn lines(&self, width: u16) -> Vec<Line<'static>> {
        let line = |(at, spans): &(Instant, Vec<Span<'static>>)| {
            let age = format!("{:>4} ago  ", columns::age(at.elapsed())).dim();
            let mut line: Line = [age].into_iter().chain(spans.clone()).collect();
            while line.width() > width.into() {
                line.spans.pop();
            }
            line
        };
        self.0.iter().map(line).collect()
    }
}

fn away(process: &ProcessReport) -> Bytes {
    process.sum(|holding| holding.away)
}

/// Whether a process's change can only have been `step`. An active one may have freed memory by itself.
fn took(step: Step, then: &ProcessReport, now: &ProcessReport) -> bool {
    let kept = |process: &ProcessReport| process.sum(|holding| holding.total + holding.away);
    match step {
        Step::Shrink => away(then).is_zero() && !away(now).is_zero(),
        Step::Park => then.state != "parked" && now.state == "parked",
        Step::Swap => now.sum(|holding| holding.swapped) > then.sum(|holding| holding.swapped),
        Step::Trim => false,
        _ => kept(now) < kept(then) && !matches!(now.state, "active" | "dead"),
    }
}

fn timed(count: u64, seconds: f64) -> Option<String> {
    let each = 1000.0 * seconds.max(0.0) / count.max(1) as f64;
    match count {
        0 => None,
        1 => Some(format!("1 in {each:.0} ms")),
        _ => Some(format!("{count} in {each:.0} ms each")),
    }
}
