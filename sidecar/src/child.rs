//! Starting other programs, whatever signals this one was started with ignored.

use std::collections::BTreeMap;
use std::ffi::{CString, OsStr, OsString};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use nix::sys::signal::Signal;

static SIGPIPE_WAS_IGNORED: AtomicBool = AtomicBool::new(false);

/// Rust's runtime ignores SIGPIPE before `main`, and so forgets what it was.
#[ctor::ctor(unsafe)]
fn note_sigpipe() {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let ignored =
        status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    SIGPIPE_WAS_IGNORED.store(ignored.unwrap_or(0) >> (Signal::SIGPIPE as u32 - 1) & 1 == 1, Relaxed);
}

/// Replaces this process with `command`, which gets the signal dispositions that this process got.
pub fn become_command(command: &mut Command) -> io::Error {
    if !SIGPIPE_WAS_IGNORED.load(Relaxed) {
        return command.exec();
    }
    // The standard library's exec would put SIGPIPE back to its default.
    let mut variables: BTreeMap<OsString, OsString> = std::env::vars_os().collect();
    variables.extend(command.get_envs().filter_map(|(name, value)| Some((name.into(), value?.into()))));
    let text = |parts: &[&OsStr]| CString::new(parts.join(OsStr::new("=")).as_bytes()).unwrap_or_default();
    let arguments: Vec<CString> =
        [command.get_program()].into_iter().chain(command.get_args()).map(|word| text(&[word])).collect();
    let environment: Vec<CString> = variables.iter().map(|(name, value)| text(&[name, value])).collect();
    let Err(error) = nix::unistd::execvpe(&text(&[command.get_program()]), &arguments, &environment);
    error.into()
}

/// The few lines that a program writes to standard output and to standard error. Its exit status is not
/// asked for: with SIGCHLD ignored there is none.
pub fn output(command: &mut Command) -> io::Result<(String, String)> {
    fn read(pipe: Option<impl Read>) -> String {
        let mut bytes = Vec::new();
        pipe.map(|mut pipe| pipe.read_to_end(&mut bytes));
        String::from_utf8_lossy(&bytes).trim().into()
    }
    let mut child = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    // Standard error first, because a loader that is debugging fills it.
    let errors = read(child.stderr.take());
    let output = read(child.stdout.take());
    let _ = child.wait();
    Ok((output, errors))
}
