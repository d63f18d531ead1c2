//! Starting and stopping the engine, and the environment of its executor.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use gpuslice_api::names::EXECUTOR_VARIABLE;
use gpuslice_api::{EngineSettings, Grpc};
use gpuslice_engine::{Config, DEFAULT_PYTHON, Engine, Gateway, Launcher};
use gpuslice_ledger::{Ledger, Note, Process};
use prometheus::Registry;

use crate::pod::Pod;
use crate::port;
use crate::shim::Environment;

pub struct Running {
    engine: Engine,
    gateway: Option<Gateway>,
}

/// `run_in` is the working folder of a run's command. With no `settings` the engine only says that it is off.
pub fn start(
    pod: &Pod,
    settings: Option<EngineSettings>,
    run_in: Option<PathBuf>,
    registry: &Registry,
) -> Result<Running> {
    let (socket, enabled) = (pod.folder.engine_socket(), settings.is_some());
    let EngineSettings { models, grpc, .. } = settings.unwrap_or_default();
    let listener =
        if let Grpc::At(address) = grpc { Some(port::listen("--grpc-addr", address)?) } else { None };
    // In a run, the first caller names the interpreter. A gRPC caller has none to name.
    let eager = run_in.is_none() || listener.is_some();
    let (launcher, has_waited) = (launcher(pod, run_in)?, Box::new(has_waited(pod.ledger)));
    let config = Config { socket: socket.clone(), enabled, models, eager, launcher, has_waited };
    let engine =
        Engine::start(config, registry).with_context(|| format!("cannot listen on {}", socket.display()))?;
    Ok(Running { engine, gateway: listener.map(|listener| Gateway::start(listener, socket)).transpose()? })
}

impl Running {
    pub fn shut_down(self) {
        self.engine.shut_down();
        self.gateway.into_iter().for_each(Gateway::shut_down);
    }
}

/// A process whose limit was lowered waits with no want, and then only the pod's paused time shows it.
fn has_waited(ledger: Ledger) -> impl FnMut() -> bool {
    let mut paused = ledger.counters().paused;
    move || {
        let waits = |process: &Process| process.notes.has(Note::Executor) && process.want.is_some();
        let before = std::mem::replace(&mut paused, ledger.counters().paused);
        paused != before || ledger.snapshot(0).processes.iter().any(waits)
    }
}

/// The sidecar runs without the shim, since it needs the real NVML. So it gives the shim to the executor.
fn launcher(pod: &Pod, run_in: Option<PathBuf>) -> Result<Launcher> {
    let environment = match run_in {
        Some(_) => Environment::for_run(&pod.folder, &pod.grant, None)?,
        None => Environment::for_pod(&pod.folder),
    };
    let given = std::env::var_os("PYTHONPATH").filter(|path| !path.is_empty());
    let path = std::env::join_paths(
        [pod.folder.python_dir()].into_iter().chain(given.iter().flat_map(std::env::split_paths)),
    )?;
    Ok(Box::new(move |python| {
        let beside = own_python().filter(|_| python == Path::new(DEFAULT_PYTHON));
        let mut command = environment.command(beside.as_deref().unwrap_or(python));
        command.env("PYTHONPATH", &path).env(EXECUTOR_VARIABLE, "1");
        run_in.iter().filter(|folder| folder.is_dir()).for_each(|folder| _ = command.current_dir(folder));
        command
    }))
}

/// The interpreter of the virtual environment that this program was installed in, which has its package.
fn own_python() -> Option<PathBuf> {
    let python = std::env::current_exe().ok()?.with_file_name(DEFAULT_PYTHON);
    python.parent()?.with_file_name("pyvenv.cfg").exists().then_some(python)
}
