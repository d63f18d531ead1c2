//! Sharing a card's time with pods that have another priority, or a weight.
//!
//! The agent's `roster` finds out whether there are any. Until then nothing else here runs. From then on each
//! `launch` waits for its stream's `queue` to be short and for its turn, and a thread of ours, in `watch`, tells the
//! other pods when this process has work. `gpuslice_compute` makes the decisions.

mod launch;
mod queue;
mod roster;
mod watch;

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use gpuslice_compute::{Estimate, Place};
use rustc_hash::FxHashMap;

pub use self::launch::{Job, Turn, await_turn, before_waiting};
use self::queue::Queue;
pub use self::roster::Rosters;
use crate::accounting::Accounting;
use crate::driver::cuda::Stream;
use crate::driver::table::Function;
use crate::driver::work::Use;
use crate::os::{Leaked, lock, within};

/// Recording an event blocks only while its stream's queue is full.
const RECORDING_PATIENCE: Duration = Duration::from_secs(5);

static COMPUTE: Leaked<Compute> = Leaked::new();

/// Locks are taken in this order: `looking`, a queue's, and then any one of the rest.
struct Compute {
    accounting: &'static Accounting,
    /// By the function's index.
    uses: Vec<Option<Use>>,
    /// By the card's index.
    cards: Vec<Card>,
    queues: Mutex<Vec<Arc<Queue>>>,
    estimates: Mutex<FxHashMap<u64, Estimate>>,
    /// Held while the watcher asks about streams, none of which may end or begin a capture meanwhile.
    looking: Mutex<()>,
    /// How many threads are recording an event of ours. A capture waits for them.
    recording: AtomicU32,
    watcher: watch::Watcher,
}

/// What the threads that launch on one card tell the watcher, and it them.
#[derive(Default)]
struct Card {
    place: Mutex<Option<Arc<Place>>>,
    /// Since the last look, a thread has launched, or has begun to wait for the card.
    launched: AtomicBool,
    waited: AtomicBool,
    /// How many threads are held.
    held: AtomicU32,
    /// Until then, launches are no claim on the card.
    gap_until: AtomicU64,
    /// Until then they are not held, because a hold has just run out.
    free_until: AtomicU64,
}

impl Card {
    fn place(&self) -> Option<Arc<Place>> {
        lock(&self.place).clone()
    }

    fn has_news(&self) -> bool {
        self.launched.load(SeqCst) || self.held.load(SeqCst) > 0
    }
}

impl Compute {
    fn of(accounting: &'static Accounting) -> &'static Self {
        COMPUTE.get().unwrap_or_else(|| {
            COMPUTE.set(Self {
                accounting,
                uses: Function::known().map(Use::of).collect(),
                cards: accounting.pod.uuids().map(|_| Card::default()).collect(),
                queues: Mutex::default(),
                estimates: Mutex::default(),
                looking: Mutex::default(),
                recording: AtomicU32::new(0),
                watcher: watch::Watcher::default(),
            })
        })
    }

    /// Has the watcher look at a card.
    fn announce(&self, card: &Card) {
        card.launched.store(true, SeqCst);
        self.watcher.rouse();
    }

    /// Captured work does not run, and an event or a question could spoil the capture.
    fn is_capturing(&self) -> bool {
        !self.accounting.books().captures.is_empty()
    }

    /// Runs `record` unless a capture is open, and lets none begin meanwhile.
    fn outside_captures<T>(&self, record: impl FnOnce() -> T) -> Option<T> {
        self.recording.fetch_add(1, SeqCst);
        let result = (!self.is_capturing()).then(record);
        self.recording.fetch_sub(1, SeqCst);
        result
    }

    fn forget(&self, chosen: &dyn Fn(&Queue) -> bool) {
        let _nobody_asks = lock(&self.looking);
        let forgotten: Vec<_> = lock(&self.queues).extract_if(.., |queue| chosen(queue)).collect();
        forgotten.iter().for_each(|queue| queue.close());
    }
}

/// What `function` does with a card's time, once this process has had to share that.
pub fn use_of(function: Function) -> Option<Use> {
    *COMPUTE.get()?.uses.get(function.index())?
}

/// For a stream that is about to end.
pub fn forget_stream(stream: Stream) {
    COMPUTE.get().inspect(|compute| compute.forget(&|queue| queue.stream == stream));
}

/// For when a context may be about to end, with its streams and our events.
pub fn forget_streams() {
    COMPUTE.get().inspect(|compute| compute.forget(&|_| true));
}

/// For a capture that is in the books, and about to begin.
pub fn make_way_for_capture() {
    if let Some(compute) = COMPUTE.get() {
        drop(lock(&compute.looking));
        within(RECORDING_PATIENCE, || compute.recording.load(SeqCst) == 0);
    }
}

/// The watcher could not ask about work from before the capture, which may still be running.
pub fn after_capture() {
    COMPUTE.get().inspect(|compute| compute.cards.iter().for_each(|card| compute.announce(card)));
}

pub fn after_fork() {
    COMPUTE.forget();
}
