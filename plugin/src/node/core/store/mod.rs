//! Pods' folders on the host. Each holds a grant, a ledger and, out of the pod's sight, its pairing.
//!
//! The folders are on tmpfs, and the kubelet remembers their paths across a reboot. So each pairing also has
//! a copy on disk, from which its folder is made again.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Context;
use gpuslice_api::names::{ANNOTATION_PREFIX, SLICES_RESOURCE};
use gpuslice_api::{Allowance, Bytes, Folder, Grant};
use gpuslice_ledger::{announce_grant, now};
use gpuslice_lending::LEASE;
use tokio::sync::watch;

use super::pairing::{Ids, Pairing};
use super::{files, slice, trash};

const FOLDER_PREFIX: &str = "pod-";
const PAIRING_FILE: &str = "pairing.json";

/// A pod's folder, and who was given it.
#[derive(Clone, Debug)]
pub struct Entry {
    pub folder: PathBuf,
    pub pairing: Pairing,
    pub grant: Grant,
    /// The pod that the kubelet last listed with these slices, as NAMESPACE/NAME.
    pub pod: Option<String>,
    /// Whether the kubelet's last list had it.
    pub held: bool,
}

/// All of them. Every change is on the host before its method returns.
pub struct Store {
    root: PathBuf,
    copies: PathBuf,
    /// Where removed folders wait for [`trash::empty`].
    pub trash: PathBuf,
    /// Oldest first.
    entries: Vec<Entry>,
    /// The name of the build that new containers mount.
    build: String,
    /// Whether some folder could not be read.
    has_unread: bool,
    /// Sent when a pod comes or goes, or its terms change.
    pub changed: watch::Sender<()>,
}

impl Store {
    /// Takes over the folders that earlier plugins made. `build` is this plugin's installed copy.
    pub fn open(tmpfs: &Path, disk: &Path, build: &Path, slice_size: Bytes) -> anyhow::Result<Self> {
        let (root, copies, trash) = (tmpfs.join("pods"), disk.join("pairings"), tmpfs.join("trash"));
        let build = build.file_name().unwrap_or_default().display().to_string();
        let (entries, changed) = Default::default();
        let mut store = Self { root, copies, trash, entries, build, has_unread: false, changed };
        files::folder(&store.copies, 0o700)?;
        files::folder(&store.trash, 0o700)?;
        if !store.root.exists() {
            store.restore(slice_size)?;
        }
        // Ledgers are writable by all, so only the container runtime may reach them from the host.
        files::folder(&store.root, 0o700)?;
        for entry in fs::read_dir(&store.root)? {
            let folder = entry?.path();
            // The pairing is written last, so no reply ever named a folder without one.
            if !folder.join(PAIRING_FILE).try_exists()? {
                trash::discard(&folder, &store.trash)?;
                continue;
            }
            match load(&folder) {
                Ok(entry) => store.entries.push(entry),
                Err(error) => {
                    tracing::warn!("leaving {} alone: {error:#}", folder.display());
                    store.has_unread = true;
                }
            }
        }
        store.entries.sort_by_key(|entry| entry.pairing.serial);
        for copy in fs::read_dir(&store.copies)? {
            let copy = copy?;
            if !store.root.join(copy.file_name()).exists() {
                fs::remove_file(copy.path())?;
            }
        }
        let is_copied = |entry: &&Entry| {
            fs::read(store.copy_of(entry)).is_ok_and(|copy| copy == entry.pairing.encode().as_bytes())
        };
        store.entries.iter().filter(|entry| !is_copied(entry)).for_each(|entry| store.back_up(entry));
        Ok(store)
    }

    /// Makes every folder again, with an empty ledger. They appear all at once.
    fn restore(&self, slice_size: Bytes) -> anyhow::Result<()> {
        let draft = tempfile::tempdir_in(&self.trash)?;
        for copy in fs::read_dir(&self.copies)? {
            let copy = copy?;
            let restore = || {
                let pairing = Pairing::decode(&fs::read(copy.path())?)?;
                let grant = Grant::new(match &pairing.cards[..] {
                    [] => slice::shares(&pairing.slices, slice_size)?,
                    cards => cards.into(),
                })?;
                furnish(&draft.path().join(copy.file_name()), &grant.with_terms(pairing.terms), &pairing)
            };
            if let Err(error) = restore() {
                tracing::warn!("cannot restore a pod's folder from {}: {error:#}", copy.path().display());
            }
        }
        Ok(fs::rename(draft.keep(), &self.root)?)
    }

    /// The entries, oldest first.
    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    /// The names of the builds that containers mount or will, unless some pod's are unknown.
    pub fn builds_in_use(&self) -> Option<BTreeSet<String>> {
        let of_pods = || self.entries.iter().map(|entry| &entry.pairing.builds);
        let is_known = !self.has_unread && of_pods().all(|builds| !builds.is_empty());
        is_known.then(|| of_pods().flatten().chain([&self.build]).cloned().collect())
    }

