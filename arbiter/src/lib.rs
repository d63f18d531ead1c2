//! Decides who may use one card's memory: all pods' needs in, allowances out. It does no I/O and reads no clock.
//!
//! A round turns what each pod says into a [`claim`], with the help of its [`history`]. [`shares`] divides the [`pool`]
//! among the claims, and [`allowances`] moves each pod as far towards its share as is safe now.

#![forbid(unsafe_code)]

mod allowances;
mod claim;
mod history;
mod pool;
mod shares;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::time::Duration;

use gpuslice_api::{Allowance, Bounds, Bytes, Standing, Terms};

use self::claim::Claim;
use self::history::History;
use self::pool::{Pool, Sighting};
use self::shares::Share;

/// How long a lease lasts, and how often it is renewed.
pub const LEASE: Duration = Duration::from_secs(3);
const RENEW_EVERY: Duration = Duration::from_secs(1);
/// How long a borrower may keep a waiting owner's memory, unless the operator says otherwise.
pub const RETURN_WITHIN: Duration = Duration::from_secs(20);
/// How soon the next round comes while a waiter's memory is on its way, and while it is not.
const EAGER: Duration = Duration::from_millis(2);
const WATCHFUL: Duration = Duration::from_millis(40);

/// The card, by the driver's figures.
#[derive(Clone, Copy, Debug)]
pub struct Card {
    /// The most that pods may have of it.
    pub capacity: Bytes,
    /// What is free now.
    pub free: Bytes,
}

/// One pod on the card.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tenant {
    /// From its grant.
    pub bounds: Bounds,
    /// From its grant.
    pub terms: Terms,
    /// Its own word. There is none if its ledger cannot be read, and it then has exactly its budget.
    pub report: Option<Report>,
    /// What the driver lately listed for its processes, or zero.
    pub audited: Bytes,
}

/// What a pod says of itself. Nothing in it is trusted.
#[derive(Clone, Copy, Debug, Default)]
pub struct Report {
    /// What it holds.
    pub used: Bytes,
    /// The part of that which may not be on the card, as it is arriving or leaving.
    pub in_transit: Bytes,
    /// The part of it which only a park could move, and the part of that which nothing could.
    pub slow: Bytes,
    /// See `slow`.
    pub fixed: Bytes,
    /// What its first waiter asks for.
    pub wanted: Bytes,
    /// The least that another of its waiters asks for.
    pub also_wanted: Bytes,
    /// What it has moved off the card.
    pub away: Bytes,
    /// Whether its first request may take it past its budget.
    pub borrows: bool,
    /// When it last used the card.
    pub last_active: Duration,
    /// Whether memory of its is being copied to or from the card.
    pub is_moving: bool,
    /// Whether one of its busy processes would fit in its budget.
    pub has_small_work: bool,
}

/// Something that a pod's user must hear of. Pods are named by their places in the round's list.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// A busy pod is taken off the card. If no pod needs the memory, its own limit or a stranger is the cause.
    #[allow(missing_docs)]
    Paused { pod: usize, needed_by: Option<usize> },
    /// A pod has kept an owner's memory for too long, and must be ended. This comes in each round until it is.
    #[allow(missing_docs)]
    Overdue { pod: usize, needed_by: usize },
}

/// The outcome of a round.
#[derive(Clone, Debug, Default)]
pub struct Decision {
    /// In the order of the pods. They must be stored and announced before the next round's reports are read.
    pub allowances: Vec<Allowance>,
    /// See [`Event`].
    pub events: Vec<Event>,
    /// How soon the next round is due, unless a pod rings or a grant changes first.
    pub next: Option<Duration>,
}

/// What is remembered between rounds. Losing it costs pods their places in the queue, and nothing else.
pub struct Arbiter<K> {
    return_within: Duration,
    histories: BTreeMap<K, History>,
    last_round: Duration,
    last_ticket: u64,
    /// When all of the card's leases end.
    until: Duration,
    pool: Pool,
}

impl<K: Ord + Clone> Arbiter<K> {
    /// A borrower gets `return_within`, and a second for each GiB, to give a waiting owner its memory.
    pub fn new(return_within: Duration) -> Self {
        let (last_round, until) = Default::default();
        Self {
            return_within,
            histories: BTreeMap::new(),
            last_round,
            last_ticket: 0,
            until,
            pool: Pool::default(),
        }
    }

