//! All of the engine's decisions, with no I/O: frames go in, and [`Effect`]s come out.
//!
//! `calls` follows a call from admission to its reply, `models` a model from loading to release, `shares`
//! who holds it, and `supervision` the executor's life.

mod calls;
mod model;
mod models;
mod shares;
mod state;
mod supervision;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use serde::Serialize;

use self::model::Model;
use self::shares::Share;
use self::supervision::Spoiled;
use crate::frame::{Frame, Kind};
use crate::messages::{Caller, Code, Failure, ModelId, Python, Request, ShareId, json_frame};
use crate::metrics::Metrics;
use crate::queue::Call;
use crate::status::Status;

pub enum Effect {
    ToCaller(Caller, Vec<u8>),
    Status(Caller, Status),
    /// Pass the socket of a slot on. If that fails, the caller does without.
    CallSlot(Caller, File),
    /// Have the executor start a thread for this model, with a link of its own.
    OpenModel(ModelId),
    ToModel(ModelId, Vec<u8>, Option<Arc<File>>),
    /// Close the link, at which the executor releases the model.
    CloseModel(ModelId),
    StartExecutor(PathBuf),
    /// End it, pass on what it had still said, and then call `executor_ended`.
    EndExecutor,
    /// Note, where a later sidecar finds it, whether this declared model may differ from what its function builds.
    MarkChanged(String, bool),
}

#[derive(Default)]
struct Connection {
    segment: Option<Arc<File>>,
    /// The models whose threads have the segment.
    attached: Vec<ModelId>,
    holds: Option<ShareId>,
    /// It has a call in the queue or in flight.
    calling: bool,
    /// When it closed. It is kept until its call in flight has ended.
    closed: Option<Instant>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Executor {
    Stopped,
    Running,
    Ending,
}

pub struct Dispatcher {
    pub effects: VecDeque<Effect>,
    /// Calls come and go so quickly that waking a thread would be much of their time.
    pub is_quick: bool,
    now: Instant,
    enabled: bool,
    /// There are cores to spare for spinning.
    may_spin: bool,
    draining: bool,
    connections: HashMap<Caller, Connection>,
    models: BTreeMap<ModelId, Model>,
    last_model: ModelId,
    shares: BTreeMap<ShareId, Share>,
    last_share: ShareId,
    /// Some share may have no holder.
    has_unheld: bool,
    in_flight: HashMap<Caller, (ModelId, Call)>,
    executor: Executor,
    /// When the executor was last seen to wait for card memory.
    waited: Instant,
    spoiled: Option<Spoiled>,
    python: Option<Python>,
    metrics: Metrics,
}

impl Dispatcher {
    /// Shares are numbered from `base`, so that the numbers of an earlier sidecar's name nothing here.
    pub fn new(enabled: bool, may_spin: bool, base: ShareId, metrics: Metrics, now: Instant) -> Self {
        Self {
            effects: VecDeque::new(),
            is_quick: false,
            now,
            enabled,
            may_spin,
            draining: false,
            connections: HashMap::new(),
            models: BTreeMap::new(),
            last_model: 0,
            shares: BTreeMap::new(),
            last_share: base,
            has_unheld: false,
            in_flight: HashMap::new(),
            waited: now,
            spoiled: None,
            executor: Executor::Stopped,
            python: None,
            metrics,
        }
    }

    pub fn set_time(&mut self, now: Instant) {
        self.now = now;
    }

    /// Acts on all that has been heard. Calls that were heard together can share a batch.
    pub fn advance(&mut self) {
        self.advance_models();
        self.advance_calls();
    }

    /// Whether the passing of time alone can change anything.
    pub fn needs_ticks(&self) -> bool {
        self.executor != Executor::Stopped || self.models.values().any(Model::has_a_timer)
    }

    /// Refuses all that is new.
    pub fn drain(&mut self) {
        self.draining = true;
        for (id, _) in self.models.iter().filter(|(_, model)| model.is_loaded()) {
            self.effects.push_back(Effect::ToModel(*id, Frame::new(Kind::CallSlot, 0, &[]).encode(), None));
        }
    }

    pub fn is_drained(&self) -> bool {
        self.in_flight.is_empty() && self.models.values().all(|model| model.queue.is_empty())
    }

