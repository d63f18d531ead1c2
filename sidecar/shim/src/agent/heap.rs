//! Giving the heap back before the container's limit.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use gpuslice_api::{Bytes, Reclaim};
use gpuslice_ledger::{Blocker, Note, Step, now};

use crate::accounting::{self, Accounting, pod};
use crate::gate;
use crate::os::cgroup::{self, BRINK, Limit};
use crate::os::heap::{Rest, TRIM_REST, Usage, addresses_are_limited, resident, trim, writable};
use crate::residency::{host, sweep};

/// A thread looks at the heap each time that it has asked for this much.
pub const STRIDE: Bytes = Bytes::mib(16);
/// From this percentage of a limit on, heaps are trimmed, though at most a twentieth of the time.
const NEAR: u64 = 80;
/// A process with less resident memory than this is left alone.
const SMALL: Bytes = Bytes::mib(64);
/// From this size, or a quarter of its limit, a process gets an agent though it never uses CUDA.
const LARGE: Bytes = Bytes::mib(256);
/// How often the agent, or a thread that allocates steadily, looks.
const LOOK_EVERY: Duration = Duration::from_millis(250);
/// How often pinned caches are emptied near the limit. They are slow to fill again.
const PINNED_REST: Duration = Duration::from_secs(5);

static LOOK_REST: Rest = Rest::new();
/// What the allocator was asked for since that last called for a look.
static ASKED: AtomicU64 = AtomicU64::new(0);
/// `Usage::growth` at the last look.
static GROWTH_SEEN: AtomicU64 = AtomicU64::new(0);

/// Trims if `coming` more bytes would bring the container near its limit. Returns whether they would.
fn trim_if_near(pod: &pod::Pod, limits: &[Limit], coming: Bytes) -> bool {
    let past = |percent| limits.iter().any(|limit| limit.is_past(percent, coming));
    let near = past(NEAR);
    if near && (TRIM_REST.is_over() || (!coming.is_zero() && past(BRINK))) {
        let before = resident();
        trim();
        pod.ledger.count_reclaim(Step::Trim, before - resident());
    }
    near
}

/// Called from the allocator, before it takes `size` bytes and after it has taken many. A thread that
/// polls would lose the race with one large allocation. Returns whether the process now needs an agent.
#[cold]
pub fn look_before_allocating(size: Bytes, asked: Bytes) -> bool {
    let large = size >= STRIDE;
    if gate::on_our_thread() {
        return false;
    }
    // Until there is an agent, growth calls for a look too: it may be the last before the program goes idle.
    let usage = accounting::get().is_none().then(Usage::now);
    // So does asking for much, since the program may fill it later with no call.
    let asked_much = usage.is_some() && Bytes::new(ASKED.fetch_add(asked.get(), Relaxed)) + asked >= SMALL;
    // A fork counts its faults from zero.
    let grown = |usage: &Usage| usage.growth.get().abs_diff(GROWTH_SEEN.load(Relaxed)) >= STRIDE.get();
    let small = |usage: &Usage| usage.peak + size < SMALL;
    let is_due = !usage.as_ref().is_some_and(small)
        && (large || usage.as_ref().is_some_and(grown) || LOOK_REST.is_over());
    if !(is_due || asked_much) {
        return false;
    }
    LOOK_REST.begin(LOOK_EVERY);
    let mut held = Bytes::ZERO;
    if let Some(usage) = usage {
        GROWTH_SEEN.store(usage.growth.get(), Relaxed);
        held = if asked_much {
            ASKED.store(0, Relaxed);
            writable()
        } else {
            resident()
        };
        if held + size < SMALL {
            return false;
        }
    }
    let Some(pod) = pod::open().ok().filter(|pod| pod.ledger.pacing().reclaim != Reclaim::Off) else {
        return false;
    };
    let limits = cgroup::limits();
    trim_if_near(pod, &limits, if large { size } else { Bytes::ZERO });
    let enough = limits.iter().map(|limit| Bytes::new(limit.bytes.get() / 4)).fold(LARGE, Bytes::min);
    // A thread takes 72 MiB of addresses, for its stack and its part of the heap.
    held >= enough && !addresses_are_limited()
}

/// The agent's regular look at host memory.
#[derive(Default)]
pub struct Watch {
    next_look: Duration,
    next_pinned: Duration,
}

impl Watch {
    pub fn look(&mut self, accounting: &'static Accounting) {
        if now() < self.next_look {
            return;
        }
        let limits = cgroup::limits();
        self.next_look = now() + if limits.is_empty() { 4 * LOOK_EVERY } else { LOOK_EVERY };
        accounting.slot.set_host_resident(resident());
        if accounting.slot.blockers().has(Blocker::HostMemory)
            && host::reserve(accounting.slot, accounting.charged()).is_some()
        {
            accounting.slot.set_blocker(Blocker::HostMemory, false);
        }
        let (bounds, away) = (accounting.pod.limits.bounds(0), accounting.books().holding(0).away);
        let is_short = bounds.limit > bounds.memory && !cgroup::has_room_for(bounds.limit - away);
        accounting.slot.set_note(Note::CannotSwap, is_short);
        let near = accounting.pod.ledger.pacing().reclaim != Reclaim::Off
            && trim_if_near(accounting.pod, &limits, Bytes::ZERO);
        let free_to_sweep = !sweep::is_running() && accounting.slot.pending().is_none();
        if near && free_to_sweep && now() >= self.next_pinned && !accounting.charged().is_zero() {
            self.next_pinned = now() + PINNED_REST;
            sweep::begin(accounting, |accounting| sweep::trim_host(accounting, true));
        }
    }
}
