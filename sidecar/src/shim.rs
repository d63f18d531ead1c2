//! Starting processes with the shim.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use gpuslice_api::names::{FOLDER_VARIABLE, PROBE_VARIABLE, SHIM_FILE};
use gpuslice_api::{Folder, Grant};

use crate::{child, installed};

const MUSL_LOADER: &str = "/lib/ld-musl-x86_64.so.1";

/// What to put in `LD_PRELOAD`: the shim's path, or else that of a link to it in the run's folder.
fn preload_name(folder: &Folder) -> Result<PathBuf> {
    let shim = installed::shim()?;
    // LD_PRELOAD has no way to quote these.
    let plain = !shim.as_os_str().as_bytes().iter().any(|byte| b" :$".contains(byte));
    if plain && !Path::new(MUSL_LOADER).exists() {
        return Ok(shim);
    }
    // A musl program dies if it finds the shim. Only glibc expands this name, to one of these three.
    let link = |platform: &str| folder.root().join(format!("{platform}-{SHIM_FILE}"));
    for platform in ["x86_64", "haswell", "xeon_phi"] {
        if !link(platform).is_symlink() {
            std::os::unix::fs::symlink(&shim, link(platform))?;
        }
    }
    Ok(link("${PLATFORM}"))
}

/// The shim goes last, so that the user's own libraries see the program's calls first.
fn preloading(shim: PathBuf) -> (&'static str, OsString) {
    let mut preload = std::env::var_os("LD_PRELOAD").unwrap_or_default();
    if !preload.is_empty() {
        preload.push(":");
    }
    preload.push(shim);
    ("LD_PRELOAD", preload)
}

/// The variables that put a process under a run's budget.
pub struct Environment(Vec<(&'static str, OsString)>);

impl Environment {
    /// For the run in `folder`, on a machine that has `cards_here` cards, if that is known.
    pub fn for_run(folder: &Folder, grant: &Grant, cards_here: Option<usize>) -> Result<Self> {
        let mut variables = vec![preloading(preload_name(folder)?), (FOLDER_VARIABLE, folder.root().into())];
        // Some programs read only numbers here, so it is left alone where there is nothing to choose.
        let whole_machine = cards_here == Some(1)
            && grant.cards().len() == 1
            && std::env::var_os("CUDA_VISIBLE_DEVICES").is_none();
        if !whole_machine {
            let uuids: Vec<String> = grant.cards().iter().map(|card| card.uuid.to_string()).collect();
            variables.push(("CUDA_VISIBLE_DEVICES", uuids.join(",").into()));
        }
        Ok(Self(variables))
    }

    /// For a process in the sidecar's container, which has the shim's file but does not preload it.
    pub fn for_pod(folder: &Folder) -> Self {
        Self(vec![preloading(folder.shim_file())])
    }

    /// What this process has already: it is in a pod or a run.
    pub fn inherited() -> Self {
        Self(Vec::new())
    }

    pub fn command(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = Command::new(program);
        command.envs(self.0.iter().cloned());
        command
    }

    /// A process in which the shim answers `question` with CUDA result codes, one a line.
    pub fn probe(&self, question: &str) -> Result<Command> {
        let mut command = self.command(std::env::current_exe()?);
        command.arg("--version").env(PROBE_VARIABLE, question).stdin(Stdio::piped()).stdout(Stdio::piped());
        Ok(command)
    }

    /// The loader only warns about a library that it cannot load, and the program would run unlimited.
    pub fn check_that_it_loads(&self) -> Result<()> {
        let (answer, complaint) =
            child::output(&mut self.probe("load")?).context("cannot start a process")?;
        let cause = if complaint.is_empty() {
            "a process with it ends without a word".into()
        } else {
            complaint.replace('\n', "; ")
        };
        ensure!(answer == "0", "{SHIM_FILE} does not load, so nothing would enforce the budget ({cause})");
        Ok(())
    }
}
