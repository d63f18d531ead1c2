//! What `/proc/PID/stat` says of a process.

use std::os::unix::fs::MetadataExt;
use std::{fs, io};

/// `PF_EXITING`, in its flags.
const EXITING: u64 = 4;

/// The fields that tell whose child a process is, and how far it is through its exit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stat {
    /// Its parent's pid.
    pub parent: u32,
    /// Its main thread has begun to end.
    pub exiting: bool,
    /// Its main thread has ended.
    pub zombie: bool,
    /// How many threads it has, the main one included.
    pub threads: u64,
}

impl Stat {
    /// Reads it. The error is `NotFound` if there is no such process.
    pub fn of(pid: u32) -> io::Result<Self> {
        let text = fs::read(format!("/proc/{pid}/stat"))?;
        Self::parse(&String::from_utf8_lossy(&text)).ok_or(io::ErrorKind::InvalidData.into())
    }

    /// The fields follow the command's name, which may hold anything.
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let fields: Vec<&str> = text.rsplit_once(')')?.1.split_whitespace().collect();
        let number = |index: usize| fields.get(index)?.parse::<u64>().ok();
        Some(Self {
            parent: number(1)?.try_into().ok()?,
            exiting: number(6)? & EXITING != 0,
            zombie: matches!(*fields.first()?, "Z" | "X"),
            threads: number(17)?,
        })
    }
}

/// This process's pid namespace, if `/proc` shows that namespace's pids.
pub fn pid_namespace() -> Option<u64> {
    let own: u32 = fs::read_link("/proc/self").ok()?.to_str()?.parse().ok()?;
    let namespace = fs::metadata("/proc/self/ns/pid").ok()?.ino();
    (own == std::process::id() && namespace != 0).then_some(namespace)
}
