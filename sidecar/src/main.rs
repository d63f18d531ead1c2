//! `gpuslice`: the pod's sidecar, and the command line for pods and workstations.
//!
//! Every command opens a `pod`: a grant and a ledger. `sidecar` reads the ledger, lets the `policy` decide,
//! and writes orders back. `status`, `top`, `metrics` and `doctor` describe it, `reclaim` gives orders by
//! hand, and `run` makes a pod out of any command. Runs lend memory to their `neighbours`, on terms that `set` changes.

mod cards;
mod child;
mod cli;
mod completions;
mod doctor;
mod engine;
mod gauge;
mod installed;
mod mark;
mod metrics;
mod neighbours;
mod pod;
mod policy;
mod port;
mod reclaim;
mod run;
mod runs;
mod set;
mod shim;
mod sidecar;
mod stage;
mod status;
mod top;
mod verdicts;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::Parser;

use crate::cli::{Cli, Command};

fn main() -> ExitCode {
    // A failure of `run` itself must not be taken for the command's.
    let is_run = std::env::args_os().nth(1).is_some_and(|word| word == "run");
    let failure = if is_run { run::OWN_FAILURE } else { 1 };
    let command = match Cli::try_parse() {
        Ok(cli) => cli.command,
        Err(usage) if is_run && usage.use_stderr() => {
            let _ = usage.print();
            return ExitCode::from(failure);
        }
        Err(usage) => usage.exit(),
    };
    let result = match command {
        Command::Run(arguments) => run::run(&arguments),
        Command::Sidecar(arguments) => sidecar::serve(arguments),
        Command::Status { json } => status::show(json),
        Command::Set(flags) => set::terms(&flags),
        Command::Top => top::watch(),
        Command::Reclaim { depth, force } => reclaim::now(depth, force),
        Command::Doctor { programs } => doctor::examine(&programs),
        Command::Completions { shell } => completions::print(shell),
        Command::Stage { folder } => stage::without_cards(&folder),
        Command::Keep { detach, sidecar } => run::keep(detach, &sidecar),
    };
    result.unwrap_or_else(|error| {
        // A reader such as `head` that has seen enough is no failure.
        if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
            return ExitCode::SUCCESS;
        }
        let _ = writeln!(io::stderr(), "gpuslice: {error:#}");
        ExitCode::from(failure)
    })
}
