//! The policy on worked cases, and its rules on any snapshot.

use gpuslice_api::{Allowance, Settings};
use gpuslice_ledger::{Arrival, Blocker, Holding, Kind, Note, Pending, Want};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const NOW: Duration = Duration::from_secs(1000);
const BUDGET: u64 = 4096;

fn whole(memory: Bytes) -> [Bounds; 1] {
    [Bounds { memory, limit: memory, allowance: Allowance::whole(memory) }]
}

fn ago(millis: u64) -> Duration {
    NOW - Duration::from_millis(millis)
}

/// A running process with a 518 MiB context and `data` MiB more.
fn process(slot: usize, data: u64, idle_millis: u64) -> Process {
    let mut holding =
        Holding { total: Bytes::mib(518 + data), shrinkable: Bytes::mib(264), ..Holding::default() };
    holding.kinds[Kind::Context as usize] = Bytes::mib(518);
    holding.kinds[Kind::Allocated as usize] = Bytes::mib(data);
    Process {
        slot,
        state: Some(State::Running),
        last_active: ago(idle_millis),
        cards: vec![holding],
        ..Process::default()
    }
}

fn waiting(mut process: Process, ticket: u64, mib: u64) -> Process {
    process.want = Some(Want {
        ticket,
        card: 0,
        bytes: Bytes::mib(mib),
        since: ago(20),
        retries: false,
        patient: true,
        can_park: false,
        borrows: false,
    });
    process
}

fn swept(mut process: Process) -> Process {
    process.tried[Step::Caches as usize] = ago(1);
    process
}

fn shrunk(process: Process) -> Process {
    let mut process = Process { state: Some(State::Shrunk), ..swept(process) };
    let holding = &mut process.cards[0];
    holding.total -= std::mem::take(&mut holding.shrinkable);
    process
}

fn ordered(process: Process, step: Step, age_millis: u64) -> Process {
    Process {
        pending: Some(Pending {
            number: 1,
            order: Order { step, if_idle: Duration::ZERO },
            given: ago(age_millis),
        }),
        ..process
    }
}

fn pacing(reclaim: Reclaim) -> Pacing {
    Pacing { reclaim, ..Pacing::from(&Settings::default()) }
}

fn describe(snapshot: &Snapshot, reclaim: Reclaim) -> String {
    let words =
        decide(snapshot, &whole(Bytes::mib(BUDGET)), pacing(reclaim)).into_iter().map(
            |action| match action {
                Action::Order { slot, order } => format!("{} {slot}", order.step.name()),
                Action::Answer { slot, verdict, .. } => format!("{verdict:?} {slot}").to_lowercase(),
            },
        );
    words.collect::<Vec<_>>().join(", ")
}

fn actions<const N: usize>(processes: [Process; N]) -> String {
    describe(&Snapshot { now: NOW, processes: processes.into(), arrivals: Vec::new() }, Reclaim::Processes)
}

#[test]
fn the_ladder_goes_down_one_step_at_a_time() {
    let (idle, waiter) = (process(0, 2500, 5000), waiting(process(1, 0, 0), 1, 2048));
    assert_eq!(actions([idle.clone(), waiter.clone()]), "caches 0");
    assert_eq!(actions([ordered(idle.clone(), Step::Caches, 5), waiter.clone()]), "");
    assert_eq!(actions([swept(idle.clone()), waiter.clone()]), "shrink 0");
    assert_eq!(actions([shrunk(idle), waiter]), "park 0");
}

#[test]
fn the_executors_models_are_moved_before_anyone_is_parked_even_while_it_works() {
    let notes = [Note::Executor].into_iter().collect();
    let mut executor = Process { notes, ..swept(process(2, 1000, 0)) };
    let (idle, waiter) = (shrunk(process(0, 1000, 5000)), waiting(process(1, 0, 0), 1, 1500));
    assert_eq!(actions([idle.clone(), executor.clone(), waiter.clone()]), "models 2");
    assert_eq!(actions([idle.clone(), ordered(executor.clone(), Step::Models, 500), waiter.clone()]), "");
    executor.tried[Step::Models as usize] = ago(1);
    assert_eq!(actions([idle, executor, waiter]), "park 0");
}

#[test]
fn only_as_many_are_parked_as_are_needed_longest_idle_first() {
    let idle = |slot, millis| shrunk(process(slot, 700, millis));
    assert_eq!(
        actions([idle(0, 1000), idle(1, 9000), idle(2, 5000), waiting(process(3, 0, 0), 1, 2000)]),
        "park 1, park 2"
    );
}

