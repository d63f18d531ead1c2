//! The engine's thread: it moves frames between the sockets and the dispatcher.

use std::collections::HashMap;
use std::io::{self, ErrorKind, Write};
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant, SystemTime};

use gpuslice_api::DeclaredModel;
use prometheus::Registry;
use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::dispatch::{Dispatcher, Effect};
use crate::executor::{Executor, Launcher, Link, explain_failed_start};
use crate::frame::{Frame, Kind};
use crate::messages::{Caller, Code, ModelId, json_frame};
use crate::metrics::Metrics;
use crate::output::STDERR;
use crate::socket;
use crate::status::Status;

/// The most connections. A call in progress has one, and so has each process's hold on a model.
const MAX_CALLERS: u64 = 8192;
/// Descriptors that are kept for the sidecar and for models: each has a link, a snapshot and saved changes.
/// A connection takes two.
const OTHER_FILES: u64 = 512;
/// How long a shutdown waits for the calls that were admitted. Kubernetes allows 30 s by default.
const DRAIN_PATIENCE: Duration = Duration::from_secs(20);
/// How long it then waits for the models' last output to be passed on.
const OUTPUT_PATIENCE: Duration = Duration::from_secs(1);
const TICK: Duration = Duration::from_millis(250);
/// How soon a full link to the executor is tried again.
const SEND_AGAIN: Duration = Duration::from_millis(1);
/// How long it spins for the next frame of a quick call, and the cores that this needs.
const SPIN: Duration = Duration::from_micros(300);
const CORES_FOR_SPINNING: usize = 4;

const LISTENER: u64 = 0;
const STOP: u64 = 1;
const EXECUTOR: u64 = 2;
/// A model's link has this added to its number. Every other number is a caller's.
const MODELS: u64 = 1 << 63;

/// What the sidecar decides.
pub struct Config {
    /// Where to listen.
    pub socket: PathBuf,
    /// If not, every caller is told how to turn it on.
    pub enabled: bool,
    /// The declared models.
    pub models: Vec<DeclaredModel>,
    /// Whether to load them at once, and not at their first use.
    pub eager: bool,
    /// How to start the executor.
    pub launcher: Launcher,
    /// Whether the executor may have waited for card memory since this was last asked.
    pub has_waited: Box<dyn FnMut() -> bool + Send>,
}

/// A running engine.
pub struct Engine {
    stop: OwnedFd,
    thread: JoinHandle<()>,
}

impl Engine {
    /// Returns once callers can connect. Its metrics go in `registry`.
    pub fn start(config: Config, registry: &Registry) -> io::Result<Self> {
        let (stop, stopped) = socket::pair()?;
        let unused = Registry::new();
        let metrics = Metrics::register(if config.enabled { registry } else { &unused });
        let server = Server::new(config, metrics.map_err(io::Error::other)?, stopped)?;
        Ok(Self { stop, thread: thread::Builder::new().name("engine".into()).spawn(|| server.run())? })
    }

    /// Refuses new calls, answers those that it has admitted, and ends the executor.
    pub fn shut_down(self) {
        drop(self.stop);
        let _ = self.thread.join();
    }
}

struct Server {
    config: Config,
    dispatcher: Dispatcher,
    poll: OwnedFd,
    listener: OwnedFd,
    stopped: Option<OwnedFd>,
    callers: HashMap<Caller, OwnedFd>,
    last_caller: Caller,
    max_callers: usize,
    executor: Option<Executor>,
    buffer: Vec<u8>,
}

impl Server {
    fn new(mut config: Config, metrics: Metrics, stopped: OwnedFd) -> io::Result<Self> {
        let may_spin = thread::available_parallelism().is_ok_and(|cores| cores.get() >= CORES_FOR_SPINNING);
        let base = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64;
        let mut dispatcher = Dispatcher::new(config.enabled, may_spin, base, metrics, Instant::now());
        for model in std::mem::take(&mut config.models) {
            let was_changed = config.change_mark(&model.name).exists();
            dispatcher.declare(model, config.eager, was_changed);
        }
        let (poll, listener) = (epoll::create(epoll::CreateFlags::CLOEXEC)?, socket::listen(&config.socket)?);
        // Edge-triggered, so that running out of descriptors does not make the loop spin.
        epoll::add(&poll, &listener, EventData::new_u64(LISTENER), EventFlags::IN | EventFlags::ET)?;
        epoll::add(&poll, &stopped, EventData::new_u64(STOP), EventFlags::IN)?;
        Ok(Self {
            config,
            dispatcher,
            poll,
            listener,
            stopped: Some(stopped),
            callers: HashMap::new(),
            last_caller: EXECUTOR,
            max_callers: (raise_file_limit().saturating_sub(OTHER_FILES) / 2).min(MAX_CALLERS) as usize,
            executor: None,
            buffer: socket::buffer(),
        })
    }

