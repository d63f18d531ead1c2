//! Step 1 of the ladder, and the host's one step: emptying caches, on a thread of their own.
//!
//! A framework can block for as long as it likes, on its own lock or on the GIL. The agent only waits
//! for this thread until a deadline, and starts no other until it ends.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU8};
use std::time::Duration;

use gpuslice_ledger::{Outcome, Step};

use crate::cuda::Relaxed;
use crate::gate::{self, Lane};
use crate::process::Process;
use crate::{host, os, python};

/// How long the start of a graph capture waits for a sweep to end.
const CAPTURE_PATIENCE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Sweeper {
    running: AtomicBool,
    /// It is freeing card memory, which synchronizes the card and would break a capture.
    freeing: AtomicBool,
    outcome: AtomicU8,
}

impl Sweeper {
    pub fn is_running(&self) -> bool {
        self.running.load(SeqCst)
    }

    /// How the last sweep ended, if it has.
    pub fn outcome(&self) -> Option<Outcome> {
        if self.is_running() { None } else { Outcome::from_number(self.outcome.load(SeqCst).into()) }
    }

    /// Waits for a sweep to stop freeing. The caller has counted its capture, so none will begin.
    pub fn make_way_for_capture(&self) {
        if !gate::on_our_thread() {
            os::within(CAPTURE_PATIENCE, || !self.freeing.load(SeqCst));
        }
    }
}

impl Process {
    /// Begins `Caches` or `Trim`. The agent is rung when it ends.
    pub fn sweep(&'static self, step: Step) {
        let end = move |outcome: Outcome| {
            self.sweeper.outcome.store(outcome as u8, SeqCst);
            self.sweeper.running.store(false, SeqCst);
            self.seat.ring_agent();
        };
        self.sweeper.running.store(true, SeqCst);
        let sweeper = move || {
            gate::register(true);
            end(if step == Step::Trim { self.trim_host() } else { self.empty_caches() });
        };
        if os::spawn(c"gpuslice-sweep", sweeper).is_err() {
            end(Outcome::Failed);
        }
    }

    fn empty_caches(&self) -> Outcome {
        let trim_pools = || {
            let trim = || self.cards().for_each(|card| self.trim_pools(card));
            self.unless_capturing(|| {
                self.on_duty(|| gate::try_enter(Lane::Light).map(|_inside| trim())).is_some()
            })
        };
        // The pools go first as well, in case the interpreter never answers.
        trim_pools();
        let outcome = self.ask_frameworks("empty_caches");
        trim_pools();
        self.on_duty(|| self.measure_all());
        outcome
    }

    fn trim_host(&self) -> Outcome {
        host::trim();
        self.ask_frameworks("empty_pinned_caches")
    }

    /// Calls a function of `frameworks.py` with the devices that have a primary context.
    fn ask_frameworks(&self, function: &str) -> Outcome {
        let primaries: Vec<_> = self.books().contexts.iter().filter(|entry| entry.primary).copied().collect();
        // Nothing is parked while this thread runs, and asking a parked process would wake it.
        if Lane::Light.is_closed() || (primaries.is_empty() && function != "empty_caches") {
            return Outcome::Done;
        }
        let devices: Vec<i32> = primaries.iter().map(|entry| entry.device.0).collect();
        python::with_interpreter(|interpreter| {
            // On a thread with no context, the CUDA runtime would create one on device 0.
            let _relaxed = primaries.first().map(|entry| (entry.context.make_current(), Relaxed::new()));
            self.unless_capturing(|| interpreter.call(function, &devices))
        })
        .unwrap_or(Outcome::Done)
    }

    fn unless_capturing(&self, work: impl FnOnce() -> bool) -> Outcome {
        self.sweeper.freeing.store(true, SeqCst);
        let outcome = match (self.captures.load(SeqCst) == 0).then(work) {
            None => Outcome::Blocked,
            Some(true) => Outcome::Done,
            Some(false) => Outcome::Failed,
        };
        self.sweeper.freeing.store(false, SeqCst);
        outcome
    }
}
