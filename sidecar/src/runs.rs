//! Where runs keep their files, and when those can go.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use gpuslice_api::Folder;
use gpuslice_api::names::{EXECUTOR_VARIABLE, FOLDER_VARIABLE, SHIM_FILE};
use gpuslice_ledger::{Note, Stat};
use tempfile::TempDir;

use crate::mark;
use crate::pod::{Pod, own_folder};

const PREFIX: &str = "gpuslice-run-";
/// A younger folder may belong to a run that is just starting.
const ABANDONED_AFTER: Duration = Duration::from_secs(60);

/// Memory comes first: the ledger is written all the time.
pub fn places() -> Vec<PathBuf> {
    let mut places = vec![PathBuf::from("/dev/shm"), std::env::temp_dir()];
    places.dedup();
    places
}

pub fn own_folders() -> impl Iterator<Item = Folder> {
    let entries = places().into_iter().filter_map(|place| fs::read_dir(place).ok()).flatten().flatten();
    let is_own = |entry: &fs::DirEntry| {
        entry.metadata().is_ok_and(|found| found.is_dir() && found.uid() == nix::unistd::geteuid().as_raw())
    };
    entries
        .filter(move |entry| entry.file_name().as_bytes().starts_with(PREFIX.as_bytes()) && is_own(entry))
        .map(|entry| Folder::at(entry.path()))
}

/// Whether a folder is a run's, and not a pod's.
pub fn is_run(folder: &Folder) -> bool {
    folder.root().file_name().is_some_and(|name| name.as_bytes().starts_with(PREFIX.as_bytes()))
}

/// Whether this process is in no pod or run, and the user has more than one run.
pub fn are_several() -> bool {
    own_folder().is_none() && in_progress().len() > 1
}

/// The pod or run that this process is in. From another terminal, the user's only run.
pub fn find() -> Result<Pod> {
    if let Some(folder) = own_folder() {
        return Pod::open(folder);
    }
    let mut runs = in_progress();
    match (runs.pop(), runs.is_empty()) {
        (Some(only), true) => Ok(only),
        (Some(last), false) => {
            let choice = |run: &Pod| format!("\n  {FOLDER_VARIABLE}={}", run.folder.root().display());
            let choices: String = runs.iter().chain([&last]).map(choice).collect();
            bail!("you have several runs; choose one by setting one of these:{choices}")
        }
        (None, _) => bail!(
            "this is not a gpuslice pod, and you have no run; start one with `gpuslice run --memory 4Gi -- COMMAND`"
        ),
    }
}

/// This user's runs.
fn in_progress() -> Vec<Pod> {
    own_folders().filter_map(|folder| Pod::open(folder).ok()).filter(has_members).collect()
}

/// A new folder that only this user can enter. Those of runs whose sidecar and keeper were both killed go now.
pub fn create() -> Result<TempDir> {
    let is_old = |folder: &Folder| {
        folder
            .root()
            .metadata()
            .and_then(|found| found.modified())
            .is_ok_and(|at| at.elapsed().is_ok_and(|age| age > ABANDONED_AFTER))
    };
    for pod in own_folders().filter(is_old).filter_map(|folder| Pod::open(folder).ok()) {
        if !pod.ledger.sidecar_is_up() && !has_members(&pod) {
            let _ = fs::remove_dir_all(pod.folder.root());
        }
    }
    let create = |place: &PathBuf| {
        tempfile::Builder::new()
            .prefix(PREFIX)
            .permissions(fs::Permissions::from_mode(0o700))
            .tempdir_in(place)
            .ok()
    };
    places()
        .iter()
        .find_map(create)
        .context("cannot make a folder in /dev/shm or in TMPDIR; point TMPDIR at one that you can write")
}

/// Whether any process has a slot in the run, or was started in it and may yet ask for one. The executor
/// only serves the others.
pub fn has_members(pod: &Pod) -> bool {
    let entry = [FOLDER_VARIABLE.as_bytes(), b"=", pod.folder.root().as_os_str().as_bytes()].concat();
    let is_member = |pid: u32| {
        if mark::is_on(pid, &pod.folder) {
            return Stat::of(pid).is_ok_and(|stat| !stat.zombie || stat.threads > 1);
        }
        let environment = fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
        let variables = || environment.split(|byte| *byte == 0);
        let preloads_shim = |variable: &[u8]| {
            variable.starts_with(b"LD_PRELOAD=") && String::from_utf8_lossy(variable).contains(SHIM_FILE)
        };
        variables().any(|variable| variable == entry)
            && variables().any(preloads_shim)
            && !variables().any(|variable| variable.starts_with(EXECUTOR_VARIABLE.as_bytes()))
    };
    pod.snapshot()
        .processes
        .iter()
        .any(|process| process.state.is_some() && !process.notes.has(Note::Executor))
        || fs::read_dir("/proc")
            .into_iter()
            .flatten()
            .flatten()
            .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
            .any(is_member)
}
