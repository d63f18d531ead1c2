//! The steps that call into Python, on a thread of their own: emptying caches, and moving idle models.
//!
//! A framework can block for as long as it likes, on its own lock or on the GIL. The agent only waits
//! for this thread until a deadline, and starts no other until it ends.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU8, fence};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use gpuslice_ledger::{Outcome, Step};

use super::hold;
use super::python::{self, Interpreter};
use super::quiet::FREEING;
use crate::accounting::Accounting;
use crate::driver::cuda::Relaxed;
use crate::driver::table::Lane;
use crate::gate;
use crate::os::{self, duty, heap};

/// How long the start of a graph capture waits for a sweep to end.
const CAPTURE_PATIENCE: Duration = Duration::from_secs(2);

/// How long an allocation waits for the GIL, to learn whether PyTorch would ask again. With no answer, a
/// sibling may be moved off the card for memory that lies in this process's own cache.
const QUESTION_PATIENCE: Duration = Duration::from_millis(500);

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
pub fn begin(
    accounting: &'static Accounting,
    job: impl FnOnce(&Accounting) -> Outcome + Send + 'static,
) -> bool {
    let end = move |outcome: Outcome| {
        OUTCOME.store(outcome as u8, SeqCst);
        RUNNING.store(false, SeqCst);
        accounting.slot.ring_agent();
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

/// Only an `urgent` sweep holds launches back until queued work has ended.
pub fn empty_caches(accounting: &Accounting, urgent: bool) -> Outcome {
    free_by(accounting, |python, devices| {
        // The application goes first, since what it drops lands in the frameworks' caches.
        python.call("relieve_pressure", devices);
        free_caches(accounting, python, "empty_caches", devices, urgent)
    })
}

/// Calls a `function` that empties some of the frameworks' caches.
fn free_caches(
    accounting: &Accounting,
    python: &Interpreter,
    function: &str,
    devices: &[i32],
    urgent: bool,
) -> Outcome {
    // A graph goes on using blocks that are back in a cache.
    if accounting.books().has_captured || !python.is_true("has_caches") {
        return Outcome::Done;
    }
    let patience = if urgent { accounting.pod.ledger.pacing().step_timeout / 2 } else { Duration::ZERO };
    hold::once_drained(accounting, patience, || python.call(function, devices)).unwrap_or(Outcome::Busy)
}

/// Empties the frameworks' caches for an allocation of the calling thread's. That thread may hold the
/// application's locks, so its callbacks are left out.
pub(super) fn empty_own_caches(accounting: &'static Accounting) {
    if python::another_thread_can_run() {
        empty_within(accounting, accounting.pod.ledger.pacing().step_timeout);
    }
}

/// The same from any thread, which waits for `patience` at most.
pub(super) fn empty_within(accounting: &'static Accounting, patience: Duration) {
    let job = |accounting: &Accounting| {
        let before = accounting.charged();
        let outcome = free_by(accounting, |python, devices| {
            free_caches(accounting, python, "empty_caches", devices, true)
        });
        accounting.pod.ledger.count_reclaim(Step::Caches, before - accounting.charged());
        outcome
    };
    if begin(accounting, job) {
        os::within(patience, || !is_running());
    }
}

/// Whether PyTorch is known to empty its cache and ask again after a refusal. It does not while it fills a
/// private pool. Another thread asks, since the caller holds the allocator's lock and must not wait for the GIL.
pub(super) fn pytorch_would_retry(accounting: &'static Accounting) -> bool {
    let answer = Arc::new(OnceLock::new());
    let given = answer.clone();
    let job = move |_: &Accounting| {
        given.get_or_init(|| python::with_interpreter(|python| python.is_true("has_no_private_pool")));
        Outcome::Done
    };
    if python::another_thread_can_run() && begin(accounting, job) {
        os::within(QUESTION_PATIENCE, || answer.get().is_some());
    }
    answer.get() == Some(&Some(true))
}

pub fn move_models(accounting: &Accounting) -> Outcome {
    free_by(accounting, |python, devices| python.call("move_idle_models", devices))
}

pub fn trim_host(accounting: &Accounting, urgent: bool) -> Outcome {
    heap::trim();
    if accounting.books().contexts.is_empty() {
        return Outcome::Done;
    }
    // Freeing pinned memory waits for the card too.
    in_python(accounting, |python, devices| {
        free_caches(accounting, python, "empty_pinned_caches", devices, urgent)
    })
}

/// Runs `work`, which frees card memory, and brings the books up to date.
fn free_by(accounting: &Accounting, work: impl FnOnce(&Interpreter, &[i32]) -> Outcome) -> Outcome {
    let in_driver = |work: &dyn Fn()| {
        freeing(accounting, || duty::unless_exiting(work).map_or(Outcome::Failed, |()| Outcome::Done))
    };
    let trim_pools = || accounting.cards.iter().for_each(|card| accounting.trim_pools(card));
    // The pools go first as well, in case the interpreter never answers.
    in_driver(&trim_pools);
    let outcome = in_python(accounting, work);
    in_driver(&trim_pools);
    in_driver(&|| accounting.measure_all());
    outcome
}

/// Runs `work` with the GIL, and with the devices that have a primary context.
fn in_python(accounting: &Accounting, work: impl FnOnce(&Interpreter, &[i32]) -> Outcome) -> Outcome {
    let run = |python: &Interpreter| {
        let primaries: Vec<_> =
            accounting.books().contexts.iter().filter(|entry| entry.primary).copied().collect();
        let devices: Vec<i32> = primaries.iter().map(|entry| entry.device.0).collect();
        // On a thread with no context, the CUDA runtime would create one on device 0.
        let _relaxed = primaries.first().map(|entry| (entry.context.make_current(), Relaxed::new()));
        work(python, &devices)
    };
    python::with_interpreter(|python| freeing(accounting, || run(python))).unwrap_or(Outcome::Done)
}

/// Runs `work`, which calls the driver, unless a capture is open or the process is parked. Neither
/// begins meanwhile. Waiting for the GIL is no part of this, so that it prevents no park.
fn freeing(accounting: &Accounting, work: impl FnOnce() -> Outcome) -> Outcome {
    FREEING.store(true, SeqCst);
    fence(SeqCst);
    let may = accounting.books().captures.is_empty() && !Lane::Light.is_closed();
    let outcome = if may { work() } else { Outcome::Blocked };
    FREEING.store(false, SeqCst);
    outcome
}
