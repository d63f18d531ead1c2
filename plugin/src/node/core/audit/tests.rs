use std::collections::BTreeMap;

use gpuslice_api::{Bytes, CardGrant, CardUuid, Grant};
use gpuslice_ledger::{Blocker, Holding, Note, State, Summary, Usage};

use super::process::Process;
use super::verdict::{OVER_BUDGET, REFUSED, UNENFORCED};
use super::*;
use crate::node::core::cards::Listed;
use crate::node::core::store::tests::entry;

const SECOND: Duration = Duration::from_secs(1);

/// One reading of a card that has one pod, with a budget of 1,000 MiB.
#[derive(Clone, Default)]
struct Scene {
    /// The pids in the pod's ledger, and what it says that they hold together.
    slots: Vec<u32>,
    charged: u64,
    refusals: u64,
    notes: Vec<Note>,
    /// The pod's processes as NVML lists them: their own pids and MiB.
    own: Vec<(u32, u64)>,
    stranger: u64,
    /// In the card's total alone.
    unlisted: u64,
}

impl Scene {
    fn honest(mib: u64) -> Self {
        Self { slots: vec![1], charged: mib, own: vec![(1, mib)], ..Self::default() }
    }

    fn findings(&self) -> Findings {
        let (mut card, mut seen) = (Card::numbered(0, 8192), BTreeMap::new());
        let own = self.own.iter().map(|&(own_pid, mib)| (Some(0), own_pid, mib));
        for (pid, (entry, own_pid, mib)) in (100..).zip(own.chain([(None, 9, self.stranger)])) {
            card.processes.push(Listed { pid, bytes: Bytes::mib(mib) });
            seen.insert(pid, Process { entry, own_pid, name: "static\n".into() });
        }
        card.used =
            card.processes.iter().map(|listed| listed.bytes).sum::<Bytes>() + Bytes::mib(self.unlisted);
        let mut ledger = Summary::default();
        ledger.cards.push(Usage { used: Bytes::mib(self.charged), ..Usage::default() });
        ledger.counters.refusals = self.refusals;
        ledger.snapshot.processes.extend(self.slots.iter().map(|&pid| gpuslice_ledger::Process {
            pid,
            command: "/bin/train --token=secret".into(),
            state: Some(State::Running),
            notes: self.notes.iter().copied().collect(),
            ..Default::default()
        }));
        let grant = Grant::new(vec![CardGrant { uuid: CardUuid([0; 16]), bytes: Bytes::mib(1000) }]).unwrap();
        let pod = Entry { grant, pod: Some("ns/p".into()), held: true, ..entry("f", "a", "") };
        tally::tally(&[card], vec![pod], vec![Ok(ledger)], &seen)
    }

    /// In MiB: what strangers hold, and all that is outside budgets.
    fn outside(&self) -> [u64; 2] {
        let found = &self.findings().cards[0];
        [found.strangers, found.outside].map(|bytes| bytes.get() >> 20)
    }
}

/// What is done at which second, when each scene lasts for its number of seconds.
fn actions(evict_after: Option<Duration>, scenes: &[(&Scene, usize)]) -> Vec<(u32, Action)> {
    let (mut judge, start) = (Judge::new(evict_after), Instant::now());
    let readings = scenes.iter().flat_map(|(scene, seconds)| std::iter::repeat_n(scene, *seconds));
    let mut actions = Vec::new();
    for (second, scene) in (0..).zip(readings) {
        let notices = judge.review(&mut scene.findings(), start + SECOND * second);
        actions.extend(notices.iter().map(|notice| (second, notice.action)));
    }
    actions
}

#[test]
fn a_pod_at_its_budget_gets_no_notice_and_takes_nothing_from_the_offer() {
    let full = Scene { unlisted: 20, ..Scene::honest(1000) };
    assert_eq!((actions(Some(SECOND), &[(&full, 10)]), full.outside()), (vec![], [0, 0]));
}

#[test]
fn strangers_and_a_pods_excess_are_both_outside_every_budget() {
    assert_eq!(Scene { stranger: 300, ..Scene::honest(1200) }.outside(), [300, 500]);
}

