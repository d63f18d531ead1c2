//! A pod's figures, as `status` and the metrics of the sidecar and of the node all show them.

use std::time::Duration;

use gpuslice_api::{Bounds, Bytes, Reclaim, Standing};

use crate::{Counters, Holding, Kind, Ledger, Reclaimed, Snapshot, now};

/// All that the ledger says about a pod.
#[derive(Clone, Debug, Default)]
pub struct Summary {
    /// Its processes.
    pub snapshot: Snapshot,
    /// By the card's index in the grant.
    pub cards: Vec<Usage>,
    /// Its totals.
    pub counters: Counters,
    /// Whether its ladder stops short of moving processes.
    pub stays: bool,
    /// How long ago its sidecar last ran a round, if it ever did.
    pub sidecar_silence: Option<Duration>,
}

/// What a pod's processes hold of one card together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// What is charged against the budget.
    pub used: Bytes,
    /// The most that was ever charged.
    pub peak: Bytes,
    /// The part of the charge that contexts and the driver itself take.
    pub context: Bytes,
    /// What shrunk and parked processes gave back, and need again to wake.
    pub away: Bytes,
    /// The part of that which was swapped.
    pub swapped: Bytes,
}

/// How a pod stands with its neighbours on one card.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Loan {
    /// The most that it may use by borrowing.
    pub limit: Bytes,
    /// What it may use just now.
    pub allowance: Bytes,
    /// The part of its budget that it would have to ask for.
    pub lent: Bytes,
    /// What it holds beyond its budget, by the arbiter's leave.
    pub borrowed: Bytes,
    /// See [`Standing`].
    pub standing: Standing,
}

/// One metric of a `T`: the end of its name, its help text, and how to read it.
pub type Figure<T> = (&'static str, &'static str, fn(&T) -> f64);

impl Usage {
    /// The gauges of one card, but for [`away`](Self::away), which the sidecar and the node name differently.
    pub const FIGURES: [Figure<Self>; 4] = [
        ("used_bytes", "What is charged against the budget.", |usage| usage.used.get() as f64),
        ("peak_bytes", "The most that was ever charged.", |usage| usage.peak.get() as f64),
        ("context_bytes", "The part of the charge that contexts and the driver itself take.", |usage| {
            usage.context.get() as f64
        }),
        ("swapped_bytes", "Data that is in host memory by a swap.", |usage| usage.swapped.get() as f64),
    ];
}

impl Loan {
    /// The gauges of one card.
    pub const FIGURES: [Figure<Self>; 4] = [
        ("limit_bytes", "The most that the pod may use by borrowing.", |loan| loan.limit.get() as f64),
        ("allowance_bytes", "What it may use just now.", |loan| loan.allowance.get() as f64),
        ("lent_bytes", "The part of its budget that is lent.", |loan| loan.lent.get() as f64),
        ("borrowed_bytes", "What it has borrowed beyond its budget.", |loan| loan.borrowed.get() as f64),
    ];

    /// That of a pod with these bounds, which has `used` this much.
    pub fn of(bounds: Bounds, used: Bytes) -> Self {
        let (allowance, standing) = (bounds.allowed(now()), bounds.standing(now()));
        let borrowed =
            if standing == Standing::Paused { used } else { used.min(bounds.limit) } - bounds.memory;
        Self { limit: bounds.limit, allowance, lent: bounds.memory - allowance, borrowed, standing }
    }
}

impl Counters {
    /// The counters of the pod as a whole.
    pub const FIGURES: [Figure<Self>; 14] = [
        ("refusals_total", "Requests that ended in out-of-memory.", |all| all.refusals as f64),
        ("waits_granted_total", "Requests that did not fit at first and got room by waiting.", |all| {
            all.waits_granted as f64
        }),
        ("wait_seconds_total", "How long those requests waited.", |all| all.waited.as_secs_f64()),
        ("paused_seconds_total", "How long processes have waited for borrowed memory.", |all| {
            all.paused.as_secs_f64()
        }),
        ("returns_total", "Requests that waited for memory which the pod had lent.", |all| {
            all.returns as f64
        }),
        ("return_seconds_total", "How long those requests waited.", |all| all.returning.as_secs_f64()),
        ("wakes_total", "Parked processes that came back.", |all| all.wakes as f64),
        ("wake_seconds_total", "How long their restores took.", |all| all.woke.as_secs_f64()),
        ("compute_seconds_total", "Time on its cards, while priorities or weights were in force.", |all| {
            all.compute.on_card.as_secs_f64()
        }),
        ("held_seconds_total", "Time with a launch held for other pods.", |all| {
            all.compute.held.as_secs_f64()
        }),
        ("swap_out_bytes_total", "Data that swaps moved to host memory.", |all| {
            all.swapped_out.bytes.get() as f64
        }),
        ("swap_out_seconds_total", "How long that took.", |all| all.swapped_out.time.as_secs_f64()),
        ("swap_in_bytes_total", "Swapped data that came back.", |all| all.swapped_in.bytes.get() as f64),
        ("swap_in_seconds_total", "How long that took.", |all| all.swapped_in.time.as_secs_f64()),
    ];
}

impl Reclaimed {
    /// The counters of one step.
    pub const FIGURES: [Figure<Self>; 2] = [
        ("reclaims_total", "Steps of the ladder that freed something.", |step| step.count as f64),
        ("reclaimed_bytes_total", "What they freed. For trim that is host memory.", |step| {
            step.bytes.get() as f64
        }),
    ];
}

impl Ledger {
    /// Reads and sums up the ledger of a pod that has `cards` cards.
    pub fn summary(self, cards: usize) -> Summary {
        let snapshot = self.snapshot(cards);
        let usage = |card| {
            let sum =
                |part: fn(Holding) -> Bytes| snapshot.processes.iter().map(|each| part(each.on(card))).sum();
            Usage {
                used: snapshot.used(card),
                peak: self.peak(card),
                context: sum(|holding| holding.of(Kind::Context)),
                away: sum(|holding| holding.away),
                swapped: sum(|holding| holding.swapped),
            }
        };
        let stays = self.pacing().reclaim < Reclaim::Processes;
        let (counters, sidecar_silence) = (self.counters(), self.sidecar_silence());
        Summary { cards: (0..cards).map(usage).collect(), stays, counters, sidecar_silence, snapshot }
    }
}