    pub fn hear_caller(&mut self, caller: Caller, message: &[u8], file: Option<File>) {
        self.connections.entry(caller).or_default();
        let heard = Frame::parse(message).map_err(|error| Code::Invalid.with(error)).and_then(|frame| {
            match frame.kind {
                Kind::Call => self.admit(caller, &frame, file),
                Kind::Control => self.serve(caller, frame.tail, file),
                Kind::Answer => {
                    self.pass_answer(caller, frame.tail);
                    Ok(())
                }
                other => {
                    Err(Code::Invalid.with(format!("a caller cannot send a frame of the kind {other:?}")))
                }
            }
        });
        if let Err(failure) = heard {
            self.fail(caller, &failure);
        }
    }

    pub fn caller_left(&mut self, caller: Caller) {
        let Some(connection) = self.connections.get_mut(&caller) else { return };
        connection.closed = Some(self.now);
        let is_calling = connection.calling;
        connection.holds.take().into_iter().for_each(|share| self.let_go(share));
        if is_calling {
            self.models
                .values_mut()
                .for_each(|model| _ = model.take_queued(|call| call.entry.caller == caller));
            self.pass_answer(caller, &[]);
        }
        self.forget_if_gone(caller);
    }

    /// A frame that makes no sense ends the executor, as what it has answered is then unknown.
    pub fn hear_model(&mut self, id: ModelId, message: &[u8], file: Option<File>) {
        if self.follow_model(id, message, file).is_none() {
            self.end_executor();
        }
    }

    fn follow_model(&mut self, id: ModelId, message: &[u8], file: Option<File>) -> Option<()> {
        let frame = Frame::parse(message).ok()?;
        match frame.kind {
            Kind::Done => self.done(id, &frame),
            Kind::Failed => self.failed(id, &frame, &serde_json::from_slice(frame.tail).ok()?),
            Kind::Again => self.again(&frame),
            Kind::Ask => self.ask(id, &frame),
            Kind::CallSlot => self.effects.extend(file.map(|file| Effect::CallSlot(frame.number, file))),
            Kind::Control => self.note(id, serde_json::from_slice(frame.tail).ok()?, file),
            Kind::Call | Kind::Reply | Kind::Batch | Kind::Attach | Kind::Detach | Kind::Answer => {
                return None;
            }
        }
        Some(())
    }

    fn serve(&mut self, caller: Caller, json: &[u8], file: Option<File>) -> Result<(), Failure> {
        let request = serde_json::from_slice(json).map_err(|error| Code::Invalid.with(error))?;
        if !matches!(request, Request::Status | Request::KeepAlive) {
            self.check_open()?;
        }
        match request {
            Request::Status => self.effects.push_back(Effect::Status(caller, self.status())),
            Request::KeepAlive => self.keep_alive(caller),
            Request::Find { name } => self.find(caller, &name)?,
            Request::Hold { id, name, python } => self.hold(caller, id, &name, python)?,
            Request::Share(sharing) => {
                let file =
                    file.ok_or_else(|| Code::Invalid.with("the request came with no shared memory"))?;
                self.share(caller, sharing, file)?;
            }
        }
        Ok(())
    }

    fn check_open(&self) -> Result<(), Failure> {
        match (self.enabled, self.draining) {
            (false, _) => Err(Code::Unavailable.with(
                "the engine is off here; give the pod the annotation gpuslice.io/engine: \"true\", or the run --engine true",
            )),
            (_, true) => Err(Code::Unavailable.with("the engine is shutting down")),
            _ => Ok(()),
        }
    }

    fn status(&self) -> Status {
        let holders = |id| self.shares_of(id).map(|(_, share)| share.holders).sum();
        Status {
            enabled: self.enabled,
            executor: if self.executor == Executor::Stopped { "stopped" } else { "running" }.into(),
            python: self.python.as_ref().map(|python| python.executable.clone()),
            restarts: self.metrics.restarts.get(),
            callers: self.connections.len() - 1,
            models: self.models.iter().map(|(id, model)| model.status(holders(*id))).collect(),
        }
    }

    fn answer(&mut self, caller: Caller, answer: &impl Serialize) {
        self.effects.push_back(Effect::ToCaller(caller, json_frame(Kind::Control, answer)));
    }

    fn fail(&mut self, caller: Caller, failure: &Failure) {
        self.effects.push_back(Effect::ToCaller(caller, json_frame(Kind::Failed, failure)));
    }
}
