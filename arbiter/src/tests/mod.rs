//! The arbiter on worked cases, and its promises in any run of events.

mod promises;
mod world;

use std::time::Duration;

use gpuslice_api::{Allowance, Bytes, Priority, Standing};

use self::world::{Fault, Pod, World, gib};
use crate::Event;

fn borrower(memory: u64, limit: u64) -> Pod {
    Pod::new(gib(memory), Some(gib(limit)))
}

fn lender(memory: u64) -> Pod {
    let mut pod = Pod::new(gib(memory), None);
    pod.terms.lend = Some(true);
    pod
}

/// A card of 16 GiB, whose pods have each worked with these sizes for a second, one after the other.
fn world(pods: Vec<Pod>, sizes: &[u64]) -> World {
    let mut world = World::new(gib(16), pods);
    for (pod, size) in sizes.iter().enumerate().filter(|(_, size)| **size > 0) {
        world.pods[pod].work(gib(*size));
        world.run(1.0);
    }
    world
}

#[test]
fn a_quiet_card_needs_no_rounds_and_no_leases() {
    let world = world(vec![borrower(2, 12), lender(4), Pod::new(gib(4), None)], &[1, 4, 4]);
    assert!(world.pods.iter().all(|pod| pod.bounds.allowance == Allowance::whole(pod.bounds.memory)));
    assert_eq!(world.next, None);
}

#[test]
fn only_a_lenders_memory_is_leased() {
    let mut world = world(vec![borrower(2, 16), lender(8)], &[6]);
    assert!(!world.pods[0].bounds.is_leased());
    world.pods[0].work(gib(14));
    world.run(1.0);
    assert_eq!((world.used(), world.pods[0].bounds.allowance.firm), (vec![14, 0], gib(8)));
    world.arbiter = None;
    world.pods[1].work(gib(8));
    world.run(5.5);
    assert_eq!(world.used(), [8, 8]);
}

#[test]
fn borrowers_leave_the_driver_some_room_and_owners_need_not() {
    for (pod, is_served) in [(borrower(2, 17), false), (lender(17), true)] {
        let mut world = World::new(gib(16), vec![pod]);
        world.pods[0].work(world.capacity);
        world.run(1.0);
        assert_eq!(world.free().is_zero(), is_served);
    }
}

#[test]
fn a_borrower_stays_when_the_driver_takes_the_room_that_was_left_for_it() {
    let mut world = world(vec![borrower(2, 17)], &[16]);
    (world.pods[0].size, world.pods[0].used) = (gib(16) + Bytes::mib(64), gib(16) + Bytes::mib(64));
    world.run(2.0);
    world.pods[0].is_working = false;
    world.run(2.0);
    assert_eq!((world.pods[0].used, &world.events[..]), (world.pods[0].size, &[][..]));
}

#[test]
fn an_owner_is_not_given_memory_that_an_ended_borrower_has_yet_to_free() {
    let mut world = world(vec![borrower(2, 16), lender(12)], &[10]);
    world.pods[0].fault = Fault::Stopped;
    world.pods[1].work(gib(12));
    while !world.pods[0].is_evicted {
        world.step();
    }
    world.strangers = gib(10);
    world.run(1.0);
    assert!(world.pods[1].bounds.allowance.bytes <= world.free());
}

#[test]
fn a_turn_is_long_beside_the_time_that_a_borrower_takes_to_come_back() {
    let slow = Pod { latency: Duration::from_secs(3), ..borrower(1, 16) };
    let mut world = world(vec![slow, borrower(1, 16)], &[12, 12]);
    world.run(300.0);
    assert!(world.pods.iter().all(|pod| pod.worked > Duration::from_secs(100)), "{:?}", world.pods);
}

#[test]
fn equals_still_take_turns_beside_an_owner_that_keeps_cutting_them_short() {
    for absence in [3.0, 3.5, 5.0] {
        let mut world = world(vec![borrower(1, 16), borrower(1, 16), lender(12)], &[10, 10]);
        for _ in 0..40 {
            world.pods[2].work(gib(12));
            world.run(1.0);
            world.pods[2].work(gib(1));
            world.run(absence);
        }
        let [first, second] = [0, 1].map(|pod| world.pods[pod].worked);
        assert!(3 * first.min(second) > first.max(second), "{absence}: {first:?} and {second:?}");
    }
}

