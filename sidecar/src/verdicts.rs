//! Telling a run's process what is wrong with it, and ending it.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;

use nix::fcntl::OFlag;
use nix::sys::signal::{self, Signal};
use nix::unistd::Pid;

/// Writes to the process's own standard error, unless that would block.
pub fn tell(pid: u32, what: &str) {
    let flags = OFlag::O_NONBLOCK | OFlag::O_NOCTTY;
    let errors = File::options().append(true).custom_flags(flags.bits()).open(format!("/proc/{pid}/fd/2"));
    let _ = errors
        .and_then(|mut errors| errors.write_all(format!("gpuslice: process {pid} {what}\n").as_bytes()));
}

pub fn kill(pid: u32, why: &str) {
    tell(pid, why);
    let _ = i32::try_from(pid).map(|pid| signal::kill(Pid::from_raw(pid), Signal::SIGKILL));
}
