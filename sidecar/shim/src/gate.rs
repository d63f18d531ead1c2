//! The gate that every driver call passes, so that the agent can tell when none is in progress.
//!
//! A thread counts itself in, then tests a flag. The agent sets the flag, runs `membarrier`, then reads
//! the counts. One of them sees the other, and the thread has paid for no atomic instruction.

use std::cell::Cell;
use std::ffi::c_void;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU8, AtomicU32, AtomicU64, compiler_fence};
use std::time::Duration;
use std::{iter, ptr};

use crate::driver::table::Lane;
use crate::os::arch::per_thread;

const LANES: usize = Lane::ALL.len();

/// Why a lane is closed. It is open when no reason is left.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    /// A step of the ladder is under way, and needs the process to stand still.
    Reclaim,
    /// A framework is freeing its cache, which waits for every kernel that has been launched.
    Sweep,
    /// The process must leave the card, once the work that it has queued has ended.
    Pause,
    /// Memory that the lane's calls need is off the card.
    Residency,
    /// This is the child of a process that was parked, and its copy of the driver would block forever.
    Fork,
    /// This closes nothing. It only sends the stubs through Rust, where a launch may have to wait for other pods.
    Compute,
}

/// What each thread keeps.
#[repr(C)]
struct Local {
    /// Its counters. The stubs read this, at offset 0.
    thread: Cell<Option<&'static Thread>>,
    /// It is moving the process's memory, so a closed gate is no obstacle to it.
    bypasses: Cell<bool>,
}

per_thread!(fn local() -> Local = "gpuslice_gate");

/// Each lane's reasons, as bits. The stubs read this.
pub static CLOSED: [AtomicU8; LANES] = [const { AtomicU8::new(0) }; LANES];
/// Every thread's counters, as a list that only grows.
static PAGES: AtomicPtr<Page> = AtomicPtr::new(ptr::null_mut());
/// What the threads that have ended add to `activity`, and to `work_done`.
static ENDED_ACTIVITY: AtomicU64 = AtomicU64::new(0);
static ENDED_WORK: AtomicU64 = AtomicU64::new(0);
/// One more than the key whose destructor tells of a thread's end.
static END_KEY: AtomicU32 = AtomicU32::new(0);

/// One thread's calls in one lane. Only that thread writes it. The stubs know this layout.
#[derive(Default)]
#[repr(C, align(64))]
pub struct Count {
    entered: AtomicU64,
    left: AtomicU64,
}

/// One thread's counters. They pass to a later thread when it ends.
#[derive(Default)]
#[repr(C)]
pub struct Thread {
    counts: [Count; LANES],
    /// It is the shim's, and what it does is not the program's activity.
    ours: AtomicBool,
}

/// Room for as many threads as `taken` has bits. Only those that are taken cost anything to sum.
struct Page {
    threads: [Thread; 64],
    taken: AtomicU64,
    next: Option<&'static Page>,
}

impl Lane {
    fn of<T>(self, [work, launch, light, query]: &[T; LANES]) -> &T {
        match self {
            Self::Work => work,
            Self::Launch => launch,
            Self::Light => light,
            Self::Query => query,
        }
    }

    pub fn is_closed(self) -> bool {
        self.of(&CLOSED).load(Acquire) & !Reason::Compute.bit() != 0
    }

    pub fn is_closed_for(self, reason: Reason) -> bool {
        self.of(&CLOSED).load(Acquire) & reason.bit() != 0
    }
}

impl Reason {
    fn bit(self) -> u8 {
        1 << self as u8
    }
}

impl Count {
    fn is_inside(&self) -> bool {
        self.left.load(Acquire) != self.entered.load(Acquire)
    }
}

impl Thread {
    fn is_ours(&self) -> bool {
        self.ours.load(Relaxed)
    }

    fn calls(&self, lanes: &[Lane]) -> u64 {
        lanes.iter().fold(0, |sum, lane| sum.wrapping_add(lane.of(&self.counts).left.load(Relaxed)))
    }

