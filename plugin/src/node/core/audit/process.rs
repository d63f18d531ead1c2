//! Finds the pod of a process, from files in the host's /proc that anyone may read.

use std::fs::File;
use std::io::Read;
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

/// There is none if it has ended, or if NVML's pid is not of this pid namespace.
pub fn find(proc: &Path, pid: u32, entries: &[Entry]) -> Option<Process> {
    let read = |name| {
        let mut text = Vec::new();
        File::open(proc.join(pid.to_string()).join(name)).ok()?.take(MAX_FILE).read_to_end(&mut text).ok()?;
        Some(String::from_utf8_lossy(&text).into_owned())
    };
    let status = read("status")?;
    let field = |name| status.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
    // No process can leave its cgroup. The systemd driver spells a UID with underscores.
    let cgroups = read("cgroup")?.replace('_', "-");
    let by_cgroup = entries.iter().rposition(|entry| {
        entry.pairing.owner.as_ref().is_some_and(|owner| cgroups.contains(&format!("pod{}", owner.uid)))
    });
    // The UID is unknown without the API server, and a static pod's cgroup has another.
    let by_mount = || {
        let mounts = read("mountinfo")?;
        entries.iter().position(|entry| {
            let folder = entry.folder.file_name().unwrap_or_default().display();
            mounts.contains(&format!("/{folder}/grant /run/gpuslice/grant "))
        })
    };
    Some(Process {
        entry: by_cgroup.or_else(by_mount),
        own_pid: field("NSpid:").and_then(|pids| pids.split_whitespace().last()?.parse().ok()).unwrap_or(pid),
        name: field("Name:")?.into(),
    })
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::node::core::pairing::Owner;
    use crate::node::core::store::tests::entry;

    fn entry_of(cgroup: &str, mounts: &str) -> Option<usize> {
        let proc = tempfile::tempdir().unwrap();
        fs::create_dir(proc.path().join("900")).unwrap();
        for (file, text) in
            [("status", "Name:\ttrain\nNSpid:\t900\t7\n"), ("cgroup", cgroup), ("mountinfo", mounts)]
        {
            fs::write(proc.path().join("900").join(file), text).unwrap();
        }
        let mut entries = [entry("/run/pods/pod-a", "a", ""), entry("/run/pods/pod-b", "b", "")];
        entries[1].pairing.owner = Some(Owner { uid: "12-34".into(), cards: 1 });
        assert_eq!(find(proc.path(), 901, &entries), None);
        let process = find(proc.path(), 900, &entries).unwrap();
        assert_eq!((process.own_pid, process.name.as_str()), (7, "train"));
        process.entry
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
