//! This process's standing in its pod: its seat in the ledger, its books and its cards.

use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Condvar, Mutex, OnceLock, PoisonError};
use std::time::Duration;

use gpuslice_api::{Bytes, CardUuid};
use gpuslice_ledger::{Kind, Seat};
use spin::mutex::{SpinMutex, SpinMutexGuard};

use crate::books::{Accounts, Books, CardIndex};
use crate::cuda::{Context, Device};
use crate::os::{self, Leaked, lock};
use crate::pod::{self, Pod, Unusable};
use crate::status::{Failure, Result};
use crate::{agent, arch, caches, measure, room, sleep};

/// The stack that a new context gives each thread.
pub const DEFAULT_STACK: Bytes = Bytes::new(1024);
/// What a new context takes besides its stacks: 254 MiB on an H100 or H200.
const CONTEXT_BASE: Bytes = Bytes::mib(256);
/// CUDA's own limit on devices is half of this.
const MAX_DEVICES: usize = 64;
/// How long an exit waits for our threads to leave the driver. A checkpoint can take seconds.
const EXIT_PATIENCE: Duration = Duration::from_secs(10);

static PROCESS: Leaked<Process> = Leaked::new();
static ATTACHING: Leaked<Mutex<()>> = Leaked::new();

/// Locks are taken in this order: `sleep`, a card's `contexts`, the waiting turn, the meter's, `books`.
/// `books` is never held across a driver call.
pub struct Process {
    pub pod: &'static Pod,
    pub seat: Seat,
    books: SpinMutex<Books>,
    devices: [OnceLock<std::result::Result<Card, CardUuid>>; MAX_DEVICES],
    pub meter: measure::Meter,
    pub queue: room::Queue,
    pub sleep: Mutex<sleep::Sleep>,
    pub sweeper: caches::Sweeper,
    /// How many graph captures are open.
    pub captures: AtomicU32,
    pub has_captured: AtomicBool,
    /// Changes whenever a context may have ended, and so its handle may come to mean another.
    pub contexts_ended: AtomicU32,
    exiting: AtomicBool,
    on_duty: AtomicU32,
}

/// A card of the grant, as this process's CUDA sees it.
pub struct Card {
    pub index: CardIndex,
    pub device: Device,
    /// How many threads it runs at once.
    pub threads: u64,
    /// Held while one of its contexts is made or destroyed.
    pub contexts: Mutex<()>,
}

impl Card {
    /// What a new context is expected to take.
    pub fn bare_context(&self) -> Bytes {
        DEFAULT_STACK.times(self.threads) + CONTEXT_BASE
    }
}

/// The process, if it has a seat.
#[inline]
pub fn get() -> Option<&'static Process> {
    PROCESS.get()
}

/// The process, which takes a seat first if it has none. If it cannot, it may not use a card.
#[inline]
pub fn attached() -> Result<&'static Process> {
    get().map_or_else(|| attach().map_err(Unusable::report), Ok)
}

/// Starts the agent, which takes the seat so that the seat lasts as long as the process does.
#[cold]
pub fn attach() -> std::result::Result<&'static Process, Unusable> {
    let _alone = lock(ATTACHING.get_or_default());
    if let Some(process) = get() {
        return Ok(process);
    }
    let pod = pod::open()?;
    let report = Arc::new((Mutex::new(None), Condvar::new()));
    let agents_report = report.clone();
    let agent = move || {
        let command = std::fs::read("/proc/self/cmdline").unwrap_or_default();
        // An interpreter's folder would crowd out the script's name.
        let program = command.split(|byte| *byte == 0).next().unwrap_or_default();
        let start = program.iter().rposition(|byte| *byte == b'/').map_or(0, |slash| slash + 1);
        let joined = pod.ledger.join(&String::from_utf8_lossy(command.get(start..).unwrap_or_default()));
        let process = joined.map(|seat| PROCESS.set(Process::new(pod, seat))).map_err(Unusable::Files);
        let seated = process.as_ref().ok().copied();
        *lock(&agents_report.0) = Some(process);
        agents_report.1.notify_one();
        if let Some(process) = seated {
            agent::run(process);
        }
    };
    os::spawn(c"gpuslice", agent).map_err(Unusable::NoThread)?;
    let mut joined = lock(&report.0);
    loop {
        match joined.take() {
            Some(process) => return process,
            None => joined = report.1.wait(joined).unwrap_or_else(PoisonError::into_inner),
        }
    }
}

pub fn after_fork() {
    PROCESS.forget();
    ATTACHING.forget();
}

/// Has `exit` take our threads out of the driver before the driver's own clean-up. Handlers run last
/// first, so this is called after starting each of the driver's libraries.
pub fn stand_down_at_exit() {
    extern "C" fn stand_down() {
        if let Some(process) = get().filter(|process| !process.exiting.swap(true, SeqCst)) {
            os::keeping_errno(|| os::within(EXIT_PATIENCE, || process.on_duty.load(SeqCst) == 0));
        }
    }
    // SAFETY: the handler is a plain function of a library that is never unloaded.
    unsafe { libc::atexit(stand_down) };
}