    fn run(mut self) {
        let (mut events, mut deadline) = (Vec::with_capacity(256), None);
        let (mut last_heard, mut last_look) = (Instant::now(), Instant::now());
        while deadline.is_none_or(|deadline| !self.dispatcher.is_drained() && Instant::now() < deadline) {
            self.act();
            let timeout = match self.executor.as_mut().is_none_or(Executor::flush) {
                _ if self.dispatcher.is_quick && last_heard.elapsed() < SPIN => Some(Duration::ZERO),
                false => Some(SEND_AGAIN),
                true => self.dispatcher.needs_ticks().then_some(TICK),
            };
            let timeout = timeout.and_then(|timeout| timeout.try_into().ok());
            let _ = epoll::wait(&self.poll, spare_capacity(&mut events), timeout.as_ref());
            let now = Instant::now();
            self.dispatcher.set_time(now);
            for event in events.drain(..) {
                last_heard = now;
                match event.data.u64() {
                    LISTENER => self.accept(),
                    // It says nothing there, so it has closed the link.
                    EXECUTOR => self.end_executor(),
                    token @ MODELS.. => self.hear_model(token - MODELS),
                    STOP => {
                        (self.stopped, deadline) = (None, Some(now + DRAIN_PATIENCE));
                        self.dispatcher.drain();
                    }
                    caller => self.hear(caller),
                }
            }
            if now - last_look >= TICK {
                last_look = now;
                self.dispatcher.end_a_hang(&mut self.config.has_waited);
                if self.executor.as_mut().is_some_and(Executor::has_ended) {
                    self.end_executor();
                }
            }
        }
        self.act();
        // Its last reports decide which models a later sidecar takes as changed.
        self.finish_executor();
        std::mem::take(&mut self.dispatcher.effects).into_iter().for_each(|effect| self.carry_out(effect));
        STDERR.flush(OUTPUT_PATIENCE);
    }

    fn act(&mut self) {
        loop {
            self.dispatcher.advance();
            if self.dispatcher.effects.is_empty() {
                return;
            }
            while let Some(effect) = self.dispatcher.effects.pop_front() {
                self.carry_out(effect);
            }
        }
    }

    fn carry_out(&mut self, effect: Effect) {
        match effect {
            Effect::ToCaller(caller, message) => self.tell(caller, |link| socket::send(link, &message, None)),
            Effect::Status(caller, status) => self.tell(caller, |link| send_status(link, &status)),
            Effect::CallSlot(caller, file) => {
                let frame = Frame::new(Kind::CallSlot, 0, &[]).encode();
                let _ = self.callers.get(&caller).map(|link| socket::send(link, &frame, Some(&file)));
            }
            Effect::OpenModel(id) => {
                let opened =
                    self.executor.as_mut().map(|executor| watch(&self.poll, executor.open(id)?, MODELS + id));
                if let Some(Err(_)) = opened {
                    self.end_executor();
                }
            }
            Effect::ToModel(id, message, file) => {
                if let Some(link) = self.executor.as_mut().and_then(|executor| executor.models.get_mut(&id)) {
                    link.send(message, file);
                }
            }
            Effect::CloseModel(id) => _ = self.executor.as_mut().map(|executor| executor.models.remove(&id)),
            Effect::EndExecutor => self.end_executor(),
            Effect::MarkChanged(name, true) => _ = std::fs::write(self.config.change_mark(&name), ""),
            Effect::MarkChanged(name, false) => _ = std::fs::remove_file(self.config.change_mark(&name)),
            Effect::StartExecutor(python) => {
                let started = Executor::start((self.config.launcher)(&python)).and_then(|executor| {
                    watch(&self.poll, &executor.link.socket, EXECUTOR).map(|()| executor)
                });
                match started {
                    Ok(executor) => self.executor = Some(executor),
                    Err(error) => self.dispatcher.executor_ended(&explain_failed_start(&python, &error)),
                }
            }
        }
    }

