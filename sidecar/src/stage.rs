//! Filling a pod's folder where no device plugin does.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result};
use gpuslice_api::{Folder, Grant};

use crate::installed;

/// Writes the grant, and a ledger unless there is one.
pub fn grant_and_ledger(folder: &Folder, grant: &Grant) -> Result<()> {
    replace(&folder.grant_file(), |draft| fs::write(draft, grant.encode()))?;
    let ledger = folder.ledger_file();
    match fs::create_dir_all(folder.shared_dir()).and_then(|()| gpuslice_ledger::create(&ledger)) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        made => made.with_context(|| format!("cannot write {}", ledger.display())),
    }
}

/// Changes a run's grant. Its arbiter and `gpuslice set` both do, so they take turns.
pub fn amend(folder: &Folder, change: impl FnOnce(&mut Grant) -> Result<()>) -> Result<()> {
    let turn = fs::File::open(folder.grant_dir())?;
    turn.lock()?;
    let mut grant = gpuslice_ledger::read_grant(folder)?;
    change(&mut grant)?;
    let draft = folder.grant_file().with_extension("new");
    Ok(fs::write(&draft, grant.encode()).and_then(|()| fs::rename(&draft, folder.grant_file()))?)
}

/// `gpuslice stage`. An init container can run twice, so this can too.
pub fn without_cards(root: &Path) -> Result<ExitCode> {
    let folder = Folder::at(root);
    grant_and_ledger(&folder, &Grant::new(Vec::new())?)?;
    let shared = folder.shared_dir();
    fs::set_permissions(&shared, fs::Permissions::from_mode(0o1777))
        .with_context(|| format!("cannot open up {}", shared.display()))?;
    for (from, to) in
        [(installed::shim()?, folder.shim_file()), (std::env::current_exe()?, folder.staged_program())]
    {
        replace(&to, |draft| fs::copy(&from, draft).map(drop))?;
    }
    if let Some(package) = installed::python_package() {
        copy_tree(&package, &folder.python_dir().join(installed::PACKAGE))?;
    }
    replace(&folder.preload_file(), |draft| fs::write(draft, Folder::preload_line()))?;
    Ok(ExitCode::SUCCESS)
}

fn copy_tree(from: &Path, to: &Path) -> Result<()> {
    if !from.is_dir() {
        return replace(to, |draft| fs::copy(from, draft).map(drop));
    }
    fs::read_dir(from)?.try_for_each(|entry| {
        let name = entry?.file_name();
        copy_tree(&from.join(&name), &to.join(&name))
    })
}

/// Puts a file in place by rename, so that nobody reads or maps half of one.
fn replace(path: &Path, write: impl FnOnce(&Path) -> std::io::Result<()>) -> Result<()> {
    let draft = path.with_extension("new");
    let written = path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| write(&draft));
    written
        .and_then(|()| fs::rename(&draft, path))
        .with_context(|| format!("cannot write {}", path.display()))
}
