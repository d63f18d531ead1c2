//! The free slices on each card of one node, and the choice among them. [`crate::records`] gives the sum.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::Arc;

use gpuslice_api::{CardUuid, Packing};

use super::card::{Card, Lack, Need};
use super::tenant::Tenant;
use crate::records::{NodeRecord, Plan};

/// The highest score that the scheduler takes from an extender.
pub const MAX_SCORE: u64 = 10;

/// How to choose among the cards that have room.
#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Policy {
    /// The fullest, which keeps the largest rooms for the largest pods
    Pack,
    /// The emptiest, which leaves each pod the most compute
    Spread,
}

/// How one pod's cards are chosen.
#[derive(Clone, Copy)]
pub struct Preference<'a> {
    policy: Policy,
    /// Before the policy, the cards that are least crowded for this pod come first.
    apart: Option<&'a Tenant>,
}

/// What a pod would meet on its cards, the weightiest first: urgent pods if it is one, its own replicas, which
/// would fail with it, and the [pressure](Card::pressure) of borrowers.
pub type Crowd = [u64; 3];

impl<'a> Preference<'a> {
    pub fn of(pod: &'a Tenant, default: Policy) -> Self {
        match pod.placement.packing {
            Some(Packing::Pack) => Policy::Pack.into(),
            Some(Packing::Spread) => Self { policy: Policy::Spread, apart: Some(pod) },
            None => Self { policy: default, apart: Some(pod) },
        }
    }

    fn crowd(self, card: &Card, need: Need) -> Crowd {
        let Some(pod) = self.apart else { return Crowd::default() };
        let urgent = if pod.is_urgent { card.urgent } else { 0 };
        [urgent, pod.workload.map_or(0, |workload| card.replicas(workload)), card.pressure(need)]
    }
}

impl From<Policy> for Preference<'_> {
    fn from(policy: Policy) -> Self {
        Self { policy, apart: None }
    }
}

/// What a pod that is bound to the node holds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Claim {
    pub need: Need,
    /// A pod that went around the extender has none.
    pub plan: Option<Plan>,
    /// Whether the kubelet has said that it admitted the pod. The node's record may say so sooner.
    pub started: bool,
    pub tenant: Arc<Tenant>,
}

/// By the pod's UID.
pub type Claims = HashMap<String, Claim>;

/// One node's cards, roomiest first.
#[derive(Clone, Debug, Default)]
pub struct Rooms {
    cards: Vec<Card>,
    unadmitted: Vec<Claim>,
}

