//! Finding a process from an outer pid namespace, as the kernel's driver can.
//!
//! Only root may ask /proc for another user's namespace, but anyone may read a thread's name. So the thread
//! that holds a process's slot is named after the namespace.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use crate::Process;

const PREFIX: &str = "sim-";

/// The inode of the caller's pid namespace, or 0 without `/proc`.
pub fn pid_namespace() -> u64 {
    fs::metadata("/proc/self/ns/pid").map_or(0, |namespace| namespace.ino())
}

pub(crate) fn thread_name(namespace: u64) -> String {
    format!("{PREFIX}{namespace}")
}

/// A process's pid here, and the file with the name of the thread that holds its slot.
type Holder = (u32, PathBuf);

/// The last answer, by namespace and the pid there. A search of /proc costs far more than the real driver's answer.
static KNOWN: Mutex<BTreeMap<(u64, u32), Holder>> = Mutex::new(BTreeMap::new());

/// The pids that processes have in the caller's namespace. Those outside it have none.
pub fn local_pids(processes: &[Process]) -> Vec<Option<u32>> {
    let (own, mut unshared) = (pid_namespace(), BTreeMap::new());
    // A forked child may find it locked for ever.
    let mut shared = KNOWN.try_lock();
    let known = shared.as_deref_mut().unwrap_or(&mut unshared);
    let mut searched = false;
    let mut find = |process: &Process| {
        let key = (process.pid_namespace, process.pid);
        if !searched && known.get(&key).is_none_or(|(_, name)| namespace_in(name) != Some(key.0)) {
            (*known, searched) = (nested(), true);
        }
        known.get(&key).map(|(pid, _)| *pid)
    };
    processes
        .iter()
        .map(|process| if process.pid_namespace == own { Some(process.pid) } else { find(process) })
        .collect()
}

/// Each process of an inner namespace that holds a slot.
fn nested() -> BTreeMap<(u64, u32), Holder> {
    let holders = fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(|entry| {
        let status = fs::read_to_string(entry.path().join("status")).ok()?;
        let mut pids = status.lines().find_map(|line| line.strip_prefix("NSpid:"))?.split_whitespace();
        let (here, there) = (pids.next()?.parse().ok()?, pids.last()?.parse().ok()?);
        let threads = fs::read_dir(entry.path().join("task")).ok()?.flatten();
        let mut names = threads.map(|thread| thread.path().join("comm"));
        names.find_map(|name| Some(((namespace_in(&name)?, there), (here, name))))
    });
    holders.collect()
}

fn namespace_in(name: &Path) -> Option<u64> {
    fs::read_to_string(name).ok()?.trim_end().strip_prefix(PREFIX)?.parse().ok()
}