    fn release(&self) {
        ENDED_WORK.fetch_add(self.calls(Lane::NEEDING_STACKS), Relaxed);
        ENDED_ACTIVITY.fetch_add(if self.is_ours() { 0 } else { self.calls(Lane::ACTIVE) }, Relaxed);
        // This also counts out a thread that was cancelled inside the driver.
        for count in &self.counts {
            count.entered.store(0, Release);
            count.left.store(0, Release);
        }
        for page in pages() {
            if let Some(at) = page.threads.iter().position(|thread| ptr::eq(thread, self)) {
                page.taken.fetch_and(!(1 << at), Release);
            }
        }
    }
}

impl Page {
    fn take(&self) -> Option<&Thread> {
        let lowest_free = |taken: u64| taken.checked_add(1).map(|next| taken | next);
        self.threads.get(self.taken.fetch_update(AcqRel, Acquire, lowest_free).ok()?.trailing_ones() as usize)
    }

    fn add() {
        // SAFETY: zeros are a valid page. Nobody else sees it until it is linked in, and it is never freed.
        unsafe {
            let new = Box::into_raw(Box::<Page>::new_zeroed().assume_init());
            let _ = PAGES.fetch_update(AcqRel, Acquire, |head| {
                (*new).next = head.as_ref();
                Some(new)
            });
        }
    }
}

fn pages() -> impl Iterator<Item = &'static Page> {
    // SAFETY: the list holds only leaked pages, each complete before it was linked in.
    iter::successors(unsafe { PAGES.load(Acquire).as_ref() }, |page| page.next)
}

/// The threads that have not ended.
fn threads() -> impl Iterator<Item = &'static Thread> {
    pages().flat_map(|page| {
        let mut taken = page.taken.load(Acquire);
        iter::from_fn(move || {
            let thread = page.threads.get(taken.trailing_zeros() as usize);
            taken &= taken.wrapping_sub(1);
            thread
        })
    })
}

fn counts(
    lanes: &[Lane],
    threads: impl Iterator<Item = &'static Thread>,
) -> impl Iterator<Item = &'static Count> {
    threads.flat_map(move |thread| lanes.iter().map(|lane| lane.of(&thread.counts)))
}

/// Gives the calling thread its counters.
#[cold]
pub fn register(ours: bool) -> &'static Thread {
    extern "C" fn ended(_: *mut c_void) {
        local().thread.take().map(Thread::release);
    }
    let thread = loop {
        match pages().find_map(Page::take) {
            Some(thread) => break thread,
            None => Page::add(),
        }
    };
    thread.ours.store(ours, Relaxed);
    local().thread.set(Some(thread));
    let mut key = 0;
    // SAFETY: the destructor is a plain function, and the key is one that was created here.
    unsafe {
        if END_KEY.load(Acquire) == 0 && libc::pthread_key_create(&mut key, Some(ended)) == 0 {
            END_KEY.store(key + 1, Release);
        }
        if let Some(key) = END_KEY.load(Acquire).checked_sub(1) {
            libc::pthread_setspecific(key, ptr::from_ref(thread).cast());
        }
    }
    thread
}

/// Whether the calling thread is one that the shim started.
pub fn on_our_thread() -> bool {
    local().thread.get().is_some_and(Thread::is_ours)
}