    /// One round. `now` is from before the reports were read.
    pub fn decide(&mut self, now: Duration, card: Card, pods: &[(K, Tenant)]) -> Decision {
        let elapsed = now.saturating_sub(std::mem::replace(&mut self.last_round, now));
        let mut earlier = std::mem::take(&mut self.histories);
        let claim = |(key, tenant): &(K, Tenant)| {
            Claim::new(
                now,
                card.capacity,
                tenant,
                earlier.remove(key).unwrap_or_default(),
                &mut self.last_ticket,
            )
        };
        let mut claims: Vec<Claim> = pods.iter().map(claim).collect();
        let with = |part: fn(&Claim) -> Bytes| card.capacity.min(card.free + claims.iter().map(part).sum());
        let sighting = Sighting { least: with(|claim| claim.settled), most: with(|claim| claim.used) };
        let (visible, pool) = self.pool.see(now, sighting);
        let mut shares = shares::divide(pool, &claims);
        if self.end_turns(now, &mut claims, &shares) {
            shares = shares::divide(pool, &claims);
        }
        if self.until <= now + LEASE - RENEW_EVERY {
            self.until = now + LEASE;
        }
        let allowances = allowances::towards(&shares, &mut claims, (visible, pool), (now, self.until));
        let events = self.events(now, &mut claims, &shares, &allowances);
        for ((claim, share), allowance) in claims.iter_mut().zip(&shares).zip(&allowances) {
            claim.conclude(now, elapsed, share.is_left_out, allowance);
        }
        let next = self.next_round(now, &claims, &allowances);
        self.histories =
            pods.iter().zip(claims).map(|((key, _), claim)| (key.clone(), claim.history)).collect();
        Decision { allowances, events, next }
    }

    /// Sends those whose turns are over to the back of the queue, if an equal is waiting. Returns whether any went.
    fn end_turns(&mut self, now: Duration, claims: &mut [Claim], shares: &[Share]) -> bool {
        let left_out = claims.iter().zip(shares).filter(|(_, share)| share.is_left_out);
        let waiters: Vec<_> = left_out.map(|(claim, _)| (claim.terms, claim.history.last_waited)).collect();
        let mut over: Vec<&mut Claim> = claims.iter_mut().collect();
        over.retain(|claim| {
            let equals = || waiters.iter().filter(|(terms, _)| terms.priority == claim.terms.priority);
            let patience = equals().map(|(terms, _)| terms.max_pause / (equals().count() as u32 + 1)).min();
            let slowest = equals().map(|(_, waited)| *waited).max().unwrap_or_default();
            patience.is_some_and(|patience| claim.history.is_turn_over(now, slowest, patience))
        });
        over.sort_by_key(|claim| claim.history.ticket);
        over.iter_mut().for_each(|claim| claim.history.requeue(now, &mut self.last_ticket));
        !over.is_empty()
    }

    fn events(
        &self,
        now: Duration,
        claims: &mut [Claim],
        shares: &[Share],
        allowances: &[Allowance],
    ) -> Vec<Event> {
        let is_short = |pod: &usize| claims[*pod].is_waiting && allowances[*pod].bytes < shares[*pod].bytes;
        let is_owner = |pod: &usize| allowances[*pod].bytes < claims[*pod].own();
        let short: Vec<usize> = shares::queue(claims).into_iter().filter(is_short).collect();
        let owners: Vec<usize> = short.iter().copied().filter(is_owner).collect();
        let mut events = Vec::new();
        for (pod, allowance) in allowances.iter().enumerate() {
            let claim = &claims[pod];
            let due = |owner: &usize| claim.due_date(&claims[*owner], self.return_within, allowance.bytes);
            if let Some(needed_by) =
                owners.iter().copied().find(|owner| due(owner).is_some_and(|due| now >= due))
            {
                events.push(Event::Overdue { pod, needed_by });
            }
            if claim.is_busy
                && allowance.standing == Standing::Paused
                && claim.written.standing != Standing::Paused
            {
                let needed_by = owners.first().or(short.first()).copied();
                events.push(Event::Paused { pod, needed_by });
                if let Some(needer) = needed_by.filter(|_| claim.history.is_in_mid_turn(now)) {
                    claims[needer].history.note_interrupting();
                }
            }
        }
        events
    }

    fn next_round(&self, now: Duration, claims: &[Claim], allowances: &[Allowance]) -> Option<Duration> {
        let all = || claims.iter().zip(allowances);
        let waits = all().any(|(claim, allowance)| claim.is_waiting && allowance.bytes < claim.need);
        if all().any(|(claim, allowance)| allowance.bytes < claim.allowed) {
            Some(Duration::ZERO)
        } else if waits && all().any(|(claim, allowance)| claim.used > allowance.bytes && !claim.is_stubborn)
        {
            Some(EAGER)
        } else if waits || self.pool.is_in_doubt() {
            Some(WATCHFUL)
        } else if all().any(|(_, allowance)| allowance.standing != Standing::Served) {
            Some(5 * WATCHFUL)
        } else if all().any(|(_, allowance)| !allowance.until.is_zero()) {
            Some((self.until + RENEW_EVERY - LEASE).saturating_sub(now))
        } else {
            all()
                .any(|(claim, allowance)| allowance.bytes > claim.used.max(claim.memory))
                .then_some(RENEW_EVERY)
        }
    }
}
