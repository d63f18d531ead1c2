//! Checking the books against the driver: pools by their own counters, and everything by NVML.

use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64};
use std::time::Duration;

use gpuslice_api::Bytes;
use gpuslice_ledger::{Kind, Note, now};

use super::Accounting;
use super::books::{Books, CardIndex, Place};
use super::cards::{Card, DEFAULT_STACK};
use crate::driver::cuda::{self, Handle, Relaxed as RelaxedCapture};
use crate::driver::nvml;
use crate::driver::status::Failure;
use crate::gate;
use crate::os::{self, lock};

/// Charged for each context's modules and streams where NVML will not say. PyTorch with cuDNN and cuBLAS
/// takes 170 MiB.
const ALLOWANCE: Bytes = Bytes::mib(256);
/// An allocation that reaches no new height trusts a reading of this age.
const FRESH: Duration = Duration::from_millis(20);
/// How long new contexts wait for the agent to start NVML, which it does meanwhile. Without NVML a module is not
/// charged. Only a context that is made in a library's constructor waits this long, as it holds the loader's lock.
const NVML_PATIENCE: Duration = Duration::from_secs(2);
const FORK_PATIENCE: Duration = Duration::from_secs(5);

const UNWANTED: u8 = 0;
const WANTED: u8 = 1;
const READY: u8 = 2;
const ABSENT: u8 = 3;

/// A stream-ordered pool on a granted card.
#[derive(Clone, Copy)]
pub struct Pool {
    pub handle: Handle,
    pub card: CardIndex,
}

#[derive(Default)]
pub struct Meter {
    nvml: AtomicU8,
    /// A context has waited for NVML in vain.
    is_overdue: AtomicBool,
    /// Held for a whole reading, so that an old one is never entered after a newer, and no park begins during one.
    pub reading: Mutex<()>,
    /// Held while a pool is asked or destroyed.
    pub pools: Mutex<Vec<Pool>>,
    /// A graph with allocation nodes has been made.
    pub graph_memory: AtomicBool,
    dials: Vec<Dial>,
}

#[derive(Default)]
struct Dial {
    /// NVML has been seen to list this very process on this card.
    trusted: AtomicBool,
    /// `gate::work_done`, and the time in microseconds, at the last reading.
    work: AtomicU64,
    time: AtomicU64,
}

enum Reading {
    Figure(Bytes),
    /// NVML has no entry that is known to be this process's.
    Unlisted,
    Failed,
}

impl Meter {
    pub fn new(cards: usize) -> Self {
        Self { dials: (0..cards).map(|_| Dial::default()).collect(), ..Self::default() }
    }

    /// Whether NVML corrects this card's account.
    pub fn is_trusted(&self, card: CardIndex) -> bool {
        self.dials.get(card).is_some_and(|dial| dial.trusted.load(Acquire))
    }

    /// Whether the driver may have taken memory by itself that an allocation should know of first.
    /// `new_height` says that the process would then hold more than it ever has.
    #[inline]
    pub fn is_due(&self, card: CardIndex, new_height: impl FnOnce() -> bool) -> bool {
        self.dials.get(card).is_some_and(|dial| {
            let stale = || now().saturating_sub(Duration::from_micros(dial.time.load(Relaxed))) > FRESH;
            dial.work.load(Relaxed) != gate::work_done() && (new_height() || stale())
        })
    }

    /// Starts NVML if a context has asked for it. The agent calls this, holding no lock.
    pub fn start_if_wanted(&self) {
        if self.nvml.load(Acquire) == WANTED {
            let started = nvml::start();
            os::duty::stand_down_at_exit();
            self.nvml.store(if started { READY } else { ABSENT }, Release);
        }
    }
}

impl Accounting {
    /// Has the agent start NVML, while the caller goes on to make a context.
    pub fn want_nvml(&self) {
        if self.meter.nvml.compare_exchange(UNWANTED, WANTED, Release, Relaxed).is_ok() {
            self.slot.ring_agent();
        }
    }

