//! What belongs to the pod as a whole: the sidecar's pulse and settings, and the counters.

use std::io::ErrorKind;
use std::path::Path;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::time::Duration;

use gpuslice_api::{Bytes, Reclaim, Settings};

use crate::layout::{ARRIVALS, Control, Time, micros};
use crate::{Ledger, State, Step, now, sys};

/// A sidecar that has been silent for this long is taken to be down.
const SILENCE: Duration = Duration::from_secs(1);

/// The devices through which a network card or the processor reaches card memory with no CUDA call.
pub const RDMA_DEVICES: [&str; 2] = [INFINIBAND, GDRCOPY];
const INFINIBAND: &str = "/dev/infiniband";
const GDRCOPY: &str = "/dev/gdrdrv";

/// The settings that the pod's processes act on. See [`Settings`] for their meaning.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Pacing {
    pub reclaim: Reclaim,
    pub idle_after: Duration,
    pub max_wait: Duration,
    pub step_timeout: Duration,
    pub swap: Option<bool>,
}

impl Pacing {
    /// The most that anyone waits, however steadily the queue moves.
    pub fn longest_wait(&self) -> Duration {
        self.max_wait.saturating_mul(6)
    }

    /// How long a process gets for `step`. One that copies to the host takes as long as there is to copy.
    pub fn patience(&self, step: Step) -> Duration {
        if step.rule().copies { self.max_wait } else { self.step_timeout }
    }
}

impl From<&Settings> for Pacing {
    fn from(settings: &Settings) -> Self {
        let Settings { reclaim, idle_after, max_wait, step_timeout, swap, .. } = *settings;
        let swap = if settings.can_swap() { swap } else { Some(false) };
        Self { reclaim, idle_after, max_wait, step_timeout, swap }
    }
}

/// Whether this process's container has one of the [`RDMA_DEVICES`]. It looks once, with no lock.
#[inline]
fn has_rdma() -> bool {
    static FOUND: AtomicU8 = AtomicU8::new(u8::MAX);
    if FOUND.load(Relaxed) == u8::MAX {
        FOUND.store((Path::new(GDRCOPY).exists() || has_rdma_adapter()).into(), Relaxed);
    }
    FOUND.load(Relaxed) != 0
}

/// Many kernels make the folder, with only `rdma_cm` in it, on a machine that has no adapter.
#[cold]
fn has_rdma_adapter() -> bool {
    match std::fs::read_dir(INFINIBAND) {
        Ok(devices) => devices.flatten().any(|device| device.file_name() != "rdma_cm"),
        Err(error) => error.kind() != ErrorKind::NotFound,
    }
}

/// A process coming onto a card, with a new context or from being parked, while some process is parked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Arrival {
    /// When.
    pub at: Duration,
    /// The card's index in the grant.
    pub card: usize,
    /// What it needed.
    pub bytes: Bytes,
}

/// What one step has given back since the pod began.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Reclaimed {
    /// How many times it freed something.
    pub count: u64,
    /// How much in all.
    pub bytes: Bytes,
}

/// Copies in one direction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    /// How much they moved.
    pub bytes: Bytes,
    /// How long they took.
    pub time: Duration,
}

/// Totals since the pod began. They live in the ledger, so a sidecar's restart loses none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    /// Requests that ended in out-of-memory.
    pub refusals: u64,
    /// Requests that did not fit at first and got room by waiting.
    pub waits_granted: u64,
    /// How long those waited in all.
    pub waited: Duration,
    /// Parked processes that came back.
    pub wakes: u64,
    /// How long their restores took in all.
    pub woke: Duration,
    /// What swaps have moved to host memory, and back.
    pub swapped_out: Traffic,
    /// See `swapped_out`.
    pub swapped_in: Traffic,
    /// How long processes have waited for borrowed memory.
    pub paused: Duration,
    /// Requests that waited for memory which the pod had lent, and how long they waited in all.
    pub returns: u64,
    /// See `returns`.
    pub returning: Duration,
    /// The size of the latest request that ended in out-of-memory.
    pub last_refused: Bytes,
    /// Its time on its cards.
    pub compute: crate::Compute,
    /// By step, in the order of [`Step::ALL`].
    pub reclaimed: [Reclaimed; Step::ALL.len()],
}

fn add(total: &Time, span: Duration) {
    total.0.fetch_add(micros(span), Relaxed);
}