#[test]
fn nobody_is_parked_for_what_a_process_that_has_just_stopped_will_soon_swap() {
    let with = |idle, waited| {
        let (mut last, mut waiter) = (shrunk(process(0, 1000, idle)), waiting(process(2, 0, 0), 1, 1500));
        last.cards[0].swappable = Bytes::mib(1000);
        waiter.want.as_mut().unwrap().since = ago(waited);
        actions([last, shrunk(process(1, 1000, 5000)), waiter])
    };
    assert_eq!([with(30, 20), with(110, 100), with(10, 100)], ["", "swap 0", "park 1"]);
}

#[test]
fn a_caller_that_retries_is_refused_once_before_anyone_is_parked() {
    let mut waiter = waiting(process(1, 0, 0), 1, 2048);
    waiter.want.as_mut().unwrap().retries = true;
    assert_eq!(actions([swept(process(0, 2500, 5000)), waiter.clone()]), "shrink 0");
    assert_eq!(actions([shrunk(process(0, 2500, 5000)), waiter]), "refuse 1");
}

#[test]
fn a_request_that_no_eviction_could_satisfy_is_refused_at_once() {
    let pinned =
        Process { blockers: [Blocker::Exported].into_iter().collect(), ..shrunk(process(0, 2000, 5000)) };
    assert_eq!(
        actions([pinned, shrunk(process(2, 100, 5000)), waiting(process(1, 0, 0), 1, 2048)]),
        "refuse 1"
    );
}

#[test]
fn a_busy_process_is_waited_for_and_its_own_small_request_passes() {
    let (busy, waiter) = (swept(process(0, 2500, 0)), waiting(process(1, 0, 0), 1, 2048));
    assert_eq!(actions([busy.clone(), waiter.clone()]), "");
    assert_eq!(actions([waiting(busy, 2, 20), waiter]), "pass 0");
}

#[test]
fn of_two_that_wait_for_each_other_the_later_gives_up() {
    let hungry = |slot, ticket| waiting(swept(process(slot, 1400, 0)), ticket, 1000);
    assert_eq!(actions([hungry(0, 8), hungry(1, 7)]), "refuse 0");
}

#[test]
fn of_waiters_whose_contexts_are_in_each_others_way_the_latest_leaves_the_card() {
    let hungry = |slot, data| {
        let mut process = waiting(swept(process(slot, data, 0)), slot as u64 + 1, 2800);
        process.want.as_mut().unwrap().can_park = true;
        process
    };
    let Action::Answer { slot, verdict, .. } = decide(
        &Snapshot {
            now: NOW,
            processes: vec![hungry(0, 0), hungry(1, 20), hungry(2, 600)],
            arrivals: Vec::new(),
        },
        &whole(Bytes::mib(BUDGET)),
        pacing(Reclaim::Processes),
    )[0] else {
        panic!("no answer")
    };
    assert_eq!((slot, verdict), (1, Verdict::Park));
}

#[test]
fn a_park_that_has_begun_is_waited_for_past_max_wait() {
    let slow = |age| Process {
        state: Some(State::Parking),
        ..ordered(shrunk(process(0, 2500, age)), Step::Park, age)
    };
    assert_eq!(actions([slow(30_000), waiting(process(1, 0, 0), 1, 2048)]), "");
    assert_eq!(actions([slow(61_000), waiting(process(1, 0, 0), 1, 2048)]), "refuse 1");
}

#[test]
fn a_restless_process_is_parked_in_a_short_rest_once_someone_has_waited_long() {
    let (sleeper, mut waiter) =
        (Process { restless: 5, ..shrunk(process(0, 2500, 300)) }, waiting(process(1, 0, 0), 1, 2048));
    assert_eq!(actions([sleeper.clone(), waiter.clone()]), "");
    waiter.want.as_mut().unwrap().since = ago(2500);
    assert_eq!(actions([sleeper, waiter]), "park 0");
}

#[test]
fn a_stuck_sweep_delays_other_caches_briefly_and_parking_until_its_deadline() {
    let stuck = |age| ordered(process(0, 1000, 9000), Step::Caches, age);
    let waiter = waiting(process(2, 0, 0), 1, 1400);
    assert_eq!(actions([stuck(10), process(1, 1000, 5000), waiter.clone()]), "");
    assert_eq!(actions([stuck(100), process(1, 1000, 5000), waiter.clone()]), "caches 1");
    assert_eq!(actions([stuck(100), shrunk(process(1, 1000, 5000)), waiter.clone()]), "");
    assert_eq!(actions([stuck(2100), shrunk(process(1, 1000, 5000)), waiter]), "park 1");
}