    pub fn await_nvml(&self) {
        let is_over = || self.meter.nvml.load(Acquire) != WANTED || self.meter.is_overdue.load(Relaxed);
        if !os::within(NVML_PATIENCE, is_over) {
            self.meter.is_overdue.store(true, Relaxed);
        }
    }

    /// Starting NVML takes glibc's lock on the exit handlers. A child that was forked meanwhile could never exit.
    pub fn before_fork(&self) {
        os::within(FORK_PATIENCE, || gate::on_our_thread() || self.meter.nvml.load(Acquire) != WANTED);
    }

    /// Credits freed memory once the importers that were silent have been charged for what they keep of it.
    ///
    /// A borrower is credited at once. The arbiter holds it to the driver's figure, and would evict it for a charge
    /// that it cannot give back.
    pub fn end_handovers(&self) {
        for card in self.cards.iter().map(|card| card.index) {
            let borrows = || self.pod.limits.could_borrow() || !self.owed(card).is_zero();
            let mut books = self.books();
            if books.end_handovers(card, |freed_at| borrows() || self.slot.importers_have_measured(freed_at))
            {
                self.publish(&books, card);
            }
        }
    }

    /// Brings every card's charge up to date.
    pub fn measure_all(&self) {
        self.cards.iter().for_each(|card| self.measure(card));
    }

    /// Brings a card's charge up to date. The caller is inside the gate, or is the one who would park.
    #[cold]
    pub fn measure(&self, card: &Card) {
        let _alone = lock(&self.meter.reading);
        let Some(dial) = self.meter.dials.get(card.index).filter(|_| self.can_ask_the_driver()) else {
            return;
        };
        dial.work.store(gate::work_done(), Relaxed);
        dial.time.store(now().as_micros() as u64, Relaxed);
        // A pool shrinks inside other calls, so it is read on both sides of NVML.
        self.measure_pools(card, |_| ());
        let (mark, contexts) = {
            let mut books = self.books();
            (books.accounts.on(card.index, |account| account.mark()), books.contexts_on(card.index).count())
        };
        let reading = if contexts == 0 { Reading::Unlisted } else { self.read_nvml(card, dial) };
        let estimated = matches!(reading, Reading::Unlisted) && !dial.trusted.load(Acquire);
        self.measure_pools(card, |books| {
            let stacks = books.contexts_on(card.index).map(|entry| entry.stack.times(entry.threads)).sum();
            books.accounts.on(card.index, |account| {
                account.shrinkable = stacks;
                let before = account.resident();
                match reading {
                    Reading::Figure(figure) => account.reconcile(mark, figure),
                    // With no context the driver holds nothing of its own, and NVML does not list the rest.
                    _ if estimated || contexts == 0 => {
                        let contexts = contexts as u64;
                        account.estimate(
                            stacks + ALLOWANCE.times(contexts),
                            DEFAULT_STACK.times(card.threads * contexts),
                        );
                    }
                    _ => {}
                }
                account.note_overshoot(before, self.pod.limits.most(card.index));
            });
        });
        if contexts > 0 {
            self.slot.set_note(Note::Estimated, estimated);
        }
        if self.pod.ledger.used(card.index) > self.pod.limits.on(card.index) {
            self.pod.ledger.ring_sidecar();
            self.pod.ring_arbiter(card.index);
        }
    }

    pub fn is_parked(&self) -> bool {
        !self.books().residency.is_on_card()
    }

    fn can_ask_the_driver(&self) -> bool {
        self.books().residency.place() == Place::Card
    }

    fn read_nvml(&self, card: &Card, dial: &Dial) -> Reading {
        match self.meter.nvml.load(Acquire) {
            READY => {}
            ABSENT => return Reading::Unlisted,
            _ => return Reading::Failed,
        }
        let Some(uuid) = self.pod.uuids().nth(card.index) else { return Reading::Failed };
        // A process that ends between the list and the check of its pid spoils one try.
        for _ in 0..2 {
            let listed = match nvml::card(uuid).and_then(nvml::processes) {
                Ok(listed) => listed,
                // The program has shut NVML down more often than it started it.
                Err(Failure::NVML_UNINITIALIZED) => {
                    self.meter.nvml.store(WANTED, Release);
                    return Reading::Failed;
                }
                Err(_) => break,
            };
            let Some(figure) = own_figure(&listed, std::process::id()) else { break };
            if dial.trusted.load(Acquire) || listed.iter().all(|entry| self.is_local(entry.pid)) {
                dial.trusted.store(true, Release);
                return Reading::Figure(figure);
            }
        }
        Reading::Unlisted
    }