impl Rooms {
    pub fn of<'a>(record: &NodeRecord, claims: impl IntoIterator<Item = (&'a String, &'a Claim)>) -> Self {
        let mut rooms = Self { cards: Vec::with_capacity(record.cards.len()), unadmitted: Vec::new() };
        for offer in &record.cards {
            rooms.cards.push(Card::of(offer, record.slice_size, rooms.cards.last()));
        }
        let mut unplanned = Vec::new();
        for (uid, claim) in claims {
            let given = record.given.get(uid).filter(|cards| !cards.is_empty());
            if given.is_none() && !claim.started {
                rooms.unadmitted.push(claim.clone());
            }
            match given.or(claim.plan.as_ref().map(|plan| &plan.0)) {
                Some(cards) => rooms.take(cards, claim),
                None => unplanned.push(claim),
            }
        }
        // The node plugin gives these the best fit.
        unplanned.sort_by_key(|claim| Reverse((claim.need.slices, claim.need.cards)));
        for claim in unplanned {
            rooms.sort();
            if let Some(plan) = rooms.choose(Need { limit: None, ..claim.need }, Policy::Pack) {
                rooms.take(&plan.0, claim);
            }
        }
        rooms.sort();
        rooms
    }

    /// With the operator's bound, if any, on the sum of each card's limits.
    pub fn bounded(mut self, max_limit_ratio: Option<f64>) -> Self {
        if let Some(ratio) = max_limit_ratio {
            self.cards.iter_mut().for_each(|card| card.bound_limits(ratio));
        }
        self
    }

    pub fn cards(&self) -> &[Card] {
        &self.cards
    }

    /// Without the cards that `pod` rules out, and the room that is `kept` for others.
    pub fn seen_by<'a>(&self, pod: &Tenant, kept: impl Iterator<Item = &'a Claim>) -> Cow<'_, Self> {
        let mut rooms = Cow::Borrowed(self);
        for claim in kept {
            let is_here = |plan: &&Plan| self.cards.iter().any(|card| plan.0.first() == Some(&card.uuid));
            if let Some(plan) = claim.plan.as_ref().filter(is_here) {
                rooms.to_mut().take(&plan.0, claim);
                rooms.to_mut().sort();
            }
        }
        let suits = |card: &Card| pod.placement.allows(&card.model, card.uuid);
        if !pod.placement.is_choosy() || self.cards.iter().all(suits) {
            return rooms;
        }
        let cards = rooms.cards.iter().filter(|card| suits(card)).cloned().collect();
        Cow::Owned(Self { cards, unadmitted: rooms.unadmitted.clone() })
    }

    /// The most slices that a pod could have on each of this many cards, if the node has so many.
    pub fn largest(&self, cards: usize) -> Option<u64> {
        self.cards.get(cards.checked_sub(1)?).map(|card| card.free)
    }

    pub fn fit(&self, need: Need) -> bool {
        self.lack(need).is_none()
    }

    /// What keeps a pod off this node, if anything does.
    pub fn lack(&self, need: Need) -> Option<Lack> {
        if self.largest(need.cards) < Some(need.slices) {
            return Some(Lack::Room);
        }
        let lacks = || self.cards.iter().map(|card| card.lack(need));
        lacks().filter(Option::is_none).nth(need.cards - 1).unwrap_or_else(|| lacks().flatten().max())
    }

    pub fn choose<'a>(&self, need: Need, preference: impl Into<Preference<'a>>) -> Option<Plan> {
        let mut cards: Vec<CardUuid> =
            self.chosen(need, preference.into())?.iter().map(|(_, card)| card.uuid).collect();
        cards.sort();
        Some(Plan(cards))
    }

    /// The crowd on the chosen cards together, and how well they suit the policy, by the part of them that would
    /// be taken.
    pub fn rate<'a>(&self, need: Need, preference: impl Into<Preference<'a>>) -> Option<(Crowd, u64)> {
        let preference = preference.into();
        let (mut sum, mut free) = (Crowd::default(), 0);
        for (crowd, card) in self.chosen(need, preference)? {
            sum = std::array::from_fn(|index| sum[index].saturating_add(crowd[index]));
            free += (card.free - need.slices).saturating_mul(MAX_SCORE) / card.offered;
        }
        let free = free / need.cards as u64;
        match preference.policy {
            Policy::Pack => Some((sum, MAX_SCORE - free)),
            Policy::Spread => Some((sum, free)),
        }
    }

    /// Whether a pod with this plan must wait until another is admitted.
    ///
    /// The kubelet tells the plugin only how many slices a pod wants. So all unadmitted pods that want equally
    /// many must have one plan: then it cannot matter which of them the plugin takes a call to be for.
    pub fn would_confuse(&self, need: Need, plan: &Plan) -> bool {
        self.unadmitted
            .iter()
            .any(|other| other.need.total() == need.total() && other.plan.as_ref() != Some(plan))
    }

    fn chosen(&self, need: Need, preference: Preference) -> Option<Vec<(Crowd, &Card)>> {
        let mut fitting = Vec::with_capacity(self.cards.len());
        let cards = self.cards.iter().filter(|card| card.lack(need).is_none());
        fitting.extend(cards.map(|card| (preference.crowd(card, need), card)));
        match preference.policy {
            Policy::Pack => fitting.reverse(),
            Policy::Spread => {}
        }
        fitting.sort_by_key(|(crowd, _)| *crowd);
        fitting.truncate(need.cards);
        (fitting.len() == need.cards).then_some(fitting)
    }

    fn take(&mut self, cards: &[CardUuid], claim: &Claim) {
        for card in self.cards.iter_mut().filter(|card| cards.contains(&card.uuid)) {
            let slices = claim.need.total().div_ceil(cards.len() as u64);
            card.take(&claim.tenant, Need { slices, ..claim.need });
        }
    }

    fn sort(&mut self) {
        self.cards.sort_by_key(|card| (Reverse(card.free), card.uuid));
    }
}

#[cfg(test)]
#[path = "rooms_tests.rs"]
mod tests;