#[test]
fn a_borrower_that_needs_a_lenders_immovable_memory_is_denied_and_not_kept_waiting() {
    for (fixed, standing) in [(0, Standing::Served), (6, Standing::Denied)] {
        let mut world = world(vec![borrower(2, 16), lender(8)], &[0, 6]);
        (world.pods[1].fixed, world.pods[1].is_working) = (gib(fixed), false);
        world.pods[0].work(gib(12));
        world.run(2.0);
        assert_eq!(world.pods[0].bounds.standing(world.now), standing);
    }
}

#[test]
fn a_budget_that_is_not_lent_is_never_touched() {
    let world = world(vec![borrower(2, 16), Pod::new(gib(8), None)], &[9]);
    assert_eq!((world.used(), world.pods[0].bounds.allowance.standing), (vec![0, 0], Standing::Denied));
}

#[test]
fn an_owner_takes_from_the_idle_and_then_from_the_lowest_priority() {
    let mut pods = vec![borrower(1, 8), borrower(1, 8), borrower(1, 8), lender(12)];
    (pods[0].terms.priority, pods[2].terms.priority) = (Priority::Low, Priority::High);
    let mut world = world(pods, &[5, 5, 5]);
    world.pods[2].is_working = false;
    world.run(1.0);
    world.pods[3].work(gib(4));
    world.run(1.0);
    assert_eq!((world.used(), &world.events[..]), (vec![5, 5, 2, 4], &[][..]));
    world.pods[3].work(gib(9));
    world.run(1.0);
    assert_eq!(world.used(), [1, 5, 1, 9]);
    assert_eq!(world.events, [Event::Paused { pod: 0, needed_by: Some(3) }]);
}

#[test]
fn idle_data_goes_in_the_order_of_its_last_use() {
    let mut world = World::new(gib(16), vec![borrower(1, 8); 4]);
    for pod in [1, 0, 2, 3] {
        world.pods[pod].work(gib(5));
        world.run(1.0);
        world.pods[pod].is_working = false;
        world.run(1.0);
    }
    assert_eq!(world.used(), [5, 1, 5, 5]);
}

#[test]
fn a_lowered_limit_pauses_a_pod_and_a_raised_one_lets_it_go_on() {
    let mut world = world(vec![borrower(2, 12)], &[10]);
    for (limit, used) in [(6, 6), (12, 10)] {
        (world.pods[0].terms.memory_limit, world.pods[0].bounds.limit) = (Some(gib(limit)), gib(limit));
        world.run(0.5);
        assert_eq!(world.used(), [used]);
    }
    assert_eq!(world.events, [Event::Paused { pod: 0, needed_by: None }]);
}

#[test]
fn what_strangers_hold_is_not_lent_and_costs_no_owner_its_allowance() {
    let mut world = World::new(gib(16), vec![borrower(2, 16), lender(12)]);
    world.strangers = gib(8);
    world.pods[0].work(gib(9));
    world.pods[1].work(gib(12));
    world.run(6.0);
    assert_eq!((world.pods[0].used, world.pods[1].bounds.allowance.bytes), (Bytes::ZERO, gib(12)));
}

#[test]
fn a_borrower_that_keeps_an_owners_memory_is_ended_in_the_stated_time() {
    for fault in [Fault::Stopped, Fault::Lying, Fault::Truncated] {
        let mut world = world(vec![borrower(2, 16), lender(12)], &[10]);
        world.pods[0].fault = fault;
        world.pods[1].work(gib(12));
        world.run(29.0);
        assert_eq!(world.used(), [10, 0], "{fault:?}");
        world.run(2.0);
        assert_eq!(world.used(), [0, 12], "{fault:?}");
        assert_eq!(world.events.last(), Some(&Event::Overdue { pod: 0, needed_by: 1 }));
    }
}

#[test]
fn a_stopped_borrower_is_spared_while_others_can_give() {
    let mut world = world(vec![borrower(1, 8), borrower(1, 8), lender(6)], &[7, 7]);
    world.pods[0].fault = Fault::Stopped;
    world.run(1.0);
    world.pods[2].work(gib(6));
    world.run(120.0);
    assert!(world.pods.iter().all(|pod| !pod.is_evicted));
    assert!(world.pods[2].longest_wait < Duration::from_secs(4), "{:?}", world.pods[2]);
}

#[test]
fn an_owner_that_keeps_coming_back_stops_being_lent_from() {
    let mut world = world(vec![borrower(2, 16), lender(12)], &[10]);
    for _ in 0..60 {
        world.pods[1].work(gib(12));
        world.run(0.8);
        world.pods[1].is_working = false;
        world.run(1.2);
    }
    assert!((1..=5).contains(&world.pods[0].pauses), "{:?}", world.pods[0]);
}