    fn accept(&mut self) {
        while let Ok(link) = socket::accept(&self.listener) {
            self.last_caller += 1;
            if self.callers.len() >= self.max_callers {
                let full =
                    Code::Full.with(format!("the engine has {} connections, its limit", self.max_callers));
                let _ = socket::send(&link, &json_frame(Kind::Failed, &full), None);
            } else if watch(&self.poll, &link, self.last_caller).is_ok() {
                self.callers.insert(self.last_caller, link);
            }
        }
    }

    fn hear(&mut self, caller: Caller) {
        let Some(link) = self.callers.get(&caller) else { return };
        match socket::receive(link, &mut self.buffer) {
            Ok((length, file)) => self.dispatcher.hear_caller(
                caller,
                &self.buffer[..length],
                file.filter(socket::is_memory_file),
            ),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(_) => self.close(caller),
        }
    }

    /// A caller is sent one answer for each request, so one that has no room for it is not reading.
    fn tell(&mut self, caller: Caller, send: impl FnOnce(&OwnedFd) -> io::Result<()>) {
        if self.callers.get(&caller).is_some_and(|link| send(link).is_err()) {
            self.close(caller);
        }
    }

    fn close(&mut self, caller: Caller) {
        self.callers.remove(&caller);
        self.dispatcher.caller_left(caller);
    }

    fn hear_model(&mut self, id: ModelId) {
        let link = self.executor.as_ref().and_then(|executor| executor.models.get(&id));
        if link.is_some_and(|link| pass_on(link, id, &mut self.buffer, &mut self.dispatcher).is_err()) {
            self.end_executor();
        }
    }

    /// Ends the executor, passes on what it had still said, and says how it ended.
    fn finish_executor(&mut self) -> Option<String> {
        let mut executor = self.executor.take()?;
        let how = executor.finish();
        // A call that it answered must not be taken for one that never ran.
        for (id, link) in &executor.models {
            while let Ok(true) = pass_on(link, *id, &mut self.buffer, &mut self.dispatcher) {}
        }
        Some(how)
    }

    fn end_executor(&mut self) {
        let Some(how) = self.finish_executor() else { return };
        let status = how.split(';').next().unwrap_or_default();
        STDERR.write(format!("gpuslice: the engine's executor ended ({status})\n").as_bytes());
        self.dispatcher.executor_ended(&how);
    }
}

impl Config {
    fn change_mark(&self, model: &str) -> PathBuf {
        self.socket.with_file_name(format!("{model}.has-new-weights"))
    }
}

fn watch(poll: &OwnedFd, link: &OwnedFd, token: u64) -> io::Result<()> {
    Ok(epoll::add(poll, link, EventData::new_u64(token), EventFlags::IN)?)
}

/// Passes one frame from a model's link on. Returns whether there was one, or else the link's end.
fn pass_on(link: &Link, id: ModelId, buffer: &mut [u8], dispatcher: &mut Dispatcher) -> io::Result<bool> {
    match socket::receive(&link.socket, buffer) {
        Ok((length, file)) => dispatcher.hear_model(id, &buffer[..length], file),
        Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(false),
        // A peer that closes with frames unread resets the link once. Its last frames follow that.
        Err(error) if error.kind() == ErrorKind::ConnectionReset => {}
        Err(error) => return Err(error),
    }
    Ok(true)
}

fn send_status(link: &OwnedFd, status: &Status) -> io::Result<()> {
    let mut file = socket::memory_file()?;
    file.write_all(&serde_json::to_vec(status)?)?;
    socket::send(link, &json_frame(Kind::Control, &()), Some(&file))
}

/// Returns the limit on open files, after raising it as far as it may go. The executor inherits it.
fn raise_file_limit() -> u64 {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let wanted = maximum.unwrap_or(u64::MAX).min(8 * MAX_CALLERS);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), maximum });
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}
