//! Creates simulated cards, prints who holds what, and gives cards trouble.

use std::fs;
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use simulator_cards::{Card, Condition, Machine, Settings, locate, parse_mib};

const USAGE: &str = "usage: simctl create FILE [--cards 16Gi,16Gi] [--SETTING VALUE]...
       simctl status [FILE]
       simctl set CARD healthy|lost|reset-required|mig|no-memory-query|exclusive
       simctl resize CARD SIZE
       simctl xid CARD NUMBER
       simctl remove-after PID FOLDER";

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let result = match arguments.iter().map(String::as_str).collect::<Vec<_>>().as_slice() {
        ["create", file, options @ ..] if !file.starts_with('-') => create(Path::new(file), options),
        ["status"] => status(&locate()),
        ["status", file] => status(Path::new(file)),
        ["set", index, condition] => set(index, condition),
        ["resize", index, size] => resize(index, size),
        ["xid", index, number] => xid(index, number),
        ["remove-after", pid, folder] => remove_after(pid, Path::new(folder)),
        _ => Err(USAGE.into()),
    };
    result.map_or_else(
        |error| {
            eprintln!("simctl: {error}");
            ExitCode::from(2)
        },
        |()| ExitCode::SUCCESS,
    )
}

fn create(file: &Path, options: &[&str]) -> Result<(), String> {
    let mut cards = vec![16 * 1024];
    let mut settings = Settings::default().with_variables()?;
    for option in options.chunks(2) {
        match (option[0].strip_prefix("--"), option.get(1)) {
            (Some("cards"), Some(sizes)) => {
                cards = sizes.split_terminator(',').map(parse_mib).collect::<Result<_, _>>()?;
            }
            (Some(name), Some(value)) => settings.set(name, value)?,
            _ => return Err(format!("{:?} is not an option followed by a value\n{USAGE}", option[0])),
        }
    }
    Machine::create(file, &cards, settings)
        .map_err(|error| format!("cannot create {}: {error}", file.display()))
}

fn card(index: &str) -> Result<Card, String> {
    let card = Machine::open(&locate())?.cards().find(|card| card.index.to_string() == index);
    card.ok_or_else(|| format!("there is no card {index:?}: give an index that `simctl status` shows"))
}

fn set(index: &str, name: &str) -> Result<(), String> {
    let named = Condition::NAMED.into_iter().find(|(known, _)| *known == name);
    let (_, condition) = named.ok_or_else(|| format!("{name:?} is not a condition\n{USAGE}"))?;
    card(index).map(|card| card.set_condition(condition))
}

fn resize(index: &str, size: &str) -> Result<(), String> {
    let mib = parse_mib(size)?.try_into().map_err(|_| format!("{size} is too large for a card"))?;
    card(index).map(|card| card.resize(mib))
}

fn xid(index: &str, number: &str) -> Result<(), String> {
    let xid = number.parse().map_err(|_| format!("{number:?} is not the number of an Xid error"))?;
    card(index).map(|card| card.raise_xid(xid))
}

/// Waits until a process has ended, whether or not its parent has noticed, and then removes a folder.
fn remove_after(pid: &str, folder: &Path) -> Result<(), String> {
    let pid: u32 = pid.parse().map_err(|_| format!("{pid:?} is not a pid"))?;
    let start_time = || {
        let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
        let fields: Vec<_> = stat.rsplit_once(')')?.1.split_whitespace().collect();
        let (state, threads, start_time) = (*fields.first()?, *fields.get(17)?, *fields.get(19)?);
        (state != "Z" || threads != "1").then(|| start_time.to_owned())
    };
    let first = start_time();
    while first.is_some() && start_time() == first {
        std::thread::sleep(Duration::from_millis(100));
    }
    fs::remove_dir_all(folder).map_err(|error| format!("cannot remove {}: {error}", folder.display()))
}

fn status(file: &Path) -> Result<(), String> {
    let machine = Machine::open(file)?;
    let cards: Vec<_> = machine.cards().map(|card| describe(&machine, card)).collect();
    println!(r#"{{"cards": [{}]}}"#, cards.join(", "));
    Ok(())
}

fn describe(machine: &Machine, card: Card) -> String {
    let holders = machine.processes().map(|process| (process, card.held_by(&process)));
    let processes: Vec<_> = holders
        .filter(|&(_, used)| used > 0)
        .map(|(process, used)| {
            format!(
                r#"{{"pid": {}, "pid_namespace": {}, "host_pid": {}, "used": {used}}}"#,
                process.pid, process.pid_namespace, process.host_pid
            )
        })
        .collect();
    format!(
        r#"{{"index": {}, "uuid": "{}", "total": {}, "used": {}, "peak": {}, "refusals": {}, "processes": [{}]}}"#,
        card.index,
        card.uuid_text(),
        card.total(),
        card.used(),
        card.peak(),
        card.refusals(),
        processes.join(", ")
    )
}
