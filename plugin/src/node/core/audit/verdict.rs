//! Believes only what lasts, since a reading is not of one moment, and decides whom to tell how often.

use std::collections::{BTreeMap, VecDeque};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use gpuslice_api::{Bytes, CardUuid};

use super::tally::{Findings, PodFindings};
use super::wording;
use crate::node::core::api::{Action, Notice};

/// In how many readings in a row a thing must show.
const READINGS: usize = 3;
pub const REFUSED: Action = Action::Warn("GpuOutOfMemory");
pub const UNENFORCED: Action = Action::Warn("GpuBudgetUnenforced");
pub const OVER_BUDGET: Action = Action::Warn("GpuOverBudget");

/// The least time between two notices of one kind about one pod.
fn pause(action: Action) -> Duration {
    Duration::from_secs(match action {
        Action::Evict | Action::End => 10,
        REFUSED => 60,
        Action::Warn(_) => 600,
    })
}

pub struct Judge {
    evict_after: Option<Duration>,
    /// Each card's latest figures for strangers, and for all that is outside budgets.
    cards: BTreeMap<CardUuid, VecDeque<(Bytes, Bytes)>>,
    /// By folder. There is none before the first reading.
    pods: Option<BTreeMap<PathBuf, History>>,
}

#[derive(Default)]
struct History {
    /// The refusals that need no more telling.
    refusals: u64,
    /// In how many readings in a row each process was unenforced, and the pod over on each card.
    unenforced: BTreeMap<u32, usize>,
    over: BTreeMap<CardUuid, usize>,
    over_since: Option<Instant>,
    told: BTreeMap<Action, Instant>,
}

impl Judge {
    pub fn new(evict_after: Option<Duration>) -> Self {
        Self { evict_after, cards: BTreeMap::new(), pods: None }
    }

    /// Takes out of `findings` what has not lasted, and returns the notices that are due.
    pub fn review(&mut self, findings: &mut Findings, now: Instant) -> Vec<Notice> {
        for found in &mut findings.cards {
            let latest = self.cards.entry(found.card.uuid).or_default();
            latest.push_front((found.strangers, found.outside));
            latest.truncate(READINGS);
            for (strangers, outside) in latest {
                (found.strangers, found.outside) =
                    (found.strangers.min(*strangers), found.outside.min(*outside));
            }
        }
        let (mut earlier, mut notices) = (self.pods.take(), Vec::new());
        let histories = findings.pods.iter_mut().map(|pod| {
            let mut history = match &mut earlier {
                Some(earlier) => earlier.remove(&pod.entry.folder).unwrap_or_default(),
                // The plugin before this one told of those.
                None => History { refusals: refusals(pod), ..History::default() },
            };
            history.confirm(pod, now);
            notices.extend(history.notices(pod, self.evict_after, now));
            (pod.entry.folder.clone(), history)
        });
        self.pods = Some(histories.collect());
        notices
    }
}

impl History {
    fn confirm(&mut self, pod: &mut PodFindings, now: Instant) {
        self.unenforced = streaks(&self.unenforced, pod.unenforced.keys().copied());
        pod.unenforced.retain(|pid, _| self.unenforced.get(pid) >= Some(&READINGS));
        self.over =
            streaks(&self.over, pod.shares.iter().filter(|share| share.is_over).map(|share| share.uuid));
        pod.shares.iter_mut().for_each(|share| share.is_over = self.over.get(&share.uuid) >= Some(&READINGS));
        self.over_since =
            pod.shares.iter().any(|share| share.is_over).then(|| self.over_since.unwrap_or(now));
    }

    fn notices(&mut self, pod: &PodFindings, evict_after: Option<Duration>, now: Instant) -> Vec<Notice> {
        let Some(name) = &pod.entry.pod else { return Vec::new() };
        let uid = pod.entry.pairing.owner.as_ref().map_or("", |owner| &owner.uid);
        let refused = refusals(pod).saturating_sub(self.refusals);
        let is_due = self.over_since.zip(evict_after).is_some_and(|(since, grace)| now - since >= grace);
        let matters = [
            (refused > 0).then(|| (REFUSED, wording::refused(pod, refused))),
            (!pod.unenforced.is_empty()).then(|| (UNENFORCED, wording::unenforced(pod))),
            self.over_since.map(|_| (OVER_BUDGET, wording::over_budget(pod, evict_after))),
            is_due.then(|| (Action::Evict, wording::evicted(pod))),
        ];
        let mut notices = Vec::new();
        for (action, message) in matters.into_iter().flatten() {
            if self.told.get(&action).is_none_or(|last| now - *last >= pause(action)) {
                self.told.insert(action, now);
                self.refusals += if action == REFUSED { refused } else { 0 };
                notices.push(Notice { pod: name.clone(), uid: uid.into(), action, message });
            }
        }
        notices
    }
}

fn refusals(pod: &PodFindings) -> u64 {
    pod.ledger.as_ref().map_or(0, |summary| summary.counters.refusals)
}

/// Lengthens the streaks of `present`, and ends all others.
fn streaks<K: Ord>(earlier: &BTreeMap<K, usize>, present: impl Iterator<Item = K>) -> BTreeMap<K, usize> {
    present
        .map(|key| (earlier.get(&key).map_or(1, |streak| streak + 1), key))
        .map(|(streak, key)| (key, streak))
        .collect()
}
