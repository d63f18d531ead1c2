//! What the engine says of itself.

use std::io::{self, Read, Seek};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::net::sockopt::{Timeout, set_socket_timeout};
use serde::{Deserialize, Serialize};

use crate::frame::Kind;
use crate::messages::{Facts, Request, json_frame};
use crate::socket;

/// A stopped sidecar answers nothing.
const PATIENCE: Duration = Duration::from_secs(1);

/// The engine and its models.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Status {
    /// Whether the `engine` setting is on.
    pub enabled: bool,
    /// `running`, or `stopped` until a model is needed.
    pub executor: String,
    /// The executor's interpreter, once it has been chosen.
    pub python: Option<PathBuf>,
    /// How often the executor has ended by itself.
    pub restarts: u64,
    /// Open connections.
    pub callers: usize,
    /// Every model.
    pub models: Vec<ModelStatus>,
}

/// One model.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ModelStatus {
    /// Its name.
    pub name: String,
    /// `unloaded`, `loading`, `ready` or `failed`.
    pub state: String,
    /// How many connections keep it.
    pub holders: usize,
    /// Requests that wait.
    pub queued: usize,
    /// Requests that it has answered.
    pub requests: u64,
    /// Those of them that came in a call slot.
    pub steady: u64,
    /// The batches that it took for them.
    pub batches: u64,
    /// What the executor knows.
    #[serde(flatten)]
    pub facts: Facts,
}

impl Status {
    /// Asks the engine at `path`. The answer comes as a file, as it may be longer than a frame.
    pub fn ask(path: &Path) -> io::Result<Self> {
        let link = socket::connect(path)?;
        rustix::io::ioctl_fionbio(&link, false)?;
        set_socket_timeout(&link, Timeout::Recv, Some(PATIENCE))?;
        socket::send(&link, &json_frame(Kind::Control, &Request::Status), None)?;
        let (_, file) = socket::receive(&link, &mut socket::buffer())?;
        let (mut file, mut text) = (file.ok_or(io::ErrorKind::InvalidData)?, String::new());
        file.rewind()?;
        file.read_to_string(&mut text)?;
        Ok(serde_json::from_str(&text)?)
    }
}
