//! A mark that all of a run's descendants carry, whatever they do to their parentage and their environment.
//!
//! It is the soft limit on file locks, which every child inherits, anyone can read, and Linux does not enforce.

use std::os::unix::ffi::OsStrExt;

use gpuslice_api::Folder;
use nix::sys::resource::{Resource, getrlimit, setrlimit};

/// A number too large to limit anything, made from the folder's random name.
pub fn of(folder: &Folder) -> u64 {
    let name = folder.root().file_name().unwrap_or_default().as_bytes();
    1 << 62
        | name.iter().fold(0u64, |digest, byte| digest.wrapping_mul(257).wrapping_add((*byte).into())) >> 2
}

/// Marks this process. Under a hard limit that is too low, its descendants are known only by their parents
/// and their variables.
pub fn put(folder: &Folder) {
    let _ = getrlimit(Resource::RLIMIT_LOCKS)
        .and_then(|(_, hard)| setrlimit(Resource::RLIMIT_LOCKS, of(folder), hard));
}

pub fn is_on(pid: u32, folder: &Folder) -> bool {
    on(pid) == Some(of(folder))
}

/// The mark that a process carries, if any.
pub fn on(pid: u32) -> Option<u64> {
    let limits = std::fs::read_to_string(format!("/proc/{pid}/limits")).unwrap_or_default();
    let soft = limits.lines().find_map(|line| line.strip_prefix("Max file locks")?.split_whitespace().next());
    soft.and_then(|soft| soft.parse().ok())
}
