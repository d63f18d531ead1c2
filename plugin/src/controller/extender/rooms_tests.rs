//! Tests of the choice of cards.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::super::fixtures::{need, plan, record};
use super::*;

fn claims(pods: &[(u64, &[u8])], started: bool) -> Claims {
    let claim = |(slices, cards): &(u64, &[u8])| Claim {
        need: need(*slices, cards.len().max(1)),
        plan: (!cards.is_empty()).then(|| plan(cards)),
        started,
        tenant: Arc::default(),
    };
    pods.iter().enumerate().map(|(index, pod)| (format!("pod{index}"), claim(pod))).collect()
}

#[test]
fn pack_takes_the_fullest_cards_with_room_and_spread_the_emptiest() {
    let rooms = Rooms::of(&record(&[30; 4]), &claims(&[(28, &[0]), (20, &[1]), (10, &[2])], true));
    let choose = |cards, policy| rooms.choose(need(4, cards), policy);
    assert_eq!([choose(1, Policy::Pack), choose(2, Policy::Pack)], [Some(plan(&[1])), Some(plan(&[1, 2]))]);
    assert_eq!(
        [choose(1, Policy::Spread), choose(2, Policy::Spread)],
        [Some(plan(&[3])), Some(plan(&[2, 3]))]
    );
    assert_eq!(choose(4, Policy::Pack), None);
}

#[test]
fn room_spread_over_cards_is_no_room() {
    let rooms = Rooms::of(&record(&[30, 30]), &claims(&[(20, &[0, 1])], true));
    assert_eq!([1, 2, 3].map(|cards| rooms.largest(cards)), [Some(10), Some(10), None]);
    assert!(rooms.fit(need(10, 2)) && !rooms.fit(need(11, 1)));
}

#[test]
fn what_the_node_gave_overrides_the_plan_and_counts_only_while_its_pod_does() {
    let mut record = record(&[30, 30]);
    record.given = [("pod0".into(), plan(&[1]).0), ("gone".into(), plan(&[0]).0)].into();
    let rooms = Rooms::of(&record, &claims(&[(20, &[0])], false));
    assert_eq!(rooms.choose(need(30, 1), Policy::Pack), Some(plan(&[0])));
}

#[test]
fn a_card_that_offers_less_than_its_pods_hold_has_no_room() {
    let rooms = Rooms::of(&record(&[0, 8]), &claims(&[(20, &[0]), (20, &[1]), (4, &[7])], true));
    assert_eq!((rooms.largest(1), rooms.rate(need(1, 1), Policy::Pack)), (Some(0), None));
}

#[test]
fn a_pod_without_a_plan_is_taken_to_get_the_best_fit() {
    let rooms = Rooms::of(&record(&[30, 12]), &claims(&[(10, &[])], false));
    assert_eq!([rooms.largest(1), rooms.largest(2)], [Some(30), Some(2)]);
}

#[test]
fn unadmitted_pods_of_one_slice_count_must_share_one_plan() {
    let mut record = record(&[30; 4]);
    let waiting = claims(&[(8, &[0])], false);
    let rooms = Rooms::of(&record, &waiting);
    assert!(rooms.would_confuse(need(4, 2), &plan(&[0, 1])) && rooms.would_confuse(need(8, 1), &plan(&[1])));
    assert!(!rooms.would_confuse(need(8, 1), &plan(&[0])) && !rooms.would_confuse(need(9, 1), &plan(&[1])));

    assert!(!Rooms::of(&record, &claims(&[(8, &[0])], true)).would_confuse(need(4, 2), &plan(&[0, 1])));
    record.given.insert("pod0".into(), plan(&[0]).0);
    assert!(!Rooms::of(&record, &waiting).would_confuse(need(4, 2), &plan(&[0, 1])));
}

#[test]
fn a_fuller_card_scores_higher_under_pack_and_lower_under_spread() {
    let scores = |policy| {
        [0, 15, 27].map(|held| {
            Rooms::of(&record(&[30]), &claims(&[(held, &[0])], true)).rate(need(3, 1), policy).unwrap().1
        })
    };
    assert_eq!((scores(Policy::Pack), scores(Policy::Spread)), ([1, 6, 10], [9, 4, 0]));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(6), cases: 128, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_pod_is_placed_exactly_when_enough_cards_have_room(
        offers in prop::collection::vec(0..40u64, 1..9),
        pods in prop::collection::vec((1..20u64, 1..5usize, any::<bool>()), 0..40),
    ) {
        let (record, mut free, mut claims) = (record(&offers), offers.clone(), Claims::new());
        for (slices, cards, packs) in pods {
            let (rooms, need) = (Rooms::of(&record, &claims), need(slices, cards));
            let chosen = rooms.choose(need, if packs { Policy::Pack } else { Policy::Spread });
            let possible = free.iter().filter(|free| **free >= slices).count() >= cards;
            prop_assert_eq!((chosen.is_some(), rooms.fit(need)), (possible, possible));
            let Some(plan) = chosen else { continue };
            prop_assert!(plan.0.len() == cards && plan.0.is_sorted_by(|a, b| a < b));
            for card in &plan.0 {
                let free = &mut free[usize::from(card.0[0])];
                prop_assert!(*free >= slices);
                *free -= slices;
            }
            claims.insert(claims.len().to_string(), Claim { need, plan: Some(plan), started: true, tenant: Arc::default() });
        }
    }
}
