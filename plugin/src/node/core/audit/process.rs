//! Finds the pod of a process, from files in the host's /proc that anyone may read.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::node::core::store::Entry;

/// A process can have any number of mounts. Its pod's folder is among the first.
const MAX_FILE: u64 = 256 << 10;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Process {
    /// The index of its pod's entry, or `None` for a stranger.
    pub entry: Option<usize>,
    /// Its pid as it sees it itself.
    pub own_pid: u32,
    pub name: String,
}

/// Remembers each process's cgroup, which is costly to read and which no process can leave.
#[derive(Default)]
pub struct Finder {
    cgroups: BTreeMap<Identity, PodUids>,
}

/// A pid, and the inode of its `status`. A later process with that pid has another inode.
type Identity = (u32, u64);
/// All that follows "pod" in the names of a process's cgroups.
type PodUids = BTreeSet<String>;

impl Finder {
    /// Leaves out the processes that have ended, and those whose pid is not of this pid namespace.
    pub fn find_all(
        &mut self,
        proc: &Path,
        pids: impl Iterator<Item = u32>,
        entries: &[Entry],
    ) -> BTreeMap<u32, Process> {
        let mut earlier = std::mem::take(&mut self.cgroups);
        let mut find = |pid: u32| {
            let folder = proc.join(pid.to_string());
            let status = File::open(folder.join("status")).ok()?;
            let identity = (pid, status.metadata().ok()?.ino());
            let status = text(status)?;
            let field = |name| status.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
            let uids = earlier.remove(&identity).or_else(|| pod_uids(&folder))?;
            let entry = by_uid(&uids, entries).or_else(|| by_mount(&folder, entries));
            self.cgroups.insert(identity, uids);
            let own_pid = field("NSpid:").and_then(|pids| pids.split_whitespace().last()?.parse().ok());
            Some(Process { entry, own_pid: own_pid.unwrap_or(pid), name: field("Name:")?.into() })
        };
        BTreeSet::from_iter(pids).into_iter().filter_map(|pid| Some((pid, find(pid)?))).collect()
    }
}

fn text(file: File) -> Option<String> {
    let mut text = Vec::with_capacity(4096);
    file.take(MAX_FILE).read_to_end(&mut text).ok()?;
    Some(String::from_utf8_lossy(&text).into_owned())
}

fn pod_uids(folder: &Path) -> Option<PodUids> {
    // The systemd driver spells a UID with underscores.
    let cgroups = text(File::open(folder.join("cgroup")).ok()?)?.replace('_', "-");
    let uid = |rest: &str| rest.chars().take_while(|each| each.is_alphanumeric() || *each == '-').collect();
    Some(cgroups.split("pod").skip(1).map(uid).collect())
}

fn by_uid(uids: &PodUids, entries: &[Entry]) -> Option<usize> {
    entries
        .iter()
        .rposition(|entry| entry.pairing.owner.as_ref().is_some_and(|owner| uids.contains(&owner.uid)))
}

/// The UID is unknown without the API server, and a static pod's cgroup has another.
fn by_mount(folder: &Path, entries: &[Entry]) -> Option<usize> {
    let mounts = text(File::open(folder.join("mountinfo")).ok()?)?;
    entries.iter().position(|entry| {
        let folder = entry.folder.file_name().unwrap_or_default().display();
        mounts.contains(&format!("/{folder}/grant /run/gpuslice/grant "))
    })
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::node::core::pairing::Owner;
    use crate::node::core::store::tests::entry;

    fn entry_of(cgroup: &str, mounts: &str) -> Option<usize> {
        found_by(&mut Finder::default(), tempfile::tempdir().unwrap().path(), cgroup, mounts)
    }

    fn found_by(finder: &mut Finder, proc: &Path, cgroup: &str, mounts: &str) -> Option<usize> {
        fs::create_dir(proc.join("900")).unwrap();
        for (file, text) in
            [("status", "Name:\ttrain\nNSpid:\t900\t7\n"), ("cgroup", cgroup), ("mountinfo", mounts)]
        {
            fs::write(proc.join("900").join(file), text).unwrap();
        }
        let mut entries = [entry("/run/pods/pod-a", "a", ""), entry("/run/pods/pod-b", "b", "")];
        entries[1].pairing.owner = Some(Owner { uid: "12-34".into(), cards: 1 });
        let found = finder.find_all(proc, [900, 901].into_iter(), &entries);
        assert_eq!((found.len(), found[&900].own_pid, found[&900].name.as_str()), (1, 7, "train"));
        assert_eq!(finder.find_all(proc, [900].into_iter(), &entries), found);
        found[&900].entry
    }

    #[test]
    fn a_process_that_gets_an_ended_ones_pid_is_not_put_down_to_that_ones_pod() {
        let (mut finder, proc) = (Finder::default(), tempfile::tempdir().unwrap());
        assert_eq!(found_by(&mut finder, proc.path(), "0::/kubepods/pod12-34/0f", ""), Some(1));
        fs::rename(proc.path().join("900"), proc.path().join("ended")).unwrap();
        assert_eq!(found_by(&mut finder, proc.path(), "0::/user.slice", ""), None);
    }

    #[test]
    fn a_process_is_known_by_its_cgroup_under_either_driver_and_from_any_namespace() {
        for cgroup in [
            "4:memory:/kubepods/burstable/pod12-34/0f",
            "0::/kubepods.slice/kubepods-pod12_34.slice/cri-containerd-0f.scope",
            "0::/../../kubepods-besteffort-pod12_34.slice/crio-0f.scope",
        ] {
            assert_eq!(entry_of(cgroup, ""), Some(1), "{cgroup}");
        }
    }

    #[test]
    fn without_a_uid_it_is_known_by_its_grant_and_a_host_process_is_a_stranger() {
        assert_eq!(
            entry_of("0::/pod99", "9 8 0:5 /pods/pod-a/grant /run/gpuslice/grant ro - tmpfs"),
            Some(0)
        );
        assert_eq!(
            entry_of("0::/user.slice", "9 8 0:5 /pods/pod-a/grant /var/lib/elsewhere ro - tmpfs"),
            None
        );
    }
}
