//! Runs each case in a process of its own, several at a time.

use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode, Stdio};
use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

use crate::cases::{self, Case, Mode};
use crate::check;

/// The flag with which the program runs one case in its own process.
pub const INSIDE: &str = "--inside";

const TRACE: &str = "> ";
const TIMEOUT: Duration = Duration::from_secs(60);
const AT_ONCE: usize = 8;

/// Notes a call. The runner shows the last few if the case hangs or crashes.
pub fn trace(call: &str) {
    let _ = io::stderr().write_all(format!("{TRACE}{call}\n").as_bytes());
}

pub fn command(name: &str) -> Command {
    let mut command = Command::new(std::env::current_exe().expect("the program has a path"));
    command.args([INSIDE, name]);
    command
}

pub fn run_here(name: &str) -> ExitCode {
    // SAFETY: `alarm` takes no pointers. It ends this process if the runner was interrupted.
    unsafe { libc::alarm(2 * TIMEOUT.as_secs() as u32) };
    (cases::all().find(|case| case.name == name).expect("there is such a case").run)();
    ExitCode::from(u8::from(check::failed()))
}

fn passes(case: &Case) -> bool {
    let start = Instant::now();
    let mut child =
        command(case.name).process_group(0).stderr(Stdio::piped()).spawn().expect("the case starts");
    let errors = child.stderr.take().expect("its errors are piped");
    let output = thread::spawn(|| io::read_to_string(errors));
    let status = loop {
        match child.try_wait().expect("the case is a child") {
            None if start.elapsed() < TIMEOUT => thread::sleep(Duration::from_millis(5)),
            status => break status,
        }
    };
    if status.is_none() {
        // SAFETY: `kill` takes no pointers. The child is not reaped, so the group is still the case's own.
        unsafe { libc::kill(-(child.id() as i32), libc::SIGKILL) };
    }
    let _ = child.wait();
    let output = output.join().ok().and_then(Result::ok).unwrap_or_default();
    let calls: Vec<_> = output.lines().filter_map(|line| line.strip_prefix(TRACE)).collect();
    let last = calls[calls.len().saturating_sub(6)..].join(", ");
    let verdict = match status {
        Some(status) if status.success() => "ok".into(),
        Some(status) if status.code() == Some(1) => "FAILED".into(),
        Some(status) => format!("FAILED ({status} after {last})"),
        None => format!("FAILED (timed out after {last})"),
    };
    let findings: String = output.split_inclusive('\n').filter(|line| !line.starts_with(TRACE)).collect();
    print!("{verdict} {} {:.1}s\n{findings}", case.name, start.elapsed().as_secs_f32());
    verdict == "ok"
}

pub fn run_all(words: &[String]) -> ExitCode {
    let wanted =
        |case: &&Case| words.is_empty() || words.iter().any(|word| case.name.contains(word.as_str()));
    let of = |mode| cases::all().filter(wanted).filter(move |case| case.mode == mode);
    let queue = Mutex::new(of(Mode::Together));
    let next = || queue.lock().expect("no worker panics").next();
    let mut results: Vec<bool> = thread::scope(|scope| {
        let work = || std::iter::from_fn(next).map(passes).collect::<Vec<_>>();
        let workers: Vec<_> = (0..AT_ONCE).map(|_| scope.spawn(work)).collect();
        workers.into_iter().flat_map(|worker| worker.join().expect("no worker panics")).collect()
    });
    results.extend(of(Mode::Alone).map(passes));
    let passed = results.iter().filter(|&&passed| passed).count();
    println!("{passed} passed, {} failed", results.len() - passed);
    ExitCode::from(u8::from(passed == 0 || passed < results.len()))
}
