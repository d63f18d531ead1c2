//! What holds whatever the pods do.

use std::time::Duration;

use gpuslice_api::{Allowance, Bytes, Priority};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::world::{Pod, STEP, World, gib};
use crate::{Arbiter, LEASE, RETURN_WITHIN};

#[derive(Clone, Debug)]
enum Change {
    /// A pod works with this many hundredths of its limit.
    Work(usize, u64),
    Rest(usize),
    Limit(usize, u64),
    Lend(usize, bool),
    /// The pod ends, and a new one takes its place.
    Replace(usize),
    Restart,
    Outage,
}

fn any_pod() -> impl Strategy<Value = Pod> {
    let priority = prop::sample::select(&Priority::ALL[..]);
    (256..2730u64, prop::option::weighted(0.8, 3..=16u64), any::<Option<bool>>(), priority).prop_map(
        |(memory, limit, lend, priority)| {
            let mut pod = Pod::new(Bytes::mib(memory), limit.map(gib));
            (pod.terms.lend, pod.terms.priority) = (lend, priority);
            pod
        },
    )
}

fn any_change() -> impl Strategy<Value = Change> {
    let pod = || 0..6usize;
    prop_oneof![
        8 => (pod(), 1..=100u64).prop_map(|(pod, part)| Change::Work(pod, part)),
        4 => pod().prop_map(Change::Rest),
        1 => (pod(), 3..=16u64).prop_map(|(pod, limit)| Change::Limit(pod, limit)),
        1 => (pod(), any::<bool>()).prop_map(|(pod, lends)| Change::Lend(pod, lends)),
        1 => pod().prop_map(Change::Replace),
        1 => Just(Change::Restart),
        1 => Just(Change::Outage),
    ]
}

fn apply(world: &mut World, change: &Change) {
    let count = world.pods.len();
    world.arbiter.get_or_insert_with(|| Arbiter::new(RETURN_WITHIN));
    match *change {
        Change::Work(pod, part) => {
            let pod = &mut world.pods[pod % count];
            pod.work(Bytes::new(pod.bounds.limit.get() / 100 * part));
            pod.waiting = Duration::ZERO;
        }
        Change::Rest(pod) => world.pods[pod % count].is_working = false,
        Change::Limit(pod, limit) => {
            let pod = &mut world.pods[pod % count];
            (pod.terms.memory_limit, pod.bounds.limit) = (Some(gib(limit)), gib(limit));
        }
        Change::Lend(pod, lends) => world.pods[pod % count].terms.lend = Some(lends),
        Change::Replace(pod) => {
            let Pod { mut bounds, terms, .. } = world.pods[pod % count];
            bounds.allowance = Allowance::awaited(bounds.memory, world.now + LEASE);
            world.pods[pod % count] = Pod { bounds, terms, ..Pod::default() };
        }
        Change::Restart => world.arbiter = Some(Arbiter::new(RETURN_WITHIN)),
        Change::Outage => world.arbiter = None,
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 60, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn the_card_is_never_overfilled_owners_are_served_and_nobody_is_evicted(
        pods in prop::collection::vec(any_pod(), 2..=6),
        changes in prop::collection::vec((any_change(), 1..150u32), 1..30),
    ) {
        let (mut world, mut last_outage) = (World::new(gib(16), pods), Duration::ZERO);
        for (change, steps) in &changes {
            apply(&mut world, change);
            for _ in 0..*steps * if world.arbiter.is_some() { 1 } else { 3 } {
                world.step();
                last_outage = if world.arbiter.is_some() { last_outage } else { world.now };
                prop_assert!(world.exposure() <= world.capacity, "{:#?}", world.pods);
                for pod in &world.pods {
                    // Without an arbiter, it waits for the leases to end.
                    let longest = Duration::from_secs(if last_outage + pod.waiting + STEP >= world.now { 7 } else { 1 });
                    prop_assert!(pod.size > pod.bounds.memory || pod.waiting <= longest, "{pod:#?}");
                    prop_assert!(pod.bounds.allowed(world.now) <= pod.bounds.limit && !pod.is_evicted);
                }
            }
        }
    }

    #[test]
    fn beside_a_stranger_memory_that_is_on_its_way_is_not_given_out_again(
        changes in prop::collection::vec((0..4usize, 0..=12u64, 1..50u32), 1..20),
        latency in 1..40u32,
    ) {
        let pod = Pod { latency: STEP * latency, ..Pod::new(gib(1), Some(gib(16))) };
        let mut world = World::new(gib(80), vec![pod; 4]);
        world.strangers = gib(60);
        for (pod, size, steps) in changes {
            if world.pods[pod].arriving.0.is_zero() {
                world.pods[pod].work(gib(size));
            }
            for _ in 0..steps {
                world.step();
                prop_assert!(world.exposure() + world.strangers <= world.capacity, "{:#?}", world.pods);
            }
        }
    }

    #[test]
    fn nobody_is_disturbed_while_everything_fits(sizes in prop::collection::vec((0..4usize, 1..4096u64, any::<bool>()), 1..20)) {
        let mut world = World::new(gib(16), vec![Pod::new(gib(1), Some(gib(16))); 4]);
        for (pod, size, goes_on) in sizes {
            let mut expected: Vec<Bytes> = world.pods.iter().map(|pod| pod.used).collect();
            expected[pod] = Bytes::mib(size);
            world.pods[pod].work(expected[pod]);
            world.run(0.3);
            world.pods[pod].is_working = goes_on;
            prop_assert_eq!(world.pods.iter().map(|pod| pod.used).collect::<Vec<_>>(), expected);
        }
        prop_assert_eq!(world.events, []);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 12, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn equal_borrowers_share_the_time_and_little_of_it_goes_to_switching(count in 2..=5u32, size in 6..=14u64) {
        let mut world = World::new(gib(16), vec![Pod::new(gib(1), Some(gib(16))); count as usize]);
        world.pods.iter_mut().for_each(|pod| pod.work(gib(size)));
        world.run(300.0);
        let fair = 300.0 * (16 / size).min(count.into()) as f64 / f64::from(count);
        for pod in &world.pods {
            prop_assert!(pod.worked.as_secs_f64() >= 0.75 * fair, "{fair}: {:#?}", world.pods);
        }
    }

    #[test]
    fn no_borrower_starves_among_smaller_ones(sizes in prop::collection::vec(2..=15u64, 2..=6)) {
        let mut world = World::new(gib(16), vec![Pod::new(gib(1), Some(gib(16))); sizes.len()]);
        world.pods.iter_mut().zip(&sizes).for_each(|(pod, size)| pod.work(gib(*size)));
        world.run(150.0);
        for pod in &world.pods {
            prop_assert!(pod.longest_wait < Duration::from_secs(60), "{:#?}", world.pods);
        }
    }
}