/// A call in progress.
pub struct Inside(&'static Count);

impl Drop for Inside {
    fn drop(&mut self) {
        self.0.left.store(self.0.left.load(Relaxed).wrapping_add(1), Release);
    }
}

/// Goes in if the lane is open. The gated stubs do the same in assembly.
#[inline]
pub fn try_enter(lane: Lane) -> Option<Inside> {
    let local = local();
    let count = lane.of(&local.thread.get().unwrap_or_else(|| register(false)).counts);
    let before = count.entered.load(Relaxed);
    count.entered.store(before.wrapping_add(1), Relaxed);
    compiler_fence(SeqCst);
    if lane.is_closed() && !local.bypasses.get() {
        count.entered.store(before, Relaxed);
        return None;
    }
    Some(Inside(count))
}

/// The calls that a thread has stepped out of. It is back in them when this is dropped, open or not.
pub struct Absence([u64; LANES]);

/// Counts the calling thread out, in a hook that has yet to call the driver.
pub fn step_out() -> Absence {
    let leave = |count: &Count| {
        let entered = count.entered.load(Relaxed);
        entered.wrapping_sub(count.left.swap(entered, SeqCst))
    };
    Absence(local().thread.get().map(|thread| thread.counts.each_ref().map(leave)).unwrap_or_default())
}

impl Drop for Absence {
    fn drop(&mut self) {
        for (count, depth) in local().thread.get().iter().flat_map(|thread| &thread.counts).zip(self.0) {
            count.entered.fetch_add(depth, SeqCst);
        }
    }
}

/// Runs `work` as a thread that may pass a closed gate.
pub fn bypassing<T>(work: impl FnOnce() -> T) -> T {
    let before = local().bypasses.replace(true);
    let result = work();
    local().bypasses.set(before);
    result
}

/// Makes `reason` apply to `lanes`, and to no other.
pub fn set(reason: Reason, lanes: &[Lane]) {
    for lane in Lane::ALL {
        if lanes.contains(lane) {
            lane.of(&CLOSED).fetch_or(reason.bit(), SeqCst);
        } else {
            lane.of(&CLOSED).fetch_and(!reason.bit(), SeqCst);
        }
    }
}

/// Closes `lanes`. Every thread then either shows as inside or will find its lane closed.
pub fn close(reason: Reason, lanes: &[Lane]) {
    const GLOBAL: i32 = 1;
    const PRIVATE_EXPEDITED: i32 = 8;
    const REGISTER_PRIVATE_EXPEDITED: i32 = 16;
    set(reason, lanes);
    // SAFETY: membarrier takes only integers.
    let barrier = |command: i32| unsafe { libc::syscall(libc::SYS_membarrier, command, 0, 0) } == 0;
    let expedited = || barrier(PRIVATE_EXPEDITED);
    if !(expedited() || (barrier(REGISTER_PRIVATE_EXPEDITED) && expedited()) || barrier(GLOBAL)) {
        // A sandbox may forbid the call. Each core's pending stores are visible within a timer tick anyway.
        std::thread::sleep(Duration::from_millis(10));
    }
}

pub fn open(reason: Reason) {
    set(reason, &[]);
}

/// Whether the process shares a card's time by priorities or weights.
#[inline(always)]
pub fn is_diverted() -> bool {
    Lane::Launch.is_closed_for(Reason::Compute)
}

/// Whether any thread is in a call in one of `lanes`.
pub fn anyone_inside(lanes: &[Lane]) -> bool {
    counts(lanes, threads()).any(Count::is_inside)
}

/// A number that changes whenever the program uses a card, or `None` while it is doing so.
pub fn activity() -> Option<u64> {
    let mut counts = counts(Lane::ACTIVE, threads().filter(|thread| !thread.is_ours()));
    let add =
        |sum: u64, count: &Count| (!count.is_inside()).then(|| sum.wrapping_add(count.left.load(Relaxed)));
    counts.try_fold(ENDED_ACTIVITY.load(Relaxed), add)
}

/// A number that changes whenever a call has ended in which the driver may have taken memory by itself.
#[inline]
pub fn work_done() -> u64 {
    let mut sum = ENDED_WORK.load(Relaxed);
    for page in pages() {
        let mut taken = page.taken.load(Acquire);
        while let Some(Thread { counts: [work, launch, ..], .. }) =
            page.threads.get(taken.trailing_zeros() as usize)
        {
            sum = sum.wrapping_add(work.left.load(Relaxed)).wrapping_add(launch.left.load(Relaxed));
            taken &= taken - 1;
        }
    }
    sum
}

pub fn after_fork() {
    let own = local().thread.get();
    threads().filter(|thread| !own.is_some_and(|own| ptr::eq(own, *thread))).for_each(Thread::release);
    let reasons = if Lane::Query.is_closed() { Reason::Fork.bit() } else { 0 };
    CLOSED.iter().for_each(|closed| closed.store(reasons, SeqCst));
}
