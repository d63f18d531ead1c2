//! Runs the arbiter of one card, in the node plugin or among one user's runs.
//!
//! A round reads the pods' ledgers, asks the driver what is free, lets the arbiter decide, and writes the allowances
//! into the grants. Rounds come when a pod rings its [`Bell`] and when the arbiter asks for one, so a card on which
//! nothing is lent costs nothing.

#![forbid(unsafe_code)]

mod bell;
mod report;

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::time::Duration;

use gpuslice_api::{Allowance, Bytes, CardUuid, Folder, Grant};
use gpuslice_arbiter::{Arbiter, Event, Tenant};
pub use gpuslice_arbiter::{Card, LEASE, RETURN_WITHIN};
use gpuslice_ledger::{Reader, Summary, announce_grant, now};

pub use self::bell::Bell;

/// How soon a round is tried again after the driver or a write has failed.
const RETRY: Duration = Duration::from_millis(250);

/// A pod or a run on the card.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Pod {
    pub folder: Folder,
    pub grant: Grant,
}

/// Where the arbiter lives.
pub trait Home {
    /// The card's pods. Which they are need only be looked up if the arbiter `was_stirred`.
    fn pods(&mut self, was_stirred: bool) -> Vec<Pod>;
    /// The driver's figures, now. Without them nothing is lent, and no lease is renewed.
    fn card(&mut self) -> Option<Card>;
    /// What the driver has lately listed for a pod's processes.
    fn audited(&mut self, pod: &Pod) -> Bytes;
    /// Stores a pod's allowance on the card, which has this index in its grant.
    fn allow(&mut self, pod: &Pod, card: usize, allowance: Allowance) -> io::Result<()>;
    /// Tells a pod's user that it is being taken off the card.
    fn paused(&mut self, pod: &Pod, needed_by: Option<&Pod>);
    /// Ends a pod that will not give memory back. It is called in each round until that is done.
    fn evict(&mut self, pod: &Pod, needed_by: &Pod);
}

/// Arbitrates `card` for ever. Whoever adds or removes a pod, or changes its terms, rings `stir`.
pub fn serve(card: CardUuid, stir: Bell, return_within: Duration, home: &mut impl Home) -> ! {
    let mut rounds = Rounds { card, arbiter: Arbiter::new(return_within), reader: Reader::default() };
    let mut bells = BTreeMap::from([(PathBuf::new(), stir)]);
    let mut rung = vec![PathBuf::new()];
    loop {
        let pods = home.pods(rung.contains(&PathBuf::new()));
        let arbitrated = pods.iter().filter(|pod| pod.grant.is_arbitrated());
        let paths: Vec<PathBuf> =
            arbitrated.filter_map(|pod| Some(pod.folder.bell(pod.grant.index_of(card)?))).collect();
        bells.retain(|path, _| path.as_os_str().is_empty() || paths.contains(path));
        for path in &paths {
            if !bells.contains_key(path) {
                bells.extend(Bell::hang(path, 0o666).map(|bell| (path.clone(), bell)));
            }
        }
        let (has_changed, next) = if paths.is_empty() { (true, None) } else { rounds.run(&pods, home) };
        for path in rung.iter().filter(|path| !has_changed && !path.as_os_str().is_empty()) {
            bells.get_mut(path).map(Bell::note_vain_ring);
        }
        rung = bell::listen(&mut bells, next);
    }
}

struct Rounds {
    card: CardUuid,
    arbiter: Arbiter<PathBuf>,
    reader: Reader,
}

impl Rounds {
    /// Returns whether any allowance changed, and how soon the next round is due.
    fn run(&mut self, pods: &[Pod], home: &mut impl Home) -> (bool, Option<Duration>) {
        let began = now();
        let index = |pod: &Pod| pod.grant.index_of(self.card).unwrap_or_default();
        let mut read = |pod: &Pod| self.reader.read(&pod.folder.ledger_file(), pod.grant.cards().len()).ok();
        let ledgers: Vec<Option<Summary>> = pods.iter().map(&mut read).collect();
        let Some(card) = home.card() else { return (false, Some(RETRY)) };
        let tenant = |(pod, ledger): (&Pod, &Option<Summary>)| {
            let bounds = pod.grant.bounds(index(pod));
            let report = ledger.as_ref().map(|ledger| report::of(ledger, index(pod), bounds.memory));
            let terms = pod.grant.terms.unwrap_or_default();
            (pod.folder.root().to_owned(), Tenant { bounds, terms, report, audited: home.audited(pod) })
        };
        let tenants: Vec<_> = pods.iter().zip(&ledgers).map(tenant).collect();
        let decision = self.arbiter.decide(began, card, &tenants);

        let (mut has_changed, mut next) = (false, decision.next);
        let mut changes: Vec<_> =
            (0..pods.len()).map(|pod| (pod, tenants[pod].1.bounds, decision.allowances[pod])).collect();
        changes.retain(|(_, old, new)| old.allowance != *new);
        // A lender's lease is renewed before its borrower's, and a waiter hears before those that only keep room.
        changes.sort_by_key(|(pod, old, new)| {
            let is_asking = tenants[*pod].1.report.is_some_and(|report| !report.wanted.is_zero());
            (new.bytes >= old.memory || new.until == old.allowance.until, !is_asking)
        });
        for (place, old, new) in changes {
            let pod = &pods[place];
            if home.allow(pod, index(pod), new).is_err() {
                next = Some(RETRY);
            } else if (Allowance { until: new.until, ..old.allowance }) != new {
                has_changed = true;
                let processes = ledgers[place].iter().flat_map(|ledger| &ledger.snapshot.processes);
                // A pod that has broken its ledger is not listening.
                let _ = announce_grant(&pod.folder.ledger_file(), processes.map(|process| process.slot));
            }
        }
        for event in decision.events {
            match event {
                Event::Paused { pod, needed_by } => {
                    home.paused(&pods[pod], needed_by.map(|other| &pods[other]))
                }
                Event::Overdue { pod, needed_by } => home.evict(&pods[pod], &pods[needed_by]),
            }
        }
        (has_changed, next)
    }
}