#[test]
fn a_sweep_just_past_its_deadline_is_not_taken_for_a_stopped_process() {
    let stuck = |age| ordered(process(0, 2500, 9000), Step::Caches, age);
    let waiter = waiting(process(1, 0, 0), 1, 2048);
    assert_eq!(actions([stuck(2040), waiter.clone()]), "");
    assert_eq!(actions([stuck(2600), waiter]), "refuse 1");
}

#[test]
fn the_dead_are_waited_for_and_nobody_else_is_disturbed() {
    let dead = Process { state: None, ..process(0, 2000, 0) };
    assert_eq!(actions([dead, process(1, 400, 5000), waiting(process(2, 0, 0), 1, 2000)]), "");
}

#[test]
fn a_process_that_keeps_waking_must_be_idle_for_longer() {
    let sleeper = |restless| Process { restless, ..shrunk(process(0, 2500, 600)) };
    assert_eq!(actions([sleeper(1), waiting(process(1, 0, 0), 1, 2048)]), "park 0");
    assert_eq!(actions([sleeper(2), waiting(process(1, 0, 0), 1, 2048)]), "");
}

#[test]
fn however_restless_a_process_was_it_is_parked_well_before_the_deadline() {
    let sleeper = Process { restless: 40, ..shrunk(process(0, 2500, 2500)) };
    assert_eq!(actions([sleeper, waiting(process(1, 0, 0), 1, 2048)]), "park 0");
}

#[test]
fn an_overshoot_starts_the_ladder_with_nobody_waiting() {
    assert_eq!(actions([process(0, 1000, 5000), process(1, 2100, 0)]), "caches 0");
}

#[test]
fn parking_runs_ahead_of_demand_only_under_sustained_pressure() {
    let parked =
        Process { slot: 2, state: Some(State::Parked), last_active: ago(9000), ..Process::default() };
    let processes = vec![shrunk(process(0, 1500, 1000)), process(1, 1500, 0), parked];
    let with = |arrivals: &[u64]| {
        let arrivals = arrivals
            .iter()
            .map(|millis| Arrival { at: ago(*millis), card: 0, bytes: Bytes::mib(518) })
            .collect();
        describe(&Snapshot { now: NOW, processes: processes.clone(), arrivals }, Reclaim::Processes)
    };
    assert_eq!(with(&[100, 900]), "");
    assert_eq!(with(&[100, 900, 6000]), "");
    assert_eq!(with(&[100, 900, 1700]), "park 0");
}

#[test]
fn idle_after_empties_caches_and_then_the_heap() {
    assert_eq!(actions([process(0, 100, 59_000)]), "");
    assert_eq!(actions([process(0, 100, 61_000)]), "caches 0");
    assert_eq!(actions([swept(process(0, 100, 61_000))]), "trim 0");
}

prop_compose! {
    fn any_process()(
        data in prop_oneof![Just(0), 0..1500u64],
        idle in prop_oneof![0..400u64, 400..9000u64],
        stage in 0..3usize,
        blocker in prop::option::weighted(0.3, prop::sample::select(&Blocker::ALL[..])),
        want in prop::option::weighted(0.3, (1..2500u64, any::<bool>(), any::<bool>())),
        order in prop::option::weighted(0.15, (prop::sample::select(&Step::ALL[..]), prop_oneof![0..40u64, 60..12_000u64])),
        dead in prop::bool::weighted(0.05),
    ) -> Process {
        let mut process = [|process| process, swept, shrunk][stage](process(0, data, idle));
        process.blockers = blocker.into_iter().collect();
        if dead {
            return Process { state: None, ..process };
        }
        if let Some((mib, retries, patient)) = want {
            process = waiting(process, 0, mib);
            process.want = process.want.map(|want| Want { retries, patient, ..want });
        }
        order.into_iter().fold(process, |process, (step, age)| ordered(process, step, age))
    }
}

fn any_snapshot() -> impl Strategy<Value = Snapshot> {
    prop::collection::vec(any_process(), 1..7).prop_map(|mut processes| {
        for (slot, process) in processes.iter_mut().enumerate() {
            process.slot = slot;
            process.want.iter_mut().for_each(|want| want.ticket = slot as u64 + 1);
        }
        Snapshot { now: NOW, processes, arrivals: Vec::new() }
    })
}

