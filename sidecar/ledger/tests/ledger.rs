//! The ledger through its public interface. Threads stand for processes: a slot ends with its thread.
#![allow(clippy::unwrap_used)]

use std::fs;
use std::sync::mpsc::{Sender, channel};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use gpuslice_api::Bytes;
use gpuslice_ledger::{
    Ledger, LedgerError, MAX_PROCESSES, Order, Outcome, OwnSlot, Step, Verdict, Want, create,
};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const BUDGET: Bytes = Bytes::new(1000);

fn fresh() -> Ledger {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("ledger");
    create(&path).unwrap();
    Ledger::open(&path).unwrap()
}

struct Member {
    slot: OwnSlot,
    alive: Sender<()>,
    thread: JoinHandle<()>,
}

fn join(ledger: Ledger) -> Result<Member, LedgerError> {
    let (joined, slot) = channel();
    let (alive, ended) = channel();
    let hold = move || {
        joined.send(ledger.join("python\0train.py\n")).unwrap();
        let _ = ended.recv();
    };
    let thread = thread::Builder::new().stack_size(64 << 10).spawn(hold).unwrap();
    Ok(Member { slot: slot.recv().unwrap()?, alive, thread })
}

impl Member {
    fn die(self) {
        drop(self.alive);
        self.thread.join().unwrap();
    }
}

fn eventually(mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(10);
    while !condition() {
        assert!(Instant::now() < deadline);
        thread::sleep(Duration::from_millis(2));
    }
}

#[test]
fn a_dead_members_charge_outlasts_it_briefly_and_its_slot_is_then_powerless() {
    let ledger = fresh();
    let first = join(ledger).unwrap();
    let stale = first.slot;
    assert!(stale.try_charge(0, BUDGET, BUDGET));
    assert_eq!(ledger.snapshot(1).processes[0].command, "python train.py");
    first.die();
    assert!(ledger.reap());
    assert_eq!((ledger.used(0), ledger.snapshot(1).processes[0].state), (BUDGET, None));
    eventually(|| !ledger.reap());

    let second = join(ledger).unwrap();
    assert_eq!((second.slot.index(), ledger.used(0)), (stale.index(), Bytes::ZERO));
    assert!(second.slot.try_charge(0, Bytes::new(7), BUDGET));
    stale.set_charge(0, Bytes::ZERO);
    assert_eq!(ledger.used(0), Bytes::new(7));
}

#[test]
fn one_process_past_the_limit_is_refused_with_the_limit() {
    let ledger = fresh();
    let members: Vec<_> = (0..MAX_PROCESSES).map(|_| join(ledger).unwrap()).collect();
    assert_eq!(
        join(ledger).err().unwrap().to_string(),
        "1024 processes already share this budget, which is the limit"
    );
    members.into_iter().for_each(Member::die);
    eventually(|| join(ledger).is_ok());
}

#[test]
fn a_second_create_leaves_the_first_ledger_alone() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("ledger");
    create(&path).unwrap();
    let member = join(Ledger::open(&path).unwrap()).unwrap();
    member.slot.set_charge(0, BUDGET);
    assert_eq!(create(&path).unwrap_err().kind(), std::io::ErrorKind::AlreadyExists);
    assert_eq!(Ledger::open(&path).unwrap().used(0), BUDGET);
}

#[test]
fn a_damaged_file_is_refused_with_its_cause() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("ledger");
    create(&path).unwrap();
    let good = fs::read(&path).unwrap();
    let with = |at: usize, byte| [&good[..at], &[byte], &good[at + 1..]].concat();
    for (bytes, cause) in [
        (Vec::new(), "truncated"),
        (good[..4096].to_vec(), "truncated"),
        (with(0, b'x'), "corrupt"),
        (with(8, 2), "format version 2"),
        (with(20, 9), "corrupt"),
        (with(67, 1), "corrupt"),
        (with(8000, 1), "corrupt"),
    ] {
        fs::write(&path, bytes).unwrap();
        let message = Ledger::open(&path).err().unwrap().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn a_want_holds_room_for_itself_until_it_is_refused_or_its_lease_ends() {
    let ledger = fresh();
    let (first, second) = (join(ledger).unwrap(), join(ledger).unwrap());
    let want = |bytes| Want { bytes: Bytes::new(bytes), ..Want::default() };
    let before = |ticket| ledger.wanted_before(0, ticket).get();
    let (mut early, mut late) = (0, 0);
    // The leases end if this thread is off the CPU before it has looked.
    eventually(|| {
        (early, late) = (first.slot.begin_want(want(30)), second.slot.begin_want(want(4)));
        (before(Some(early)), before(Some(late)), before(None)) == (0, 30, 34)
    });

    ledger.answer(first.slot.index(), early, Verdict::Refuse);
    assert_eq!(before(Some(late)), 0);
    assert_eq!(first.slot.await_want(early, Duration::ZERO, |verdict| verdict), Verdict::Refuse);
    eventually(|| before(None) == 0);
}

#[test]
fn a_slot_takes_one_order_at_a_time_and_only_what_was_freed_counts() {
    let ledger = fresh();
    let member = join(ledger).unwrap();
    let order = Order { step: Step::Park, if_idle: Duration::from_millis(250) };
    for freed in [0, 9] {
        assert!(ledger.order(0, order).is_some());
        assert_eq!(ledger.order(0, order), None);
        let pending = member.slot.pending().unwrap();
        assert_eq!(pending.order, order);
        member.slot.reply(pending, Outcome::Done, Bytes::new(freed));
        assert_eq!(member.slot.pending(), None);
    }
    let parks = ledger.counters().reclaimed[Step::Park as usize];
    assert_eq!((parks.count, parks.bytes.get()), (1, 9));
}

#[derive(Clone, Debug)]
enum Act {
    Grow(u64),
    Free(u64),
    Restart,
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 12, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    /// Against a plain model: a request passes exactly when it fits, and the sum is what the living hold.
    #[test]
    fn the_ledger_is_the_sum_of_what_was_granted(acts in prop::collection::vec(
        (0..4usize, 0..2usize, prop_oneof![40 => (1..500u64).prop_map(Act::Grow), 25 => (1..500u64).prop_map(Act::Free), 1 => Just(Act::Restart)]),
        0..120,
    )) {
        let ledger = fresh();
        let mut members: Vec<_> = (0..4).map(|_| join(ledger).unwrap()).collect();
        let mut model = [[0u64; 4]; 2];
        for (who, card, act) in acts {
            let (slot, held) = (members[who].slot, model[card][who]);
            match act {
                Act::Grow(bytes) => {
                    let fits = model[card].iter().sum::<u64>() + bytes <= BUDGET.get();
                    prop_assert_eq!(slot.try_charge(card, Bytes::new(held + bytes), BUDGET), fits);
                    model[card][who] += if fits { bytes } else { 0 };
                }
                Act::Free(bytes) => {
                    model[card][who] = held.saturating_sub(bytes);
                    slot.set_charge(card, Bytes::new(model[card][who]));
                }
                Act::Restart => {
                    std::mem::replace(&mut members[who], join(ledger).unwrap()).die();
                    model.iter_mut().for_each(|column| column[who] = 0);
                    eventually(|| !ledger.reap());
                }
            }
            for (card, column) in model.iter().enumerate() {
                prop_assert_eq!(ledger.used(card).get(), column.iter().sum::<u64>());
                prop_assert_eq!(ledger.snapshot(2).used(card), ledger.used(card));
                prop_assert!((ledger.used(card)..=BUDGET).contains(&ledger.peak(card)));
            }
        }
    }
}