    /// NVML goes on listing a dead process for as long as a child that it forked lives.
    fn is_local(&self, pid: u32) -> bool {
        pid_exists(pid)
            || self
                .pod
                .ledger
                .snapshot(0)
                .processes
                .iter()
                .any(|dead| dead.state.is_none() && dead.pid == pid)
    }

    /// Charges what a card's pools and graphs have reserved, together with whatever else `change` enters.
    pub fn measure_pools<T>(&self, card: &Card, change: impl FnOnce(&mut Books) -> T) -> T {
        let pools = lock(&self.meter.pools);
        let has_graphs = self.meter.graph_memory.load(Relaxed);
        let _relaxed = (has_graphs || !pools.is_empty()).then(RelaxedCapture::new);
        let on_card = pools.iter().filter(|pool| pool.card == card.index);
        let pooled = on_card.map(|pool| cuda::pool_reserved(pool.handle)).sum::<Result<Bytes, _>>();
        let graphs = if has_graphs { card.device.graph_memory().ok() } else { None };
        self.enter(card.index, |books| {
            let graphs_changed = books.accounts.on(card.index, |account| {
                account.set(Kind::Pools, pooled.unwrap_or(account.of(Kind::Pools)));
                let before = account.of(Kind::Graphs);
                account.set(Kind::Graphs, graphs.unwrap_or(before));
                account.of(Kind::Graphs) != before
            });
            if graphs_changed {
                books.last_graph = None;
            }
            change(books)
        })
    }

    /// Gives back what a card's pools and graphs have reserved and are not using.
    pub fn trim_pools(&self, card: &Card) {
        if !self.can_ask_the_driver() {
            return;
        }
        {
            let pools = lock(&self.meter.pools);
            let _relaxed = RelaxedCapture::new();
            for pool in pools.iter().filter(|pool| pool.card == card.index) {
                let _ = cuda::trim_pool(pool.handle);
            }
            if self.meter.graph_memory.load(Relaxed) {
                let _ = card.device.trim_graph_memory();
            }
        }
        self.measure_pools(card, |_| ());
    }

    /// Where NVML will not say, a launch that grew the stacks shows in the stack limit.
    pub fn read_stack_limits(&self) {
        let _no_park_begins = lock(&self.meter.reading);
        for card in
            self.cards.iter().filter(|card| !self.meter.is_trusted(card.index) && self.can_ask_the_driver())
        {
            let Ok(_none_ends) = card.contexts.try_lock() else { continue };
            let contexts: Vec<_> = self.books().contexts_on(card.index).map(|entry| entry.context).collect();
            let _relaxed = RelaxedCapture::new();
            for context in contexts {
                if let (Ok(stack), Some(entry)) =
                    (context.with(cuda::stack_limit), self.books().context_mut(context))
                {
                    entry.stack = stack;
                }
            }
        }
    }
}

/// The figure under `pid`, if there is exactly one.
fn own_figure(listed: &[nvml::Listed], pid: u32) -> Option<Bytes> {
    let mut own = listed.iter().filter(|entry| entry.pid == pid);
    own.next().filter(|_| own.next().is_none())?.used().filter(|figure| !figure.is_zero())
}

/// If NVML lists the host's pids, ours is among them under a number that means nothing here, and an entry
/// with our own number is another process's. So an entry is trusted only if every listed pid exists here.
fn pid_exists(pid: u32) -> bool {
    // SAFETY: signal 0 is never delivered.
    let probe = |pid| unsafe { libc::kill(pid, 0) } == 0 || std::io::Error::last_os_error().raw_os_error() == Some(libc::EPERM);
    pid == 0 || libc::pid_t::try_from(pid).is_ok_and(probe)
}