fn orders(actions: &[Action]) -> Vec<(usize, Step)> {
    actions
        .iter()
        .filter_map(
            |action| {
                if let Action::Order { slot, order } = action { Some((*slot, order.step)) } else { None }
            },
        )
        .collect()
}

/// Lets processes obey, with no cache to give, and lets waiters take room or their refusal.
fn advance(snapshot: &mut Snapshot) {
    let actions = decide(snapshot, &whole(Bytes::mib(BUDGET)), pacing(Reclaim::Processes));
    let mut free = Bytes::mib(BUDGET) - snapshot.used(0);
    snapshot.now += Duration::from_millis(50);
    snapshot.processes.retain(|process| process.state.is_some());
    for process in &mut snapshot.processes {
        let given =
            orders(&actions).into_iter().find(|(slot, _)| *slot == process.slot).map(|(_, step)| step);
        if let Some(step) = given.or(process.pending.take().map(|pending| pending.order.step)) {
            process.tried[step as usize] = snapshot.now;
            process.blockers = process.blockers.without(Blocker::InFlight);
            match step {
                Step::Shrink if process.want.is_none() => {
                    *process = Process { tried: process.tried, ..shrunk(process.clone()) }
                }
                Step::Park if process.want.is_none() => {
                    (process.state, process.cards[0]) = (Some(State::Parked), Holding::default())
                }
                _ => {}
            }
        }
        let refused = |want: &Want| {
            actions.contains(&Action::Answer {
                slot: process.slot,
                ticket: want.ticket,
                verdict: Verdict::Refuse,
            })
        };
        if let Some(want) = process.want.filter(|want| want.bytes <= free || refused(want)) {
            let taken = if want.bytes <= free { want.bytes } else { Bytes::ZERO };
            (free, process.want, process.last_active) = (free - taken, None, snapshot.now);
            process.cards[0].total += taken;
        }
        process.blockers = process.blockers.without(Blocker::Capture);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn orders_are_safe_and_within_the_setting(snapshot in any_snapshot(), reclaim in prop::sample::select(&Reclaim::ALL[..])) {
        let orders = orders(&decide(&snapshot, &whole(Bytes::mib(BUDGET)), pacing(reclaim)));
        for (slot, step) in &orders {
            let process = &snapshot.processes[*slot];
            prop_assert!(process.state.is_some() && process.want.is_none() && process.pending.is_none());
            prop_assert_eq!(orders.iter().filter(|(other, _)| other == slot).count(), 1);
            let least = if *step == Step::Caches { Reclaim::Caches } else { Reclaim::Processes };
            prop_assert!(reclaim >= least);
            if *step == Step::Park {
                prop_assert!(process.blockers.without(Blocker::InFlight).is_empty() && process.last_active <= ago(250));
            }
        }
    }

    #[test]
    fn nobody_is_disturbed_while_everything_fits(snapshot in any_snapshot()) {
        let wanted: Bytes = snapshot.processes.iter().filter_map(|process| Some(process.want?.bytes)).sum();
        let budget = snapshot.used(0) + wanted;
        prop_assert_eq!(decide(&snapshot, &whole(budget), pacing(Reclaim::Processes)), []);
    }

    #[test]
    fn a_park_comes_after_every_cheaper_step_and_every_process_that_is_idle_longer(snapshot in any_snapshot()) {
        let orders = orders(&decide(&snapshot, &whole(Bytes::mib(BUDGET)), pacing(Reclaim::Processes)));
        for (slot, _) in orders.iter().filter(|(_, step)| *step == Step::Park) {
            let parked = &snapshot.processes[*slot];
            prop_assert_eq!(parked.state, Some(State::Shrunk));
            let free_to_order = |other: &&Process| other.state.is_some() && other.want.is_none() && other.pending.is_none() && other.blockers.is_empty();
            for other in snapshot.processes.iter().filter(free_to_order) {
                prop_assert!(other.on(0).data().is_zero() || !other.tried(Step::Caches).is_zero());
                prop_assert!(other.last_active >= parked.last_active || orders.contains(&(other.slot, Step::Park)));
            }
        }
    }

    /// Nobody here stays busy, so no waiter should need its deadline.
    #[test]
    fn every_waiter_gets_room_or_a_refusal(mut snapshot in any_snapshot()) {
        (0..80).for_each(|_| advance(&mut snapshot));
        prop_assert!(snapshot.processes.iter().all(|process| process.want.is_none()), "{snapshot:#?}");
    }
}
