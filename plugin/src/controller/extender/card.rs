//! One card, what its pods have of it, and how well it suits one more.

use std::sync::Arc;

use gpuslice_api::{Bytes, CardUuid};

use super::tenant::Tenant;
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
    pub model: String,
    pub offered: u64,
    pub free: u64,
    pub held: Vec<Share>,
    /// The sum of their limits.
    pub limits: Bytes,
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
    pub fn of(offer: &CardOffer, slice_size: Bytes) -> Self {
        Self {
            uuid: offer.uuid,
            model: offer.model.clone(),
            offered: offer.slices,
            free: offer.slices,
            held: Vec::new(),
            limits: Bytes::ZERO,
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
        self.held.push(share);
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
        let unlent = self.held.iter().filter(|share| !share.tenant.lends).map(|share| share.slices).sum();
        let taken = self.used.max(self.slice_size.times(unlent)).min(offered);
        let part = |bytes: Bytes| bytes.get() as f64 / offered.get() as f64;
        (part(limits) * (1.0 + part(taken)) * PRESSURE_STEPS) as u64
    }
}
