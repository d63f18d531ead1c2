//! A card with pods that behave as the shim does, in steps of simulated time.

use std::time::Duration;

use gpuslice_api::{Allowance, Bounds, Bytes, Standing, Terms};

use crate::shares::HEADROOM;
use crate::{Arbiter, Card, Event, RETURN_WITHIN, Report, Tenant};

pub const STEP: Duration = Duration::from_millis(20);
/// What leaves the card in one step.
const SWAP: Bytes = Bytes::mib(400);

pub fn gib(count: u64) -> Bytes {
    Bytes::mib(1024 * count)
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Fault {
    #[default]
    None,
    Stopped,
    /// It keeps its memory, and says that it holds none.
    Lying,
    Truncated,
}

#[derive(Clone, Debug, Default)]
pub struct Pod {
    pub bounds: Bounds,
    pub terms: Terms,
    /// What it needs on the card to work.
    pub size: Bytes,
    pub is_working: bool,
    pub fault: Fault,
    pub used: Bytes,
    /// The part of that which nothing can move.
    pub fixed: Bytes,
    /// How long the driver takes to give it memory, and what it has counted but not yet got.
    pub latency: Duration,
    pub arriving: (Bytes, Duration),
    pub last_active: Duration,
    /// How long it has worked, how long it has now waited, and its longest wait.
    pub worked: Duration,
    pub waiting: Duration,
    pub longest_wait: Duration,
    pub pauses: u32,
    pub is_evicted: bool,
}

impl Pod {
    pub fn new(memory: Bytes, limit: Option<Bytes>) -> Self {
        let terms = Terms { memory_limit: limit, ..Terms::default() };
        let bounds = Bounds { memory, limit: terms.limit(memory), allowance: Allowance::whole(memory) };
        Self { bounds, terms, ..Self::default() }
    }

    pub fn work(&mut self, size: Bytes) {
        (self.size, self.is_working) = (size, true);
        self.used = self.used.min(size);
    }

    fn step(&mut self, now: Duration, free: Bytes) {
        if now < self.arriving.1 {
            return;
        }
        assert!(std::mem::take(&mut self.arriving).0 <= free, "the driver has no room for {self:?}");
        let (allowed, standing) = (self.bounds.allowed(now), self.bounds.standing(now));
        if self.fault != Fault::None {
            return;
        }
        if self.used > allowed
            && (standing == Standing::Paused || (standing != Standing::Served && !self.is_working))
        {
            self.used = allowed.max(self.used - SWAP);
        } else if self.is_working && self.size <= allowed && self.size - self.used <= free {
            if !self.latency.is_zero() && self.used < self.size {
                self.arriving = (self.size - self.used, now + self.latency);
            }
            self.used = self.size;
        }
        if self.is_working && self.used == self.size {
            (self.last_active, self.waiting) = (now, Duration::ZERO);
            self.worked += STEP;
        } else {
            self.waiting = if self.is_working { self.waiting + STEP } else { Duration::ZERO };
            self.longest_wait = self.longest_wait.max(self.waiting);
        }
    }

    fn tenant(&self) -> Tenant {
        let asks = self.is_working && self.fault == Fault::None;
        let report = Report {
            used: if self.fault == Fault::Lying { Bytes::ZERO } else { self.used },
            fixed: self.fixed,
            slow: self.fixed,
            in_transit: self.arriving.0,
            is_moving: !self.arriving.0.is_zero(),
            wanted: if asks { self.size - self.used } else { Bytes::ZERO },
            borrows: true,
            last_active: self.last_active,
            ..Report::default()
        };
        let report = (self.fault != Fault::Truncated).then_some(report);
        Tenant { bounds: self.bounds, terms: self.terms, report, audited: self.used }
    }
}

pub struct World {
    pub now: Duration,
    pub capacity: Bytes,
    pub strangers: Bytes,
    pub pods: Vec<Pod>,
    /// There is none while it is down.
    pub arbiter: Option<Arbiter<usize>>,
    pub events: Vec<Event>,
    pub next: Option<Duration>,
}

impl World {
    /// Borrowers can fill `room`.
    pub fn new(room: Bytes, pods: Vec<Pod>) -> Self {
        let capacity = room + HEADROOM;
        let (now, arbiter) = (Duration::from_secs(1000), Some(Arbiter::new(RETURN_WITHIN)));
        Self { now, capacity, strangers: Bytes::ZERO, pods, arbiter, events: Vec::new(), next: None }
    }

    pub fn free(&self) -> Bytes {
        self.capacity - self.strangers - self.pods.iter().map(|pod| pod.used - pod.arriving.0).sum()
    }

    /// What the pods could take now without asking.
    pub fn exposure(&self) -> Bytes {
        self.pods.iter().map(|pod| pod.used.max(pod.bounds.allowed(self.now))).sum()
    }

    pub fn step(&mut self) {
        self.now += STEP;
        let card = Card { capacity: self.capacity, free: self.free() };
        if let Some(arbiter) = &mut self.arbiter {
            let tenants: Vec<_> = self.pods.iter().map(Pod::tenant).enumerate().collect();
            let decision = arbiter.decide(self.now, card, &tenants);
            self.pods
                .iter_mut()
                .zip(decision.allowances)
                .for_each(|(pod, given)| pod.bounds.allowance = given);
            for event in &decision.events {
                match *event {
                    Event::Paused { pod, .. } => self.pods[pod].pauses += 1,
                    Event::Overdue { pod, .. } => {
                        let Pod { bounds, terms, .. } = self.pods[pod];
                        self.pods[pod] = Pod { bounds, terms, is_evicted: true, ..Pod::default() };
                    }
                }
            }
            self.events.extend(decision.events);
            self.next = decision.next;
        }
        for pod in 0..self.pods.len() {
            let free = self.free();
            self.pods[pod].step(self.now, free);
        }
    }

    pub fn run(&mut self, seconds: f64) {
        (0..(seconds / STEP.as_secs_f64()).round() as u32).for_each(|_| self.step());
    }

    /// What each pod holds, in GiB.
    pub fn used(&self) -> Vec<u64> {
        self.pods.iter().map(|pod| pod.used.units(gib(1))).collect()
    }
}
