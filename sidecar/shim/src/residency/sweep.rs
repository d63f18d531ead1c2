//! The steps that call into Python, on a thread of their own: emptying caches, and moving idle models.
//!
//! A framework can block for as long as it likes, on its own lock or on the GIL. The agent only waits
//! for this thread until a deadline, and starts no other until it ends.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU8, fence};
use std::time::Duration;

use gpuslice_ledger::Outcome;

use super::python;
use super::quiet::FREEING;
use crate::accounting::Accounting;
use crate::driver::cuda::Relaxed;
use crate::driver::table::Lane;
use crate::gate;
use crate::os::{self, duty, heap};

/// How long the start of a graph capture waits for a sweep to end.
const CAPTURE_PATIENCE: Duration = Duration::from_secs(2);

/// One way to sweep.
pub type Job = fn(&Accounting) -> Outcome;

static RUNNING: AtomicBool = AtomicBool::new(false);
static OUTCOME: AtomicU8 = AtomicU8::new(0);

pub fn after_fork() {
    RUNNING.store(false, SeqCst);
}

pub fn is_running() -> bool {
    RUNNING.load(SeqCst)
}

/// How the last sweep ended, if it has.
pub fn outcome() -> Option<Outcome> {
    if is_running() { None } else { Outcome::from_number(OUTCOME.load(SeqCst).into()) }
}

/// Waits for a sweep to stop freeing. The caller has counted its capture, so none will begin.
pub fn make_way_for_capture() {
    if !gate::on_our_thread() {
        fence(SeqCst);
        os::within(CAPTURE_PATIENCE, || !FREEING.load(SeqCst));
    }
}

/// Begins `job`, unless another is running. The agent is rung when it ends.
pub fn begin(accounting: &'static Accounting, job: Job) -> bool {
    let end = move |outcome: Outcome| {
        OUTCOME.store(outcome as u8, SeqCst);
        RUNNING.store(false, SeqCst);
        accounting.seat.ring_agent();
    };
    if RUNNING.swap(true, SeqCst) {
        return false;
    }
    let sweeper = move || {
        gate::register(true);
        end(job(accounting));
    };
    if os::spawn(c"gpuslice-sweep", sweeper).is_err() {
        end(Outcome::Failed);
    }
    true
}

pub fn empty_caches(accounting: &Accounting) -> Outcome {
    // A CuPy graph uses blocks that are back in CuPy's pool. PyTorch keeps a graph's blocks apart.
    free_by(accounting, || {
        if accounting.books().has_captured { "empty_caches_but_cupy" } else { "empty_caches" }
    })
}

pub fn move_models(accounting: &Accounting) -> Outcome {
    free_by(accounting, || "move_idle_models")
}

pub fn trim_host(accounting: &Accounting) -> Outcome {
    heap::trim();
    if accounting.books().contexts.is_empty() {
        Outcome::Done
    } else {
        ask_frameworks(accounting, || "empty_pinned_caches")
    }
}

/// Calls a function that frees card memory, and brings the books up to date.
fn free_by(accounting: &Accounting, function: impl FnOnce() -> &'static str) -> Outcome {
    let trim_pools = || {
        let trim = || accounting.cards.iter().for_each(|card| accounting.trim_pools(card));
        freeing(accounting, || duty::unless_exiting(trim).is_some())
    };
    // The pools go first as well, in case the interpreter never answers.
    trim_pools();
    let outcome = ask_frameworks(accounting, function);
    trim_pools();
    freeing(accounting, || duty::unless_exiting(|| accounting.measure_all()).is_some());
    outcome
}

/// Calls a function of `frameworks.py` with the devices that have a primary context.
fn ask_frameworks(accounting: &Accounting, function: impl FnOnce() -> &'static str) -> Outcome {
    let ask = |interpreter: &python::Interpreter| {
        let primaries: Vec<_> =
            accounting.books().contexts.iter().filter(|entry| entry.primary).copied().collect();
        let devices: Vec<i32> = primaries.iter().map(|entry| entry.device.0).collect();
        // On a thread with no context, the CUDA runtime would create one on device 0.
        let _relaxed = primaries.first().map(|entry| (entry.context.make_current(), Relaxed::new()));
        interpreter.call(function(), &devices)
    };
    python::with_interpreter(|interpreter| freeing(accounting, || ask(interpreter))).unwrap_or(Outcome::Done)
}

/// Runs `work`, which calls the driver, unless a capture is open or the process is parked. Neither
/// begins meanwhile. Waiting for the GIL is no part of this, so that it prevents no park.
fn freeing(accounting: &Accounting, work: impl FnOnce() -> bool) -> Outcome {
    FREEING.store(true, SeqCst);
    fence(SeqCst);
    let may = accounting.books().captures == 0 && !Lane::Light.is_closed();
    let outcome = match may.then(work) {
        None => Outcome::Blocked,
        Some(true) => Outcome::Done,
        Some(false) => Outcome::Failed,
    };
    FREEING.store(false, SeqCst);
    outcome
}
