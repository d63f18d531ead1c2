//! Pods on a model of a card, which divides its time evenly among those that have work on it.

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;

use gpuslice_api::Priority::{self, High, Low, Normal};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::board::tests::memfd;

const STEP: Micros = 500;

/// It launches work of one length for as long as it is `busy`.
struct Pod {
    roster: Roster,
    cost: Micros,
    busy: bool,
    queued: Micros,
    had: Micros,
}

struct Card {
    file: File,
    board: Arc<Board>,
    pods: Vec<Pod>,
    now: Micros,
}

impl Card {
    fn new(pods: &[(Priority, Option<u8>, Micros)]) -> Self {
        let member = |(row, &(priority, weight, _))| Member { row, priority, weight };
        let members: Vec<Member> = pods.iter().enumerate().map(member).collect();
        let pod = |(own, (.., cost)): (&Member, &(_, _, Micros))| {
            let others = members.iter().copied().filter(|other| other != own).collect();
            Pod { roster: Roster { own: *own, others }, cost: *cost, busy: true, queued: 0, had: 0 }
        };
        let file = memfd(Board::BYTES, libc::F_SEAL_SHRINK);
        let board = Arc::new(Board::map(file.as_fd()).unwrap());
        Self { file, board, pods: members.iter().zip(pods).map(pod).collect(), now: 1 << 40 }
    }

    fn places(&self) -> Vec<Option<Place>> {
        let take =
            || self.pods.iter().map(|pod| Place::take(&self.board, &pod.roster, 0, self.now)).collect();
        let _arrival: Vec<_> = take();
        take()
    }

    /// Each pod's part of the next `time`, in percent.
    fn shares(&mut self, time: Micros) -> Vec<f64> {
        let places: Vec<Place> = self.places().into_iter().flatten().collect();
        self.pods.iter_mut().for_each(|pod| pod.had = 0);
        for _ in 0..time / STEP {
            for (pod, place) in self.pods.iter().zip(&places) {
                place.set_needs_card(pod.busy || pod.queued > 0, self.now);
            }
            for (pod, place) in self.pods.iter_mut().zip(&places) {
                while pod.busy && pod.queued < 2 * STEP && place.hold(pod.cost, 0, self.now).is_none() {
                    place.take_turn();
                    pod.queued += pod.cost;
                }
                place.set_runs(pod.queued > 0, self.now);
            }
            self.now += STEP;
            let running = self.pods.iter().filter(|pod| pod.queued > 0).count() as u64;
            for (pod, place) in self.pods.iter_mut().zip(&places).filter(|(pod, _)| pod.queued > 0) {
                pod.queued = pod.queued.saturating_sub(STEP / running);
                pod.had += STEP / running;
                place.charge(STEP, self.now);
            }
        }
        self.pods.iter().map(|pod| 100.0 * pod.had as f64 / time as f64).collect()
    }
}

fn near(shares: &[f64], weights: &[u8], points: f64) -> bool {
    let total: f64 = weights.iter().copied().map(f64::from).sum();
    shares
        .iter()
        .zip(weights)
        .all(|(share, weight)| (share - 100.0 * f64::from(*weight) / total).abs() < points)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 16, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn busy_pods_get_their_weights_whatever_their_kernels(
        pods in prop::collection::vec((1..=100u8, prop_oneof![50..MS, MS..50 * MS]), 2..5),
    ) {
        let (weights, _): (Vec<u8>, Vec<_>) = pods.iter().copied().unzip();
        let mut card = Card::new(&Vec::from_iter(pods.iter().map(|&(weight, cost)| (Low, Some(weight), cost))));
        let shares = card.shares(4000 * MS);
        prop_assert!(near(&shares, &weights, 2.0), "{shares:?}");
        prop_assert!(shares.iter().sum::<f64>() > 99.0, "{shares:?}");
    }

    #[test]
    fn rubbish_on_the_board_wears_off(
        words in prop::collection::vec(prop_oneof![any::<u64>(), 0..2 * DEBT], 48),
    ) {
        let mut card = Card::new(&[(Low, Some(50), 200), (Low, Some(50), 200)]);
        card.file.write_all_at(&Vec::from_iter(words.iter().flat_map(|word| word.to_le_bytes())), 0).unwrap();
        card.shares(DEBT + 100 * MS);
        let shares = card.shares(500 * MS);
        prop_assert!(near(&shares, &[50, 50], 5.0), "{shares:?}");
    }
}

#[test]
fn an_idle_pods_share_goes_to_the_others_and_is_not_saved_up() {
    let mut card = Card::new(&[(Normal, Some(100), 200), (Normal, None, 200), (Normal, Some(25), 200)]);
    card.pods[0].busy = false;
    let shares = card.shares(2000 * MS);
    assert!(near(&shares, &[0, 50, 25], 2.0), "{shares:?}");
    card.pods[0].busy = true;
    let shares = card.shares(500 * MS);
    assert!(near(&shares, &[100, 50, 25], 5.0), "{shares:?}");
}

#[test]
fn a_higher_priority_outweighs_any_weight() {
    let mut card = Card::new(&[(Low, Some(100), 200), (Normal, Some(1), 200), (High, None, 200)]);
    assert_eq!(card.shares(100 * MS), [0.0, 0.0, 100.0]);
    card.pods[2].busy = false;
    assert!(near(&card.shares(500 * MS), &[0, 1, 0], 1.0));
}

#[test]
fn only_pods_that_wait_or_are_waited_for_take_part() {
    let parts = |card: &Card| Vec::from_iter(card.places().iter().map(|place| Some(place.as_ref()?.queue)));
    assert_eq!(parts(&Card::new(&[(Low, None, 0), (Low, None, 0)])), [None, None]);
    assert_eq!(parts(&Card::new(&[(Low, Some(5), 0), (Low, None, 0)])), [Some(Some(LONG_QUEUE)); 2]);
    let mut card = Card::new(&[(Low, Some(5), 0), (High, None, 0)]);
    assert_eq!(parts(&card), [Some(Some(SHORT_QUEUE)), Some(None)]);
    card.pods.pop();
    card.now += 2000 * MS;
    assert_eq!(parts(&card), [None]);
}

#[test]
fn no_queue_is_kept_short_for_a_pod_that_has_long_had_no_work() {
    let mut card = Card::new(&[(Low, None, 0), (High, None, 0)]);
    while card.places()[0].is_some() {
        card.now += 1000 * MS;
        assert!(card.now <= (1 << 40) + DORMANT);
    }
    assert_eq!(card.now, (1 << 40) + DORMANT);
    card.places()[1].as_ref().unwrap().set_busy(card.now);
    assert!(card.places()[0].is_some());
}

#[test]
fn long_work_sits_out_a_short_pause_of_the_pod_before_it() {
    let card = Card::new(&[(Normal, Some(75), 0), (Normal, Some(25), 0)]);
    let places: Vec<Place> = card.places().into_iter().flatten().collect();
    places[1].charge(50 * MS, card.now);
    places[0].set_busy(card.now);
    let hold = |cost, idled, later| places[1].hold(cost, idled, card.now + later);
    assert_eq!(hold(48 * MS, 0, MS), Some(Hold::Pause));
    assert_eq!([hold(200, 0, MS), hold(48 * MS, 6 * MS, MS), hold(48 * MS, 0, 6 * MS)], [None; 3]);
}
