//! Finding a shortfall: cheapest step first, longest idle first, and no more than is needed.

use std::time::Duration;

use gpuslice_api::Bytes;
use gpuslice_ledger::{LADDER, Process, Step, Verdict};

use super::Round;
use super::offer::gain;

/// A sweep or a shrink that takes longer than this is no longer counted on, so that others are asked too.
const PROMPT: Duration = Duration::from_millis(50);

pub struct Demand<'a> {
    pub card: usize,
    pub shortfall: Bytes,
    /// When the shortage began, or `None` if it is only expected.
    pub began: Option<Duration>,
    /// The waiters that would empty their own caches if refused.
    pub retrying: Vec<&'a Process>,
}

impl Round<'_> {
    pub(super) fn descend(&mut self, demand: &Demand) {
        let (card, processes) = (demand.card, &self.snapshot.processes);
        let mut by_idleness: Vec<&Process> = processes.iter().collect();
        by_idleness.sort_by_key(|process| (!process.is_stray_on(card), process.last_active));

        let mut coming: Bytes = processes.iter().map(|process| self.coming_from(process, card)).sum();
        for (rung, step) in LADDER.into_iter().enumerate() {
            let cheaper_is_underway =
                processes.iter().filter(|process| !process.on(card).total.is_zero()).any(|process| {
                    self.step_underway(process).is_some_and(|(open, age)| {
                        LADDER[..rung].contains(&open) && (step.rule().copies || age < PROMPT)
                    })
                });
            // Work ahead of demand goes on in parallel, each process down its own ladder.
            if coming >= demand.shortfall || (cheaper_is_underway && demand.began.is_some()) {
                return;
            }
            if step.rule().evicts() && !demand.retrying.is_empty() {
                return demand.retrying.iter().for_each(|process| self.answer(process, Verdict::Refuse));
            }
            for process in &by_idleness {
                let gain = gain(process, card, step);
                if coming < demand.shortfall
                    && !gain.is_zero()
                    && self.is_ready_for(process, card, step, demand.began)
                {
                    let if_idle = self.idle_needed(process, step, demand.began);
                    self.order(process, step, if_idle);
                    coming += gain;
                } else if step == Step::Swap && self.is_coming_to_rest(process, step, demand.began) {
                    // The wait is shorter than a park of someone else would be.
                    coming += gain;
                }
            }
        }
    }

    /// What a process is about to give back, by dying or by an order.
    fn coming_from(&self, process: &Process, card: usize) -> Bytes {
        let counts = |(step, age): &(Step, Duration)| step.rule().evicts() || *age < PROMPT;
        if process.is_leaving() {
            return process.on(card).total;
        }
        self.step_underway(process).filter(counts).map_or(Bytes::ZERO, |(step, _)| gain(process, card, step))
    }
}
