//! The JSON of control frames and failures.

use std::path::PathBuf;

use gpuslice_api::ModelOptions;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::frame::{Frame, Kind};

/// Names one copy of a model in the executor.
pub type ModelId = u64;
/// Names what one `share` or one declaration gave, for as long as this engine runs, and in no other.
pub type ShareId = u64;
/// Names a connection.
pub type Caller = u64;

/// A caller's interpreter, which the executor is started with if it is the first.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Python {
    /// Its `sys.executable`.
    pub executable: PathBuf,
    /// Its `sys.path`.
    pub path: Vec<String>,
}

/// From a caller.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "op", rename_all = "kebab-case")]
pub enum Request {
    /// Load the snapshot in the frame's file, and hold it. Answered with [`Held`] once it is loaded.
    Share(Sharing),
    /// Keep a model for as long as this connection is open. Answered with [`Held`].
    Hold { id: Option<ShareId>, name: String, python: Python },
    /// A proxy of the held model is on its way to another process. It has no answer.
    KeepAlive,
    /// Answered with the `Status`.
    Status,
    /// Look up a model that has a name of its own. Answered with [`Held`], and holds nothing.
    Find { name: String },
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Sharing {
    pub name: Option<String>,
    /// What to call it if it has no name.
    pub class: String,
    pub options: ModelOptions,
    pub python: Python,
    /// Snapshots with equal digests are equal.
    pub digest: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Held {
    pub id: ShareId,
    pub name: String,
    pub declared: bool,
    pub ready: bool,
    pub options: ModelOptions,
}

/// To the executor, on a model's link.
#[derive(Debug, Serialize)]
#[serde(tag = "op", rename_all = "kebab-case")]
pub enum Order<'a> {
    /// The frame's file has changes that an earlier executor saved. These come before `Load`, oldest first.
    Saved { number: u64 },
    /// From `function`, or else from the frame's file.
    Load { name: &'a str, function: Option<&'a str>, options: &'a ModelOptions, path: &'a [String] },
}

/// From the executor, on a model's link.
#[derive(Debug, Deserialize)]
#[serde(tag = "op", rename_all = "kebab-case")]
pub enum Report {
    Loaded {
        failure: Option<Failure>,
    },
    /// In place of `Loaded`: the saved changes do not fit the model as it was built this time.
    Unrestorable,
    Facts {
        facts: Facts,
    },
    /// A call of this share has changed the model, so the other shares need a copy of their own.
    Changed {
        by: ShareId,
    },
    /// Calls are about to be answered whose changes, if they made any, have not been saved.
    Unsaved,
    /// All changes are in the files with these numbers. The frame's file, if there is one, has the last number.
    Saved {
        numbers: Vec<u64>,
    },
    /// A kernel has spoiled the context, which only a new process can mend. The model's own code has `begun`
    /// for some calls, which must not run again.
    Spoiled {
        failure: Failure,
        begun: Vec<Caller>,
        /// Calls in slots, of which the engine knows nothing, may have been on the card too.
        #[serde(default)]
        has_slots: bool,
    },
    /// The calls that were answered in their slots, since the last such report.
    Steady {
        tallies: Vec<Tally>,
    },
}

/// The batches of one size.
#[derive(Debug, Deserialize)]
pub struct Tally {
    pub size: u64,
    pub batches: u64,
    /// In nanoseconds: the sum of their calls' waits, and of their own times.
    pub waited: u64,
    pub computed: u64,
}

/// What the executor knows of a model.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Facts {
    /// `card` or `cpu`, where it runs; or `host`, where it waits for its next request.
    pub device: String,
    /// `untested`, `yes`, `no`, or `some` when that depends on the call.
    pub batching: String,
    /// How many CUDA graphs it has.
    pub graphs: u32,
    /// Sentences for people, such as why it is not batched.
    pub notes: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Code {
    /// The request is wrong.
    Invalid,
    /// There is no such model.
    Unknown,
    /// A queue or a table is full.
    Full,
    /// The model raised an exception.
    Model,
    /// The engine is off, is shutting down or lost its executor.
    Unavailable,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    pub code: Code,
    pub message: String,
    /// What the executor tells a Python caller besides, such as the exception's type.
    #[serde(default)]
    pub detail: Value,
}

impl Code {
    pub fn with(self, message: impl ToString) -> Failure {
        Failure { code: self, message: message.to_string(), detail: Value::Null }
    }
}

pub fn json_frame(kind: Kind, message: &impl Serialize) -> Vec<u8> {
    Frame::new(kind, 0, &serde_json::to_vec(message).unwrap_or_default()).encode()
}