    /// Makes a folder for a new grant. Its name is random, so that none that the kubelet remembers is reused.
    pub fn create(&mut self, grant: &Grant, slices: Ids) -> anyhow::Result<PathBuf> {
        let draft = tempfile::Builder::new().prefix(FOLDER_PREFIX).rand_bytes(16).tempdir_in(&self.root)?;
        let mut pairing = Pairing::new(self.entries.last().map_or(0, |last| last.pairing.serial + 1), slices);
        (pairing.cards, pairing.builds) = (grant.cards().into(), [self.build.clone()].into());
        pairing.terms = grant.terms;
        let mut grant = grant.clone();
        for (index, share) in pairing.cards.iter().enumerate() {
            let shares_it =
                |other: &Entry| other.grant.is_arbitrated() && other.grant.index_of(share.uuid).is_some();
            if self.entries.iter().any(shares_it) {
                grant.allow(index, Allowance::awaited(share.bytes, now() + LEASE));
            }
        }
        furnish(draft.path(), &grant, &pairing)?;
        let folder = draft.keep();
        let entry = Entry { folder: folder.clone(), pairing, grant, pod: None, held: false };
        self.back_up(&entry);
        self.entries.push(entry);
        self.changed.send_replace(());
        Ok(folder)
    }

    /// Adds tokens to the newest grant, and returns its folder and the grant.
    pub fn pair(&mut self, tokens: Ids) -> anyhow::Result<(PathBuf, Grant)> {
        let mut entry = self.entries.last().cloned().with_context(|| {
            format!("the pod has no {SLICES_RESOURCE}; use the annotation {ANNOTATION_PREFIX}memory, not the resources")
        })?;
        entry.pairing.tokens.extend(tokens);
        if !entry.pairing.builds.is_empty() {
            entry.pairing.builds.insert(self.build.clone());
        }
        self.replace(entry.clone())?;
        Ok((entry.folder, entry.grant))
    }

    /// Sets a pod's allowance on the card with this index.
    pub fn allow(&mut self, folder: &Path, card: usize, allowance: Allowance) -> std::io::Result<()> {
        let Some(entry) = self.entries.iter_mut().find(|entry| entry.folder == folder) else { return Ok(()) };
        let mut grant = entry.grant.clone();
        grant.allow(card, allowance);
        save_grant(folder, &grant).map(|()| entry.grant = grant)
    }

    /// Puts `entry` in the place of the one with its folder. Its grant gets its pairing's terms.
    pub fn replace(&mut self, mut entry: Entry) -> anyhow::Result<()> {
        let place =
            self.entries.iter().position(|old| old.folder == entry.folder).context("the folder is gone")?;
        if entry.grant.terms != entry.pairing.terms {
            entry.grant.terms = entry.pairing.terms;
            save_grant(&entry.folder, &entry.grant).context("cannot store the pod's new terms")?;
            self.entries[place].grant = entry.grant.clone();
            // Its processes look for a new grant by themselves too, only later.
            let _ = announce_grant(&Folder::at(&entry.folder).ledger_file(), std::iter::empty());
            self.changed.send_replace(());
        }
        if self.entries[place].pairing != entry.pairing {
            save(&entry.folder.join(PAIRING_FILE), &entry.pairing).context("cannot store the pairing")?;
            self.back_up(&entry);
        }
        self.entries[place] = entry;
        Ok(())
    }

    /// Moves a folder to the trash, with all that its pod left in it.
    pub fn remove(&mut self, folder: &Path) -> std::io::Result<()> {
        trash::discard(folder, &self.trash)?;
        let removed: Vec<Entry> = self.entries.extract_if(.., |entry| entry.folder == folder).collect();
        self.changed.send_replace(());
        // A copy that stays is removed at the next start.
        removed.iter().for_each(|entry| drop(fs::remove_file(self.copy_of(entry))));
        Ok(())
    }

    /// A full disk is no reason to fail a pod, which needs the copy only after a reboot.
    fn back_up(&self, entry: &Entry) {
        if let Err(error) = save(&self.copy_of(entry), &entry.pairing) {
            tracing::warn!("cannot write {}: {error}", self.copy_of(entry).display());
        }
    }

    fn copy_of(&self, entry: &Entry) -> PathBuf {
        self.copies.join(entry.folder.file_name().unwrap_or_default())
    }
}

fn furnish(folder: &Path, grant: &Grant, pairing: &Pairing) -> anyhow::Result<()> {
    let layout = Folder::at(folder);
    files::folder(&layout.grant_dir(), 0o755)?;
    save_grant(folder, grant)?;
    files::folder(&layout.shared_dir(), 0o1777)?;
    gpuslice_ledger::create(&layout.ledger_file())?;
    Ok(save(&folder.join(PAIRING_FILE), pairing)?)
}

fn load(folder: &Path) -> anyhow::Result<Entry> {
    let mut pairing = Pairing::decode(&fs::read(folder.join(PAIRING_FILE))?)?;
    let grant = gpuslice_ledger::read_grant(&Folder::at(folder))?;
    (pairing.cards, pairing.terms) = (grant.cards().into(), grant.terms);
    Ok(Entry { folder: folder.into(), pairing, grant, pod: None, held: false })
}

fn save_grant(folder: &Path, grant: &Grant) -> std::io::Result<()> {
    files::write(&Folder::at(folder).grant_file(), grant.encode().as_bytes(), 0o444)
}

fn save(file: &Path, pairing: &Pairing) -> std::io::Result<()> {
    files::write(file, pairing.encode().as_bytes(), 0o600)
}

#[cfg(test)]
pub mod tests;