impl Ledger {
    /// Publishes the settings.
    pub fn set_pacing(self, pacing: Pacing) {
        let control = &self.0.control;
        control.idle_after.set(pacing.idle_after);
        control.max_wait.set(pacing.max_wait);
        control.step_timeout.set(pacing.step_timeout);
        control.swap.store(pacing.swap.map_or(2, u64::from), Release);
        control.reclaim.store(pacing.reclaim as u64 + 1, Release);
    }

    /// The settings, or the defaults until a sidecar has run.
    pub fn pacing(self) -> Pacing {
        let control = &self.0.control;
        let depth =
            control.reclaim.load(Acquire).checked_sub(1).and_then(|number| Reclaim::ALL.get(number as usize));
        let published = |&reclaim| Pacing {
            reclaim,
            idle_after: control.idle_after.get(),
            max_wait: control.max_wait.get(),
            step_timeout: control.step_timeout.get(),
            swap: self.swap_setting(),
        };
        depth.map_or_else(|| Pacing::from(&Settings::default()), published)
    }

    /// Whether this process makes new memory so that it can be swapped. The sidecar cannot decide that alone,
    /// since it does not see the devices of the pod's other containers.
    #[inline]
    pub fn swaps(self) -> bool {
        self.swap_setting().unwrap_or_else(|| !has_rdma())
    }

    #[inline]
    fn swap_setting(self) -> Option<bool> {
        [false, true].get(self.0.control.swap.load(Relaxed) as usize).copied()
    }

    /// Runs the sidecar's `round`, then sleeps for the time that it returns or until the sidecar is rung.
    pub fn preside(self, round: impl FnOnce() -> Duration) {
        let control = &self.0.control;
        let heard = control.bell.load(SeqCst);
        control.heartbeat.set(now());
        sys::listen(&control.bell, heard, round().min(SILENCE / 4));
    }

    /// Starts the sidecar's next round now.
    pub fn ring_sidecar(self) {
        sys::ring(&self.0.control.bell);
    }

    /// A number that changes after the arbiter has replaced the grant.
    #[inline]
    pub fn grant_bell(self) -> u32 {
        self.0.control.grant_bell.load(SeqCst)
    }

    /// Whether a sidecar has run a round lately.
    pub fn sidecar_is_up(self) -> bool {
        self.sidecar_silence().is_some_and(|silence| silence < SILENCE)
    }

    /// Whether a sidecar is up, or has been away so briefly that it may be stalled or starting again.
    pub fn sidecar_is_expected(self) -> bool {
        self.sidecar_silence().is_some_and(|silence| silence < SILENCE.max(self.pacing().max_wait))
    }

    /// How long ago a sidecar began its last round, if one ever did.
    pub fn sidecar_silence(self) -> Option<Duration> {
        let heartbeat = self.0.control.heartbeat.get();
        (!heartbeat.is_zero()).then(|| now().abs_diff(heartbeat))
    }

    /// Leaves what this process does out of the peaks and the counters. It is still charged.
    pub fn go_unrecorded(self) {
        self.1.unrecorded.store(true, Relaxed);
    }

