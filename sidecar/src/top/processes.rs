//! The table of processes, and the notes on them.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use gpuslice_api::Reclaim;
use ratatui::style::{Color, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::Table;

use super::columns::{self, Column};
use crate::status::{HoldingReport, ProcessReport, Report};

const COLUMNS: [Column; 9] = [
    Column::figure("PID", 7, 28),
    Column::word("STATE", 7, 0),
    Column::figure("IDLE", 4, 94),
    Column::figure("ON CARDS", 10, 19),
    Column::figure("CONTEXT", 10, 106),
    Column::figure("AWAY", 10, 130),
    Column::figure("HOST", 10, 118),
    Column::word("WHY", 30, 74),
    Column::rest("COMMAND", 38),
];

/// From the row numbered `first`. Those that wait lead, and then the largest.
pub fn table(report: &Report, first: usize, width: u16) -> Table<'static> {
    let mut processes: Vec<&ProcessReport> = report.processes.iter().collect();
    processes
        .sort_by_key(|process| (process.state != "waiting", Reverse(process.sum(|holding| holding.total))));
    let rows =
        processes.into_iter().skip(first).take(u16::MAX.into()).map(|process| row(process, report.reclaim));
    columns::table(&COLUMNS, rows, width)
}

fn row(process: &ProcessReport, reclaim: &str) -> [Span<'static>; 9] {
    let colour = match process.state {
        "active" => Color::Green,
        "waiting" | "dead" => Color::Red,
        "idle" => Color::Reset,
        "parked" | "swapped" => Color::LightBlue,
        _ => Color::Yellow,
    };
    [
        process.pid.to_string().into(),
        process.state.fg(colour),
        columns::age(Duration::try_from_secs_f64(process.idle_seconds).unwrap_or_default()).into(),
        process.sum(|holding| holding.total).to_string().into(),
        process.sum(HoldingReport::context).to_string().into(),
        process.sum(|holding| holding.away).to_string().into(),
        process.host_resident.to_string().into(),
        why(process, reclaim).dim(),
        without_folder(&process.command).to_owned().into(),
    ]
}

fn why(process: &ProcessReport, reclaim: &str) -> String {
    let away = process.sum(|holding| holding.away);
    match (process.state, process.cannot_park.first()) {
        ("waiting", _) => process.notes.first().cloned().unwrap_or_default(),
        ("parking", _) => "moving to host memory".into(),
        ("parked", _) => format!("{away} is in host memory"),
        ("swapping", _) => "copying to or from host memory".into(),
        ("swapped", _) => format!("{} is in host memory", process.sum(|holding| holding.swapped)),
        ("waking", _) => "moving back to the card".into(),
        ("dead", _) => "its memory is on the way back".into(),
        _ if process.sum(|holding| holding.total).is_zero() => "has no context".into(),
        ("active", _) => "making CUDA calls".into(),
        (_, Some(blocker)) => format!("cannot park: {blocker}"),
        ("shrunk", _) => format!("gave back {away} of stacks"),
        _ if reclaim == Reclaim::Processes.name() => "will park if room is needed".into(),
        _ => format!("stays: reclaim is {reclaim}"),
    }
}

/// An interpreter's folder would fill the column.
fn without_folder(command: &str) -> &str {
    let program = command.split(' ').next().unwrap_or_default();
    program.rfind('/').map_or(command, |slash| &command[slash + 1..])
}

/// Each note once, with the processes that it is about.
pub fn notes(report: &Report) -> impl Iterator<Item = Line<'static>> {
    let mut about: BTreeMap<&str, Vec<u32>> = BTreeMap::new();
    for process in &report.processes {
        process.notes.iter().for_each(|note| about.entry(note).or_default().push(process.pid));
    }
    let each = |pids: &[u32]| if pids.len() > 1 { "each of " } else { "" };
    about
        .into_iter()
        .map(move |(note, pids)| format!("{}{} {note}", each(&pids), columns::pids(&pids)).into())
}