impl Process {
    fn new(pod: &'static Pod, seat: Seat) -> Self {
        let cards = pod.uuids().count();
        let books = Books { accounts: Accounts::new(cards), ..Books::default() };
        Self {
            pod,
            seat,
            books: SpinMutex::new(books),
            devices: [const { OnceLock::new() }; MAX_DEVICES],
            meter: measure::Meter::new(cards),
            queue: room::Queue::default(),
            sleep: Mutex::default(),
            sweeper: caches::Sweeper::default(),
            captures: AtomicU32::new(0),
            has_captured: AtomicBool::new(false),
            contexts_ended: AtomicU32::new(0),
            exiting: AtomicBool::new(false),
            on_duty: AtomicU32::new(0),
        }
    }

    /// Runs `work`, on one of our threads, unless the process is exiting.
    pub fn on_duty<T>(&self, work: impl FnOnce() -> T) -> Option<T> {
        self.on_duty.fetch_add(1, SeqCst);
        let result = (!self.exiting.load(SeqCst)).then(work);
        self.on_duty.fetch_sub(1, SeqCst);
        result
    }

    /// The books, for reading or for a change that alters no charge.
    #[inline(always)]
    pub fn books(&self) -> SpinMutexGuard<'_, Books> {
        self.books.try_lock().unwrap_or_else(|| self.await_books())
    }

    /// The books are held for nanoseconds, four times an allocation, and a lock that can wake a sleeper
    /// costs twice as much to pass. So waiters spin, then yield, and then sleep, in case the holder needs
    /// their core.
    #[cold]
    fn await_books(&self) -> SpinMutexGuard<'_, Books> {
        let mut tries = 0u32;
        loop {
            match tries {
                0..8 => (0..1 << tries).for_each(|_| std::hint::spin_loop()),
                8..32 => std::thread::yield_now(),
                _ => std::thread::sleep(Duration::from_micros(50)),
            }
            tries = tries.saturating_add(1);
            if let Some(books) = (!self.books.is_locked()).then(|| self.books.try_lock()).flatten() {
                return books;
            }
        }
    }

    /// The calling thread's context and its card. Without one, the error is what the driver would give.
    #[inline(always)]
    pub fn here(&'static self) -> Result<(&'static Card, Context)> {
        let (context, ended) = (Context::current().unwrap_or_default(), self.contexts_ended.load(Acquire));
        let last = &arch::local().context;
        match last.get() {
            (known, then, Some(card)) if (known, then) == (context, ended) => Ok((card, context)),
            _ => {
                let card = self.card(Device::current()?)?;
                last.set((context, ended, Some(card)));
                Ok((card, context))
            }
        }
    }

    /// Changes the books, and publishes a card's charge.
    #[inline]
    pub fn enter<T>(&self, card: CardIndex, change: impl FnOnce(&mut Books) -> T) -> T {
        let mut books = self.books();
        let result = change(&mut books);
        self.publish(&books, card);
        result
    }

    /// The same in fewer steps, for a change to one kind of data alone.
    #[inline(always)]
    pub fn enter_data(&self, card: CardIndex, kind: Kind, change: impl FnOnce(&mut Books)) {
        let mut books = self.books();
        change(&mut books);
        if let Some(account) = books.accounts.get(card) {
            self.seat.describe_kind(card, kind, account.of(kind));
            self.seat.set_charge(card, account.total());
        }
    }

    pub fn publish(&self, books: &Books, card: CardIndex) {
        if let Some(account) = books.accounts.get(card) {
            let holding = account.holding();
            self.seat.describe(card, &holding);
            self.seat.set_charge(card, holding.total);
        }
    }

    /// This process's charges on all cards.
    pub fn charged(&self) -> Bytes {
        self.books().accounts.iter().map(|account| account.total()).sum()
    }

    /// The card that `device` is, by its UUID: ordinals depend on the environment.
    /// The inner error is the UUID of a card that is not granted.
    #[inline]
    pub fn find_card(&self, device: Device) -> Result<std::result::Result<&Card, CardUuid>> {
        let cell = usize::try_from(device.0).ok().and_then(|ordinal| self.devices.get(ordinal));
        let cell = cell.ok_or(Failure::INVALID_DEVICE)?;
        let known = match cell.get() {
            Some(known) => known,
            None => {
                let (uuid, threads) = (device.uuid()?, device.threads()?);
                let card = |index| Card { index, device, threads, contexts: Mutex::new(()) };
                cell.get_or_init(|| self.pod.index_of(uuid).map(card).ok_or(uuid))
            }
        };
        Ok(known.as_ref().map_err(|uuid| *uuid))
    }

    /// The card that `device` is. One that is not granted has no room at all.
    #[inline]
    pub fn card(&self, device: Device) -> Result<&Card> {
        self.find_card(device)?.map_err(|uuid| not_granted(device, uuid))
    }

    /// The granted cards that the program has named so far.
    pub fn cards(&self) -> impl Iterator<Item = &Card> {
        self.devices.iter().filter_map(|cell| cell.get()?.as_ref().ok())
    }
}

#[cold]
fn not_granted(device: Device, uuid: CardUuid) -> Failure {
    static TOLD: AtomicBool = AtomicBool::new(false);
    if !TOLD.swap(true, Relaxed) {
        os::say(format_args!(
            "out of memory: CUDA device {} is {uuid}, on which there is no budget; check CUDA_VISIBLE_DEVICES, or ask for that card",
            device.0
        ));
    }
    Failure::OUT_OF_MEMORY
}
