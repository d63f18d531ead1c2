//! Which of a card's waiters are served now, which go on waiting, and which are refused.

use gpuslice_api::Bytes;
use gpuslice_ledger::{Blocker, Kind, Process, SHRINK_IDLE, State, Step, Verdict, Want};

use super::ladder::Demand;
use super::{Round, SWEEP_REST};

impl<'a> Round<'a> {
    pub(super) fn wants_on(&self, card: usize) -> impl Iterator<Item = (&'a Process, Want)> + use<'a> {
        let wants = self.snapshot.processes.iter().filter_map(|process| Some((process, process.want?)));
        wants.filter(move |(_, want)| want.card == card)
    }

    /// The arbiter will not give more for now, so the pod's idle memory must make up for what it can.
    pub(super) fn make_do(&self, demand: &mut Demand<'a>, allowed: Bytes) {
        let wanted: Bytes = self.wants_on(demand.card).map(|(_, want)| want.bytes).sum();
        demand.shortfall = self.snapshot.used(demand.card) + wanted - allowed;
        demand.began = self.wants_on(demand.card).map(|(_, want)| want.since).min().or(demand.began);
        demand.retrying = self
            .wants_on(demand.card)
            .filter_map(|(process, want)| want.retries.then_some(process))
            .collect();
    }

    /// Goes through the waiters, first come first served, and returns what the served ones lack. One that
    /// can only wait for a busy process is set aside, so that it holds nobody up and nobody is parked in vain.
    pub(super) fn serve_queue(&mut self, card: usize, budget: Bytes) -> Demand<'a> {
        let processes = &self.snapshot.processes;
        let mut waiters: Vec<(&Process, Want)> = self.wants_on(card).collect();
        waiters.sort_by_key(|(_, want)| want.ticket);

        let used = self.snapshot.used(card);
        let (mut wanted, mut began, mut retrying, mut aside, mut anyone_answered) =
            (used, None, Vec::new(), Vec::new(), false);
        for (process, want) in waiters {
            let need = wanted + want.bytes - budget;
            let others = || processes.iter().filter(|other| other.slot != process.slot);
            if need <= others().map(|other| self.offer_now(other, card, want.since)).sum() {
                wanted += want.bytes;
                if !need.is_zero() {
                    began.get_or_insert(want.since);
                    retrying.extend(want.retries.then_some(process));
                } else if !aside.is_empty() {
                    self.answer(process, Verdict::Pass);
                }
            } else if !want.retries
                && used + want.bytes - budget
                    <= others().map(|other| self.offer_later(other, card, want.since, want.patient)).sum()
            {
                aside.push((process, want));
                continue;
            } else {
                self.answer(process, Verdict::Refuse);
            }
            anyone_answered = true;
        }
        if let (Some((_, first)), false) = (aside.first(), anyone_answered) {
            self.attend_to_the_stalled(card, used + first.bytes - budget, &aside);
        }
        // With no waiter, a shortfall is memory that the driver took by itself.
        Demand {
            card,
            shortfall: wanted - budget,
            began: Some(began.unwrap_or(self.now.saturating_sub(SWEEP_REST))),
            retrying,
        }
    }

    /// All waiters are set aside, and the first of them is `need` short.
    fn attend_to_the_stalled(&mut self, card: usize, need: Bytes, aside: &[(&Process, Want)]) {
        let Some(((foremost, first), later)) = aside.split_first() else { return };
        let bystanders = || {
            self.snapshot
                .processes
                .iter()
                .filter(|process| aside.iter().all(|(waiter, _)| waiter.slot != process.slot))
        };
        if need > bystanders().map(|other| self.offer_later(other, card, first.since, first.patient)).sum() {
            // They wait for each other. The latest that holds little but a context leaves the card meanwhile.
            // Failing that, the latest gives up, and may then go idle or end.
            let holders = || later.iter().rev().filter(|(process, _)| !process.on(card).total.is_zero());
            let can_leave = |(process, want): &&(&Process, Want)| {
                let holding = process.on(card);
                want.can_park
                    && holding.data() <= holding.of(Kind::Context)
                    && self.is_open_to(process, Step::Park, None)
            };
            // One that is partly swapped loses least by letting go of the rest, whatever its place.
            let is_half_out = |(process, want): &&(&Process, Want)| {
                want.can_park
                    && process.state == Some(State::Swapped)
                    && !process.on(card).swappable.is_zero()
            };
            return match aside.iter().rev().find(is_half_out).or_else(|| holders().find(can_leave)) {
                Some((process, _)) => self.answer(process, Verdict::Park),
                None => {
                    self.answer(holders().next().map_or(foremost, |(process, _)| process), Verdict::Refuse)
                }
            };
        }
        for process in bystanders() {
            if !self.is_available(process) || process.blockers.has(Blocker::Capture) {
                continue;
            }
            let last_swept = process.tried(Step::Caches).max(first.since);
            if !process.on(card).data().is_zero() && self.since(last_swept) >= SWEEP_REST {
                self.order(process, Step::Caches, std::time::Duration::ZERO);
            } else if process.blockers.has(Blocker::InFlight)
                && self.since(process.tried(Step::Shrink).max(process.last_active)) >= SHRINK_IDLE
            {
                // Only another try tells whether its queued work has ended.
                self.order(process, Step::Shrink, SHRINK_IDLE);
            }
        }
    }
}
