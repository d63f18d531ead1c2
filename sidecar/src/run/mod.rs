//! `gpuslice run`: a pod made of one command.
//!
//! The command takes this process's place, as with `env`, so its pid, terminal, streams, signals and exit
//! status are its own. The sidecar runs detached, and removes the run's folder when the last process ends.

mod audit;
mod compute;
mod keeper;
mod lifetime;

use std::io::{self, ErrorKind, Write};
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use gpuslice_api::{Folder, Grant, Key, Settings};
use tempfile::TempDir;

pub use self::audit::watch as audit;
pub use self::compute::serve as share_compute;
pub use self::keeper::keep;
pub use self::lifetime::Lifetime;
use crate::cli::RunArguments;
use crate::shim::Environment;
use crate::{cards, child, installed, mark, neighbours, pod, runs, set, stage};

/// The exit statuses of `env`.
pub const OWN_FAILURE: u8 = 125;
const CANNOT_RUN: u8 = 126;
const NOT_FOUND: u8 = 127;

/// A run's files, which go when this is dropped, and what its processes need to find them.
pub struct Prepared {
    pub folder: Folder,
    pub environment: Environment,
    grant: Grant,
    cards: Vec<cards::Card>,
    _files: TempDir,
}

pub fn prepare(settings: &Settings, named: &[String]) -> Result<Prepared> {
    let cards = if settings.cards == 0 { Vec::new() } else { cards::list(&cards::nvml()?)? };
    let grant: Grant =
        cards::choose(&cards, settings, named, std::env::var("CUDA_VISIBLE_DEVICES").ok().as_deref())?;
    let files = runs::create()?;
    let folder = Folder::at(files.path());
    stage::grant_and_ledger(&folder, &grant)?;
    std::os::unix::fs::symlink(std::env::current_exe()?, folder.program())?;
    if let Some(package) = installed::python_package() {
        // The package alone: its neighbours may be another Python's libraries.
        std::fs::create_dir(folder.python_dir())?;
        std::os::unix::fs::symlink(package, folder.python_dir().join(installed::PACKAGE))?;
    }
    let environment = Environment::for_run(&folder, &grant, Some(cards.len()))?;
    environment.check_that_it_loads()?;
    Ok(Prepared { folder, environment, grant, cards, _files: files })
}

pub fn run(arguments: &RunArguments) -> Result<ExitCode> {
    let cards = arguments.card.len().max(1).to_string();
    let defaults = [vec![(Key::Cards, &*cards), (Key::Engine, "true")], arguments.terms.given()].concat();
    let settings = arguments.settings.read(&defaults)?;
    if let Some(folder) = pod::own_folder().filter(|folder| folder.grant_file().exists()) {
        bail!(
            "this process is already under the budget in {}, which a second would lift; run the command directly",
            folder.root().display()
        );
    }
    let (program, rest) = arguments.command.split_first().context("no command was given")?;
    let prepared = prepare(&settings, &arguments.card)?;
    set::record_room(&prepared.folder, &prepared.grant, &prepared.cards)?;
    neighbours::join(&prepared.folder, &prepared.grant, &prepared.cards)?;

    let mut flags = settings.to_flags();
    flags.push(format!("--run-of={}", std::process::id()));
    let here = std::env::current_dir().unwrap_or_default();
    flags.push(format!("--run-in={}", Path::new("/").join(here).display()));
    flags.extend(arguments.metrics_addr.map(|address| format!("--metrics-addr={address}")));
    keeper::start(&prepared.folder, &flags)?;

    mark::put(&prepared.folder);
    let error = child::become_command(prepared.environment.command(program).args(rest));
    writeln!(io::stderr(), "gpuslice: cannot run {program:?}: {error}")?;
    Ok(ExitCode::from(if error.kind() == ErrorKind::NotFound { NOT_FOUND } else { CANNOT_RUN }))
}