    /// Where this process keeps its records, if it does.
    fn records(self) -> Option<&'static Control> {
        (!self.1.unrecorded.load(Relaxed)).then_some(&self.0.control)
    }

    pub(crate) fn record_peak(self, card: usize, total: Bytes) {
        if let Some(peak) =
            self.0.control.peaks.get(card).filter(|peak| peak.get() < total && self.records().is_some())
        {
            peak.raise(total);
        }
    }

    /// The most that was ever charged on a card.
    pub fn peak(self, card: usize) -> Bytes {
        self.0.control.peaks.get(card).map_or(Bytes::ZERO, |peak| peak.get())
    }

    /// Tells the pod's other processes what a new context took.
    pub fn record_context_size(self, card: usize, bytes: Bytes) {
        if let Some(size) = self.0.control.context_sizes.get(card) {
            size.raise(bytes);
        }
    }

    /// The most that a new context was measured to take, if one was.
    pub fn context_size(self, card: usize) -> Option<Bytes> {
        self.0.control.context_sizes.get(card).map(|size| size.get()).filter(|size| !size.is_zero())
    }

    /// Remembers an arrival, in place of the oldest. While nobody is parked it is no sign of pressure.
    pub fn record_arrival(self, card: usize, bytes: Bytes) {
        if self.live_slots().all(|slot| slot.state.load(Acquire) != State::Parked as u32) {
            return;
        }
        let control = &self.0.control;
        if let Some(cell) =
            control.arrivals.get(control.arrival_count.fetch_add(1, SeqCst) as usize % ARRIVALS)
        {
            cell.card.store(card as u64, Relaxed);
            cell.bytes.set(bytes);
            cell.at.set(now());
        }
        self.ring_sidecar();
    }

    pub(crate) fn arrivals(self) -> Vec<Arrival> {
        let cells = self.0.control.arrivals.iter();
        let all = cells.map(|cell| Arrival {
            at: cell.at.get(),
            card: cell.card.load(Acquire) as usize,
            bytes: cell.bytes.get(),
        });
        all.filter(|arrival| !arrival.at.is_zero()).collect()
    }

    /// Counts a request that ended in out-of-memory.
    pub fn count_refusal(self) {
        let Some(control) = self.records() else { return };
        control.refusals.fetch_add(1, Relaxed);
    }

    /// Remembers how much a request that ended in out-of-memory was for.
    pub fn record_refused(self, bytes: Bytes) {
        self.records().inspect(|control| control.last_refused.set(bytes));
    }

    /// Counts time spent waiting for borrowed memory.
    pub fn count_pause(self, waited: Duration) {
        self.records().inspect(|control| add(&control.paused, waited));
    }

    /// Counts a request that waited for memory which the pod had lent.
    pub fn count_return(self, waited: Duration) {
        let Some(control) = self.records() else { return };
        control.returns.fetch_add(1, Relaxed);
        add(&control.returning, waited);
    }

    /// Counts a request that got room by waiting.
    pub fn count_wait_granted(self, waited: Duration) {
        let Some(control) = self.records() else { return };
        control.waits_granted.fetch_add(1, Relaxed);
        add(&control.waited, waited);
    }

    /// Counts a restore.
    pub fn count_wake(self, took: Duration) {
        let Some(control) = self.records() else { return };
        control.wakes.fetch_add(1, Relaxed);
        add(&control.woke, took);
    }

    /// Counts data that went to host memory.
    pub fn count_swap_out(self, bytes: Bytes, took: Duration) {
        self.count_swap(0, bytes, took);
    }

    /// Counts data that came back.
    pub fn count_swap_in(self, bytes: Bytes, took: Duration) {
        self.count_swap(1, bytes, took);
    }

    fn count_swap(self, direction: usize, bytes: Bytes, took: Duration) {
        let cells =
            self.records().and_then(|control| control.swapped.iter().zip(&control.swapping).nth(direction));
        if let Some((moved, time)) = cells.filter(|_| !bytes.is_zero()) {
            moved.0.fetch_add(bytes.get(), Relaxed);
            add(time, took);
        }
    }

    /// Counts what a step freed. One that freed nothing is no reclaim.
    pub fn count_reclaim(self, step: Step, freed: Bytes) {
        let Some(control) = self.records() else { return };
        let cells = control.reclaims.iter().zip(&control.reclaimed).nth(step as usize);
        if let Some((count, bytes)) = cells.filter(|_| !freed.is_zero()) {
            count.fetch_add(1, Relaxed);
            bytes.0.fetch_add(freed.get(), Relaxed);
        }
    }

    /// The counters now.
    pub fn counters(self) -> Counters {
        let control = &self.0.control;
        let mut steps = control.reclaims.iter().zip(&control.reclaimed);
        let read = |(count, bytes): (&std::sync::atomic::AtomicU64, &crate::layout::Size)| Reclaimed {
            count: count.load(Relaxed),
            bytes: bytes.get(),
        };
        let ([out, back], [out_time, back_time]) = (&control.swapped, &control.swapping);
        Counters {
            swapped_out: Traffic { bytes: out.get(), time: out_time.get() },
            swapped_in: Traffic { bytes: back.get(), time: back_time.get() },
            refusals: control.refusals.load(Relaxed),
            last_refused: control.last_refused.get(),
            paused: control.paused.get(),
            returns: control.returns.load(Relaxed),
            returning: control.returning.get(),
            compute: self.compute(),
            waits_granted: control.waits_granted.load(Relaxed),
            waited: control.waited.get(),
            wakes: control.wakes.load(Relaxed),
            woke: control.woke.get(),
            reclaimed: std::array::from_fn(|_| steps.next().map(read).unwrap_or_default()),
        }
    }
}
