//! Pods' folders on the host. Each holds a grant, a ledger and, out of the pod's sight, its pairing.

use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::Context;
use gpuslice_api::names::{ANNOTATION_PREFIX, SLICES_RESOURCE};
use gpuslice_api::{Folder, Grant};

use super::files;
use super::pairing::{Ids, Pairing};

const FOLDER_PREFIX: &str = "pod-";
const PAIRING_FILE: &str = "pairing.json";

/// A pod's folder, and who was given it.
pub struct Entry {
    pub folder: PathBuf,
    pub pairing: Pairing,
}

/// All of them. Every change is on the host before its method returns.
pub struct Store {
    root: PathBuf,
    /// Oldest first.
    entries: Vec<Entry>,
}

impl Store {
    /// Takes over the folders that earlier plugins made.
    pub fn open(root: &Path) -> io::Result<Self> {
        // Ledgers are writable by all, so only the container runtime may reach them from the host.
        let root = root.join("pods");
        files::folder(&root, 0o700)?;
        let mut entries = Vec::new();
        for entry in fs::read_dir(&root)? {
            let folder = entry?.path();
            match fs::read(folder.join(PAIRING_FILE)) {
                // The pairing is written last, so no reply ever named this folder.
                Err(error) if error.kind() == io::ErrorKind::NotFound => fs::remove_dir_all(&folder)?,
                file => match file.map_err(Into::into).and_then(|file| Pairing::decode(&file)) {
                    Ok(pairing) => entries.push(Entry { folder, pairing }),
                    Err(error) => tracing::warn!("leaving {} alone: {error:#}", folder.display()),
                },
            }
        }
        entries.sort_by_key(|entry| entry.pairing.serial);
        Ok(Self { root, entries })
    }

    /// The entries, oldest first.
    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    /// Makes a folder for a new grant. Its name is random: the kubelet remembers paths across a reboot,
    /// and a counter would not.
    pub fn create(&mut self, grant: &Grant, slices: Ids) -> io::Result<PathBuf> {
        let draft = tempfile::Builder::new().prefix(FOLDER_PREFIX).rand_bytes(16).tempdir_in(&self.root)?;
        let layout = Folder::at(draft.path());
        files::folder(&layout.grant_dir(), 0o755)?;
        files::write(&layout.grant_file(), grant.encode().as_bytes(), 0o444)?;
        files::folder(&layout.shared_dir(), 0o1777)?;
        gpuslice_ledger::create(&layout.ledger_file())?;
        let pairing = Pairing::new(self.entries.last().map_or(0, |last| last.pairing.serial + 1), slices);
        save(draft.path(), &pairing)?;
        let folder = draft.keep();
        self.entries.push(Entry { folder: folder.clone(), pairing });
        Ok(folder)
    }

    /// Adds tokens to the newest grant, and returns its folder and slices.
    pub fn pair(&mut self, tokens: Ids) -> anyhow::Result<(PathBuf, Ids)> {
        let entry = self.entries.last_mut().with_context(|| {
            format!("the pod has no {SLICES_RESOURCE}; use the annotation {ANNOTATION_PREFIX}memory, not the resources")
        })?;
        let mut pairing = entry.pairing.clone();
        pairing.tokens.extend(tokens);
        save(&entry.folder, &pairing).context("cannot store the pairing")?;
        entry.pairing = pairing;
        Ok((entry.folder.clone(), entry.pairing.slices.clone()))
    }

    /// Removes a folder with all that its pod left in it.
    pub fn remove(&mut self, folder: &Path) -> io::Result<()> {
        match fs::remove_dir_all(folder) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            _ => self.entries.retain(|entry| entry.folder != folder),
        }
        Ok(())
    }
}

fn save(folder: &Path, pairing: &Pairing) -> io::Result<()> {
    files::write(&folder.join(PAIRING_FILE), pairing.encode().as_bytes(), 0o600)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    fn ids(id: &str) -> Ids {
        [id.into()].into()
    }

    fn create(store: &mut Store, slice: &str) -> PathBuf {
        store.create(&Grant::new(Vec::new()).unwrap(), ids(slice)).unwrap()
    }

    #[test]
    fn the_same_slices_get_a_fresh_folder_that_any_user_can_use() {
        let root = tempfile::tempdir().unwrap();
        let mut store = Store::open(root.path()).unwrap();
        let (first, second) = (create(&mut store, "a"), create(&mut store, "a"));
        assert_ne!(first, second);
        let folder = Folder::at(second);
        let paths = [folder.grant_dir(), folder.grant_file(), folder.shared_dir(), folder.ledger_file()];
        assert_eq!(
            paths.map(|path| fs::metadata(path).unwrap().mode() & 0o7777),
            [0o755, 0o444, 0o1777, 0o666]
        );
    }

    #[test]
    fn a_restart_between_slices_and_tokens_keeps_them_together() {
        let root = tempfile::tempdir().unwrap();
        let open = || Store::open(root.path()).unwrap();
        let folders = ["a", "b", "c", "d"].map(|slice| create(&mut open(), slice));
        assert_eq!(open().pair(ids("t")).unwrap(), (folders[3].clone(), ids("d")));
        assert_eq!(open().entries()[3].pairing.tokens, ids("t"));
    }

    #[test]
    fn a_token_before_any_slices_is_refused() {
        let root = tempfile::tempdir().unwrap();
        let error = Store::open(root.path()).unwrap().pair(ids("t")).unwrap_err().to_string();
        assert!(error.contains("use the annotation gpuslice.io/memory"), "{error}");
    }

    #[test]
    fn a_half_made_folder_is_removed_and_a_newer_builds_is_kept() {
        let root = tempfile::tempdir().unwrap();
        let mut store = Store::open(root.path()).unwrap();
        let (half_made, newer) = (create(&mut store, "a"), create(&mut store, "b"));
        fs::remove_file(half_made.join(PAIRING_FILE)).unwrap();
        fs::write(newer.join(PAIRING_FILE), r#"{"version":2}"#).unwrap();
        assert!(Store::open(root.path()).unwrap().entries().is_empty());
        assert_eq!((half_made.exists(), newer.exists()), (false, true));
    }
}
