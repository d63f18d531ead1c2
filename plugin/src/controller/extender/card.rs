//! One card, what its pods have of it, and how well it suits one more.

use std::sync::Arc;

use gpuslice_api::{Bytes, CardUuid};

use super::tenant::{Tenant, Workload};
use crate::records::CardOffer;

/// Cards whose pressure differs by less than one part in so many count as equal.
const PRESSURE_STEPS: f64 = 10.0;

/// What a pod asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Need {
    /// On each card. It is not zero.
    pub slices: u64,
    /// Nor is this.
    pub cards: usize,
    /// Its `memory-limit`.
    pub limit: Option<Bytes>,
}

impl Need {
    /// All that the node plugin is told of a pod.
    pub fn total(self) -> u64 {
        self.slices.saturating_mul(self.cards as u64)
    }
}

/// Why a card cannot take a pod, the nearest miss last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Lack {
    /// Too few of its slices are free.
    Room,
    /// It is smaller than the pod's limit.
    Size,
    /// Its pods' limits would add up to more than the operator allows.
    Limits,
}

#[derive(Clone, Debug)]
pub struct Card {
    pub uuid: CardUuid,
    pub model: Arc<str>,
    pub offered: u64,
    pub free: u64,
    pub held: Vec<Share>,
    /// The sum of their limits.
    pub limits: Bytes,
    /// How many of them are urgent. Scoring reads every card of the cluster, so it must not visit the pods.
    pub urgent: u64,
    /// The slices of those that do not lend.
    unlent: u64,
    workloads: Vec<Workload>,
    max_limits: Option<Bytes>,
    slice_size: Bytes,
    /// Zero if the node's plugin is of a release that cannot lend.
    size: Bytes,
    used: Bytes,
}

/// What one pod has of a card.
#[derive(Clone, Debug)]
pub struct Share {
    pub tenant: Arc<Tenant>,
    pub slices: u64,
    /// Its budget, if it does not borrow.
    pub limit: Bytes,
}

impl Card {
    /// It shares its model's name with a `sibling` that has the same, which spares a filter a read from memory.
    pub fn of(offer: &CardOffer, slice_size: Bytes, sibling: Option<&Self>) -> Self {
        let same = sibling.map(|sibling| &sibling.model).filter(|model| ***model == *offer.model);
        Self {
            uuid: offer.uuid,
            model: same.cloned().unwrap_or_else(|| offer.model.as_str().into()),
            offered: offer.slices,
            free: offer.slices,
            held: Vec::new(),
            limits: Bytes::ZERO,
            urgent: 0,
            unlent: 0,
            workloads: Vec::new(),
            max_limits: None,
            slice_size,
            size: slice_size.times(offer.whole),
            used: slice_size.times(offer.used),
        }
    }

    /// Lets its pods' limits add up to at most so many times its size.
    pub fn bound_limits(&mut self, ratio: f64) {
        let size = self.size.max(self.slice_size.times(self.offered));
        self.max_limits = Some(Bytes::new((size.get() as f64 * ratio) as u64));
    }

    pub fn take(&mut self, tenant: &Arc<Tenant>, need: Need) {
        let share = Share { tenant: tenant.clone(), slices: need.slices, limit: self.limit(need) };
        self.free = self.free.saturating_sub(share.slices);
        self.limits += share.limit;
        self.urgent += u64::from(tenant.is_urgent);
        self.unlent = self.unlent.saturating_add(if tenant.lends { 0 } else { share.slices });
        self.workloads.extend(tenant.workload);
        self.held.push(share);
    }

    pub fn replicas(&self, workload: Workload) -> u64 {
        self.workloads.iter().filter(|other| **other == workload).count() as u64
    }

    pub fn lack(&self, need: Need) -> Option<Lack> {
        if self.free < need.slices {
            Some(Lack::Room)
        } else if !self.is_large_enough(need) {
            Some(Lack::Size)
        } else {
            (!self.excess(self.limit(need)).is_zero()).then_some(Lack::Limits)
        }
    }

    pub fn is_large_enough(&self, need: Need) -> bool {
        self.limit(need) <= self.size.max(self.slice_size.times(need.slices))
    }

    /// The most that a pod with this need could use of it.
    pub fn limit(&self, need: Need) -> Bytes {
        self.slice_size.times(need.slices).max(need.limit.unwrap_or_default())
    }

    /// By how much its pods' limits would pass the operator's bound, if they grew by `more`.
    pub fn excess(&self, more: Bytes) -> Bytes {
        self.max_limits.map_or(Bytes::ZERO, |most| self.limits + more - most)
    }

    /// How hard borrowers would compete for it with one more pod. It is zero while all can have their limits
    /// at once. Past that it is the sum of the limits, counted up to twice as far as the card is really taken.
    pub fn pressure(&self, need: Need) -> u64 {
        let (offered, limits) = (self.slice_size.times(self.offered), self.limits + self.limit(need));
        if limits <= offered {
            return 0;
        }
        let taken = self.used.max(self.slice_size.times(self.unlent)).min(offered);
        let part = |bytes: Bytes| bytes.get() as f64 / offered.get() as f64;
        (part(limits) * (1.0 + part(taken)) * PRESSURE_STEPS) as u64
    }
}
