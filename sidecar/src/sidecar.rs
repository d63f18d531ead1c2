//! `gpuslice sidecar`: the loop that carries out the policy. All that it knows is in the ledger, so it can
//! be killed and started again at any point.

use std::process::ExitCode;
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use gpuslice_api::names::HOST_SHARING_VARIABLE;
use gpuslice_api::{EngineSettings, Key};
use gpuslice_ledger::{Pacing, Snapshot};
use nix::sys::signal::{SigSet, Signal};
use prometheus::Registry;

use crate::cli::SidecarArguments;
use crate::pod::Pod;
use crate::policy::{self, Action};
use crate::run::{self, Lifetime};
use crate::{engine, gauge, metrics, neighbours};

/// Waiters and agents ring the sidecar. These are for what only time changes: idleness, deaths, deadlines.
const TICK: Duration = Duration::from_millis(50);
const BUSY_TICK: Duration = Duration::from_millis(10);
/// While the pod is not busy the grant is read only this often, or when a new one is announced. Reading it costs
/// more than the rest of a round.
const GRANT_TICK: Duration = Duration::from_secs(1);

pub fn serve(arguments: SidecarArguments) -> Result<ExitCode> {
    let swap = std::env::var_os(HOST_SHARING_VARIABLE).map(|_| (Key::Swap, "false"));
    let settings = arguments.settings.read(swap.as_slice())?;
    let pacing = Pacing::from(&settings);
    let mut pod = crate::runs::find()?;
    let (asked, granted) = (settings.cards, pod.grant.cards().len());
    ensure!(
        asked == granted,
        "--cards is {asked}, but the number of cards in the grant {} is {granted}; replace the pod",
        pod.folder.grant_file().display()
    );
    // As pid 1 of its container, the sidecar gets no default action for these.
    let signals = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT]);
    signals.thread_block()?;
    let (ledger, (started, has_started)) = (pod.ledger, mpsc::channel());
    // The first round tells `run` that all is ready. Until then nobody can be waiting for room.
    let is_run = arguments.run_of.is_some();
    let is_awaited = is_run && ledger.sidecar_silence().is_none();
    ledger.set_pacing(pacing);
    let (served, engine) = (pod.clone(), settings.engine);
    let services = thread::Builder::new()
        .spawn(move || serve_the_rest(&served, engine, &arguments, signals, &started))?;
    if !is_awaited || has_started.recv().is_ok() {
        let mut grant_read = (Instant::now(), ledger.grant_bell());
        while !services.is_finished() {
            if is_run && pod.grant.is_arbitrated() {
                neighbours::offer_to_lead(&pod.grant);
            }
            ledger.preside(|| round(&mut pod, pacing, &mut grant_read));
        }
    }
    services.join().map_err(|_| anyhow!("a thread of the sidecar's panicked"))??;
    Ok(ExitCode::SUCCESS)
}

/// All but the ladder, until the run is over. The ladder shares no lock with it, and so never waits for it.
fn serve_the_rest(
    pod: &Pod,
    engine: Option<EngineSettings>,
    arguments: &SidecarArguments,
    signals: SigSet,
    started: &Sender<()>,
) -> Result<()> {
    let gauged = pod.clone();
    thread::Builder::new().spawn(move || gauge::serve(&gauged))?;
    let registry = Registry::new();
    let engine = Arc::new(Mutex::new(Some(engine::start(pod, engine, arguments.run_in.clone(), &registry)?)));
    let drain = move || engine.lock().map(|mut engine| engine.take().map(engine::Running::shut_down)).is_ok();
    if let Some(address) = arguments.metrics_addr {
        metrics::serve(pod.clone(), registry, address)?;
    }
    let drain_on_signal = drain.clone();
    let on_signal = move || signals.wait().map(|_| std::process::exit(i32::from(!drain_on_signal())));
    let Some(command) = arguments.run_of else { return Ok(on_signal()?) };
    thread::Builder::new().spawn(on_signal)?;
    let audited = pod.clone();
    thread::Builder::new().spawn(move || run::audit(audited, command))?;
    let sharing = pod.clone();
    thread::Builder::new().spawn(move || run::share_compute(sharing))?;
    let _ = started.send(());

    let mut lifetime = Lifetime::of(command);
    while !lifetime.is_over(pod) {
        thread::sleep(TICK);
    }
    drain();
    // The user may have removed it already. Another run's sidecar may be putting a file into it.
    let is_refilled = |error: std::io::Error| error.kind() == std::io::ErrorKind::DirectoryNotEmpty;
    let _ = (0..10).find(|_| !std::fs::remove_dir_all(pod.folder.root()).is_err_and(is_refilled));
    neighbours::resign();
    neighbours::stir(&pod.grant);
    Ok(())
}

/// `grant_read` is when the grant was last read, and the count of new grants then.
fn round(pod: &mut Pod, pacing: Pacing, grant_read: &mut (Instant, u32)) -> Duration {
    let (snapshot, bell) = (pod.snapshot(), pod.ledger.grant_bell());
    let busy = is_busy(&snapshot);
    if busy || bell != grant_read.1 || grant_read.0.elapsed() >= GRANT_TICK {
        pod.follow_grant();
        *grant_read = (Instant::now(), bell);
    }
    for action in policy::decide(&snapshot, &pod.bounds(), pacing) {
        match action {
            Action::Order { slot, order } => drop(pod.ledger.order(slot, order)),
            Action::Answer { slot, ticket, verdict } => pod.ledger.answer(slot, ticket, verdict),
        }
    }
    if busy { BUSY_TICK } else { TICK }
}

fn is_busy(snapshot: &Snapshot) -> bool {
    snapshot.processes.iter().any(|process| process.want.is_some() || process.is_leaving())
}