#[test]
fn memory_that_nvml_does_not_list_is_a_pods_only_up_to_its_budget() {
    let managed = |mib| Scene { charged: mib, unlisted: mib - 500, ..Scene::honest(500) };
    assert_eq!(managed(1000).outside(), [0, 0]);
    assert!((2900..3000).contains(&managed(4000).outside()[0]));
}

#[test]
fn a_slot_vouches_for_one_process_though_two_containers_have_its_pid() {
    let scene = Scene { own: vec![(1, 100), (1, 100)], ..Scene::honest(100) };
    assert_eq!(actions(None, &[(&scene, 700)]), [(2, UNENFORCED), (602, UNENFORCED)]);
}

#[test]
fn a_ledger_that_understates_hides_nothing_and_eviction_needs_asking_for() {
    let tampered = Scene { charged: 0, ..Scene::honest(1200) };
    assert_eq!(actions(None, &[(&tampered, 100)]), [(2, OVER_BUDGET)]);
    let evicting = actions(Some(SECOND * 60), &[(&tampered, 75)]);
    assert_eq!(evicting, [(2, OVER_BUDGET), (62, Action::Evict), (72, Action::Evict)]);
}

#[test]
fn a_moment_over_the_budget_is_not_believed_and_a_return_restarts_the_grace() {
    let (over, within) = (Scene::honest(1200), Scene::honest(900));
    assert_eq!(actions(Some(SECOND), &[(&over, 2), (&within, 1), (&over, 2)]), []);
    assert_eq!(actions(Some(SECOND * 60), &[(&over, 50), (&within, 1), (&over, 50)]), [(2, OVER_BUDGET)]);
}

#[test]
fn a_passing_stranger_does_not_change_the_offer() {
    let (mut judge, now) = (Judge::new(None), Instant::now());
    let believed = [0, 500, 500, 500, 0].map(|stranger| {
        let mut findings = Scene { stranger, ..Scene::default() }.findings();
        judge.review(&mut findings, now);
        findings.cards[0].outside.get() >> 20
    });
    assert_eq!(believed, [0, 0, 0, 500, 0]);
}

#[test]
fn refusals_are_told_once_a_minute_and_not_again_after_a_restart() {
    let [before, first, more] = [5, 6, 90].map(|refusals| Scene { refusals, ..Scene::honest(900) });
    assert_eq!(actions(None, &[(&before, 3), (&first, 1), (&more, 200)]), [(3, REFUSED), (63, REFUSED)]);
}

#[test]
fn a_message_names_a_few_programs_as_text_and_none_of_their_arguments() {
    let findings = Scene { slots: (1..=5).collect(), own: vec![(7, 1)], ..Scene::default() }.findings();
    let (refused, unenforced) =
        (wording::refused(&findings.pods[0], 2), wording::unenforced(&findings.pods[0]));
    assert!(
        refused.contains(r#""train" (pid 3) 0 MiB and 2 more"#) && !refused.contains("secret"),
        "{refused}"
    );
    assert!(unenforced.contains(r#""static\n" (pid 7)"#), "{unenforced}");
}

#[test]
fn an_estimate_that_falls_a_little_short_is_no_offence_but_still_lowers_the_offer() {
    let estimated = |mib| Scene { notes: vec![Note::Estimated], slots: vec![1, 2, 3], ..Scene::honest(mib) };
    assert_eq!(
        (actions(Some(SECOND), &[(&estimated(1200), 10)]), estimated(1200).outside()),
        (vec![], [0, 200])
    );
    assert_eq!(actions(None, &[(&estimated(1300), 10)]), [(2, OVER_BUDGET)]);
}

#[test]
fn a_refusal_says_why_reclaim_could_not_help() {
    let message = |slots: Vec<u32>| {
        let mut findings = Scene { slots, ..Scene::default() }.findings();
        for slot in &mut findings.pods[0].ledger.as_mut().unwrap().snapshot.processes {
            slot.cards.push(Holding { total: Bytes::mib(400), ..Holding::default() });
            slot.blockers = (slot.pid == 2).then_some(Blocker::HostMemory).into_iter().collect();
        }
        wording::refused(&findings.pods[0], 1)
    };
    assert!(message(vec![1]).contains("No other process holds memory"));
    assert!(message(vec![1, 2]).contains(r#"Reclaim cannot park "train" (pid 2) for host-memory."#));
}
