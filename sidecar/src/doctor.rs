//! `gpuslice doctor`: tries each thing that gpuslice relies on, with a real process on a real card.

use std::io::{self, BufRead, BufReader, Write};
use std::process::{Child, ExitCode};
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use gpuslice_api::{Bytes, Settings};
use gpuslice_ledger::{Note, Order, Process, State, Step};

use crate::pod::{self, Pod};
use crate::shim::Environment;
use crate::{cards, reclaim, run, status};

/// Room for one context, even where it is charged by estimate.
const TRIAL_BUDGET: Bytes = Bytes::mib(1024);
/// How long the trial process gets to make a context, or to wake.
const PATIENCE: Duration = Duration::from_secs(30);

/// Prints a line for each check. Fails only if the budget would not hold; the rest are warnings.
pub fn examine() -> Result<ExitCode> {
    match checks() {
        Ok(()) => Ok(ExitCode::SUCCESS),
        Err(error) => say("FAIL", &format!("{error:#}")).map(|()| ExitCode::FAILURE),
    }
}

fn say(verdict: &str, text: &str) -> Result<()> {
    Ok(writeln!(io::stdout(), "{verdict:<5}{text}")?)
}

fn checks() -> Result<()> {
    if let Some(folder) = pod::own_folder() {
        let (pod, environment) = (Pod::open(folder)?, Environment::inherited());
        environment.check_that_it_loads()?;
        say("ok", "the shim is loaded, and the grant and the ledger are sound")?;
        if pod.ledger.sidecar_is_up() {
            say("ok", "the sidecar is running")?;
        } else {
            say(
                "warn",
                "the sidecar is down: the budget holds, but nothing is reclaimed; see its container's log",
            )?;
        }
        return if pod.grant.cards().is_empty() { Ok(()) } else { try_the_ladder(&pod, &environment) };
    }
    let nvml = cards::nvml().context("only `gpuslice run --cards 0` works here")?;
    say("ok", &format!("NVIDIA driver {}", nvml.sys_driver_version()?))?;
    for (number, card) in cards::list(&nvml)?.iter().enumerate() {
        say("ok", &format!("card {number}: {}, {} ({})", card.name, card.total, card.uuid))?;
    }
    let prepared = run::prepare(&Settings { memory: TRIAL_BUDGET, cards: 1, ..Settings::default() }, &[])?;
    say("ok", "the shim loads")?;
    try_the_ladder(&Pod::open(prepared.folder.clone())?, &prepared.environment)
}

fn try_the_ladder(pod: &Pod, environment: &Environment) -> Result<()> {
    let mut trial = Trial::start(environment)?;
    trial.result().context("a process could not make a context")?;
    let pid = trial.child.id();
    let is_trial = |process: &Process| process.pid == pid && process.command.ends_with("--version");
    let look =
        || pod.snapshot().processes.into_iter().find(is_trial).context("the trial process left the ledger");
    let held = |process: &Process| process.cards.iter().map(|holding| holding.total).sum::<Bytes>();
    let take = |step| {
        reclaim::carry_out(pod, Order { step, if_idle: Duration::ZERO }, is_trial);
        look()
    };

    let fresh = look()?;
    if fresh.notes.has(Note::Estimated) {
        say(
            "warn",
            &format!(
                "a context takes {}: each process {}",
                held(&fresh),
                status::explain_note(Note::Estimated)
            ),
        )?;
    } else {
        say("ok", &format!("a context takes {}, and NVML confirms each process's charge", held(&fresh)))?;
    }
    let shrunk = take(Step::Shrink)?;
    if shrunk.state == Some(State::Shrunk) {
        say("ok", &format!("shrinking gives back {}", held(&fresh) - held(&shrunk)))?;
    } else {
        say("warn", "the driver would not shrink a context")?;
    }
    let parked = take(Step::Park)?;
    drop(trial.child.stdin.take());
    trial.result().context("the process did not work after being reclaimed; set reclaim to caches")?;
    if parked.state == Some(State::Parked) {
        return say("ok", "parking and waking work");
    }
    let reasons: Vec<&str> = parked.blockers.iter().map(status::explain_blocker).collect();
    say(
        "warn",
        &format!(
            "no parking: {}",
            if reasons.is_empty() {
                "the driver did not finish a checkpoint".into()
            } else {
                reasons.join("; ")
            }
        ),
    )
}

/// A process that holds a context. It is killed when this is dropped.
struct Trial {
    child: Child,
    lines: Receiver<String>,
}

impl Trial {
    fn start(environment: &Environment) -> Result<Self> {
        let mut child = environment.probe("context")?.spawn()?;
        let (output, (sender, lines)) = (child.stdout.take().context("no pipe")?, channel());
        std::thread::spawn(move || {
            BufReader::new(output).lines().map_while(Result::ok).try_for_each(|line| sender.send(line))
        });
        Ok(Self { child, lines })
    }

    /// The result of its next CUDA call.
    fn result(&mut self) -> Result<()> {
        let Ok(code) = self.lines.recv_timeout(PATIENCE) else {
            bail!("it crashed, or hung for {PATIENCE:?}")
        };
        ensure!(code == "0", "CUDA error {code}");
        Ok(())
    }
}

impl Drop for Trial {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}
