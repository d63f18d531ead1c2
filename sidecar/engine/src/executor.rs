//! The executor's process, and the links to it: one on which it is given the others, and one for each model.

use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command};
use std::sync::{Arc, Mutex};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process_group};

use crate::messages::ModelId;
use crate::output::{PIECE, STDERR};
use crate::socket;

/// The interpreter for declared models, unless a caller has named its own.
pub const DEFAULT_PYTHON: &str = "python3";
/// How much of its latest output explains its end.
const LAST_WORDS: usize = 2000;
/// One that has closed its link gets this long to exit with a status of its own.
const EXIT_PATIENCE: Duration = Duration::from_millis(300);

/// Makes the command that runs an interpreter under the pod's budget.
pub type Launcher = Box<dyn Fn(&Path) -> Command + Send>;

pub struct Link {
    pub socket: OwnedFd,
    /// What the socket had no room for while the executor was busy.
    unsent: VecDeque<(Vec<u8>, Option<Arc<File>>)>,
}

impl Link {
    fn new(socket: OwnedFd) -> Self {
        Self { socket, unsent: VecDeque::new() }
    }

    pub fn send(&mut self, message: Vec<u8>, file: Option<Arc<File>>) {
        self.unsent.push_back((message, file));
        self.flush();
    }

    /// Sends what there is room for, and returns whether that was all. A broken link shows when it is read.
    fn flush(&mut self) -> bool {
        while let Some((message, file)) = self.unsent.front() {
            if socket::send(&self.socket, message, file.as_deref()).is_err() {
                return false;
            }
            self.unsent.pop_front();
        }
        true
    }
}

pub struct Executor {
    child: Child,
    pub link: Link,
    pub models: BTreeMap<ModelId, Link>,
    output: Arc<Mutex<VecDeque<u8>>>,
}

impl Executor {
    pub fn start(mut command: Command) -> io::Result<Self> {
        let ((link, far_end), (mut reader, writer)) = (socket::pair()?, io::pipe()?);
        command.args(["-u", "-m", "gpuslice._executor"]).process_group(0);
        let child = command.stdin(far_end).stdout(writer.try_clone()?).stderr(writer).spawn()?;
        let executor = Self { child, link: Link::new(link), models: BTreeMap::new(), output: Arc::default() };
        let latest = executor.output.clone();
        thread::Builder::new().spawn(move || {
            let mut piece = [0; PIECE];
            while let Ok(length @ 1..) = reader.read(&mut piece) {
                STDERR.write(&piece[..length]);
                if let Ok(mut latest) = latest.lock() {
                    latest.extend(&piece[..length]);
                    let excess = latest.len().saturating_sub(LAST_WORDS);
                    latest.drain(..excess);
                }
            }
        })?;
        Ok(executor)
    }

    /// Makes a link for a model. The executor starts a thread for each link that it is given.
    pub fn open(&mut self, model: ModelId) -> io::Result<&OwnedFd> {
        let (link, far_end) = socket::pair()?;
        self.link.send(model.to_le_bytes().into(), Some(Arc::new(far_end.into())));
        Ok(&self.models.entry(model).insert_entry(Link::new(link)).into_mut().socket)
    }

    /// Returns whether all that was waiting has been sent.
    pub fn flush(&mut self) -> bool {
        self.models.values_mut().fold(self.link.flush(), |all, link| link.flush() & all)
    }

    /// A child of its own may keep the link open after it has ended.
    pub fn has_ended(&mut self) -> bool {
        !matches!(self.child.try_wait(), Ok(None))
    }

    /// Ends it, and says how it had ended.
    pub fn finish(&mut self) -> String {
        let _ = rustix::net::shutdown(&self.link.socket, rustix::net::Shutdown::Both);
        let began = Instant::now();
        // Its output is whole once the thread that reads it has let go.
        while !(self.has_ended() && Arc::strong_count(&self.output) == 1) && began.elapsed() < EXIT_PATIENCE {
            sleep(EXIT_PATIENCE / 100);
        }
        let status = self.kill().map_or_else(|_| "status unknown".into(), |status| status.to_string());
        let output =
            self.output.lock().map(|mut output| output.make_contiguous().to_vec()).unwrap_or_default();
        match String::from_utf8_lossy(&output).trim() {
            "" => status,
            words => format!("{status}; its last output was:\n{words}"),
        }
    }

    fn kill(&mut self) -> io::Result<std::process::ExitStatus> {
        let _ = kill_process_group(Pid::from_child(&self.child), Signal::KILL);
        self.child.wait()
    }
}

impl Drop for Executor {
    fn drop(&mut self) {
        if !self.has_ended() {
            let _ = self.kill();
        }
    }
}

pub fn explain_failed_start(python: &Path, error: &io::Error) -> String {
    let mend =
        if error.kind() == ErrorKind::NotFound { "; the engine needs a Python with numpy" } else { "" };
    format!("cannot start {}: {error}{mend}", python.display())
}
