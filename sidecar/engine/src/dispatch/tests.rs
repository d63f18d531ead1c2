//! The dispatcher on the cases that depend on time, on order or on a real card. `e2e/engine` has the rest.

use std::time::Duration;

use serde_json::{Value, json};

use super::*;
use crate::frame::{Entry, NESTED, RAISED, RESTORES, ROOM, WANTS_CALL_SLOT};
use crate::socket::memory_file;

/// The first model and its share. Both are numbered from 1, in the order in which they are made.
const MODEL: ModelId = 1;
const SHARE: ShareId = 1;
const HOLDER: Caller = 100;

struct Bench(Dispatcher);

impl Bench {
    fn empty() -> Self {
        let metrics = Metrics::register(&prometheus::Registry::new()).unwrap();
        Self(Dispatcher::new(true, false, 0, metrics, Instant::now()))
    }

    /// With one model, shared as `net` and loaded.
    fn new() -> Self {
        let mut bench = Self::empty();
        bench.share(HOLDER, "net", "a");
        assert_eq!(bench.effects(), "start, load 1");
        bench.loaded(MODEL);
        assert_eq!(bench.effects(), "Control to 100");
        bench
    }

    /// With a second share of the same copy.
    fn twins() -> Self {
        let mut bench = Self::new();
        bench.share(101, "net", "a");
        assert_eq!(bench.effects(), "Control to 101");
        bench
    }

    fn declared(was_changed: bool) -> Self {
        let mut bench = Self::empty();
        let declared = gpuslice_api::DeclaredModel {
            name: "net".into(),
            function: "m:f".into(),
            options: Default::default(),
        };
        bench.0.declare(declared, true, was_changed);
        assert_eq!(bench.effects(), "start, load 1");
        bench.loaded(MODEL);
        bench
    }

    fn request(&mut self, caller: Caller, request: Value) {
        self.0.hear_caller(caller, &json_frame(Kind::Control, &request), memory_file().ok());
    }

    fn share(&mut self, caller: Caller, name: &str, digest: &str) {
        let python = json!({"executable": "python", "path": []});
        self.request(
            caller,
            json!({"op": "share", "name": name, "class": "Net", "options": {}, "python": python, "digest": digest}),
        );
    }

    /// The JSON of the one effect that there is.
    fn answer(&mut self) -> Value {
        let (Some(Effect::ToCaller(_, frame)), None) =
            (self.0.effects.pop_front(), self.0.effects.pop_front())
        else {
            panic!("there was no answer, or more than that");
        };
        serde_json::from_slice(Frame::parse(&frame).unwrap().tail).unwrap()
    }

    fn find(&mut self, name: &str) -> Value {
        self.request(200, json!({"op": "find", "name": name}));
        self.answer()["id"].take()
    }

    fn report(&mut self, model: ModelId, report: Value) {
        self.0.hear_model(model, &json_frame(Kind::Control, &report), None);
    }

    fn loaded(&mut self, model: ModelId) {
        self.report(model, json!({"op": "loaded"}));
    }

    fn save(&mut self, numbers: &[u64]) {
        let report = json_frame(Kind::Control, &json!({"op": "saved", "numbers": numbers}));
        self.0.hear_model(MODEL, &report, memory_file().ok());
    }

    fn call(&mut self, caller: Caller) {
        self.call_with(caller, SHARE, 0);
    }

    fn call_with(&mut self, caller: Caller, share: ShareId, flags: u16) {
        let layout = br#"{"leaves": [{"kind": "array", "dtype": "uint8", "itemsize": 1, "shape": [1, 4]}]}"#;
        let call = Frame { flags, ..Frame::new(Kind::Call, share, layout) };
        self.0.hear_caller(caller, &call.encode(), memory_file().ok());
    }

    fn say(&mut self, model: ModelId, kind: Kind, flags: u16, callers: &[Caller]) {
        let entries = callers.iter().map(|caller| Entry { caller: *caller, ..Entry::default() }).collect();
        self.0.hear_model(model, &Frame { flags, entries, ..Frame::new(kind, 0, b"") }.encode(), None);
    }

    fn finish(&mut self, callers: &[Caller]) {
        self.say(MODEL, Kind::Done, ROOM, callers);
    }

    fn ask(&mut self, caller: Caller) {
        self.0.hear_model(MODEL, &Frame::new(Kind::Ask, caller, b"question").encode(), None);
    }

    fn spoil(&mut self, model: ModelId, begun: &[Caller]) {
        let failure = json!({"code": "model", "message": "assert"});
        self.report(model, json!({"op": "spoiled", "failure": failure, "begun": begun}));
    }

    /// Returns the effects of the executor's end.
    fn kill(&mut self) -> String {
        self.0.executor_ended("killed");
        self.effects()
    }

    fn wait(&mut self, seconds: u64) {
        self.0.set_time(self.0.now + Duration::from_secs(seconds));
        self.0.end_a_hang(|| false);
    }

    fn effects(&mut self) -> String {
        self.0.advance();
        let words = self.0.effects.drain(..).filter_map(|effect| match effect {
            Effect::StartExecutor(_) => Some("start".into()),
            Effect::EndExecutor => Some("end".into()),
            Effect::CloseModel(id) => Some(format!("close {id}")),
            Effect::MarkChanged(name, is_changed) => Some(format!("mark {name} {is_changed}")),
            Effect::ToCaller(caller, frame) => {
                Some(format!("{:?} to {caller}", Frame::parse(&frame).unwrap().kind))
            }
            Effect::ToModel(id, frame, file) => describe(id, &Frame::parse(&frame).unwrap(), file.is_some()),
            Effect::CallSlot(caller, _) => Some(format!("slot to {caller}")),
            Effect::OpenModel(_) | Effect::Status(..) => None,
        });
        words.collect::<Vec<String>>().join(", ")
    }
}

fn describe(model: ModelId, frame: &Frame, has_file: bool) -> Option<String> {
    let Frame { kind, flags, number, entries, tail } = frame;
    let callers: Vec<_> = entries.iter().map(|entry| entry.caller).collect();
    Some(match kind {
        Kind::Attach => return None,
        Kind::Batch if flags & NESTED != 0 => format!("nested {callers:?} on {model}"),
        Kind::Batch => format!("{callers:?} on {model}"),
        Kind::CallSlot => format!("slots for {callers:?}"),
        Kind::Detach => format!("detach {number}"),
        Kind::Answer => format!("answer {:?} from {number}", String::from_utf8_lossy(tail)),
        _ => {
            let order: Value = serde_json::from_slice(tail).unwrap();
            match order["op"].as_str().unwrap() {
                "saved" if has_file => format!("file {}", order["number"]),
                op => format!("{op} {model}"),
            }
        }
    })
}

#[test]
fn a_batch_forms_from_what_waits_when_the_model_has_room() {
    let mut bench = Bench::new();
    bench.call(1);
    assert_eq!(bench.effects(), "[1] on 1");
    (2..5).for_each(|caller| bench.call(caller));
    assert_eq!(bench.effects(), "");
    bench.finish(&[1]);
    assert_eq!(bench.effects(), "Reply to 1, [2, 3, 4] on 1");
}

#[test]
fn after_a_spoiled_context_each_call_runs_alone_and_only_the_culprit_fails() {
    let mut bench = Bench::new();
    (1..3).for_each(|caller| bench.call(caller));
    assert_eq!(bench.effects(), "[1, 2] on 1");
    bench.spoil(MODEL, &[]);
    assert_eq!(bench.effects(), "end");
    assert_eq!(bench.kill(), "start, load 1");
    bench.loaded(MODEL);
    assert_eq!(bench.effects(), "[1] on 1");
    bench.finish(&[]);
    assert_eq!(bench.effects(), "");

    bench.spoil(MODEL, &[]);
    assert_eq!(bench.effects(), "end");
    assert_eq!(bench.kill(), "Failed to 1, start, load 1");
    bench.loaded(MODEL);
    assert_eq!(bench.effects(), "[2] on 1");
    bench.finish(&[2]);
    assert_eq!(bench.effects(), "Reply to 2");
}

#[test]
fn a_call_that_any_model_had_begun_when_the_context_was_spoiled_never_runs_again() {
    let mut bench = Bench::new();
    bench.share(101, "other", "b");
    bench.effects();
    bench.loaded(2);
    [(1, 1), (2, 2), (3, 2)].into_iter().for_each(|(caller, share)| bench.call_with(caller, share, 0));
    assert_eq!(bench.effects(), "Control to 101, [1] on 1, [2, 3] on 2");
    bench.spoil(1, &[1]);
    bench.spoil(2, &[2]);
    assert_eq!(bench.effects(), "end");
    assert_eq!(bench.kill(), "Failed to 2, Failed to 1, start, load 1, load 2");
    (1..3).for_each(|model| bench.loaded(model));
    assert_eq!(bench.effects(), "[3] on 2");
}

#[test]
fn a_segment_is_kept_until_its_call_has_ended() {
    let mut bench = Bench::new();
    bench.call(1);
    bench.effects();
    bench.0.caller_left(1);
    assert_eq!(bench.effects(), r#"answer "" from 1"#);
    bench.finish(&[1]);
    assert!(bench.effects().ends_with("detach 1"));
    assert_eq!(bench.0.connections.len(), 1);
}

#[test]
fn an_executor_that_works_on_for_nobody_is_replaced() {
    let mut bench = Bench::new();
    bench.call(1);
    bench.effects();
    bench.wait(1000);
    assert_eq!(bench.effects(), "");
    bench.0.caller_left(1);
    bench.effects();
    bench.wait(29);
    assert_eq!(bench.effects(), "");
    bench.wait(1);
    assert_eq!(bench.effects(), "end");
}

#[test]
fn a_model_in_a_pickle_outlives_its_last_holder_for_a_while() {
    let mut bench = Bench::new();
    bench.request(HOLDER, json!({"op": "keep-alive"}));
    bench.0.caller_left(HOLDER);
    bench.wait(29);
    assert_eq!(bench.effects(), "");
    bench.wait(1);
    assert_eq!(bench.effects(), "close 1");
}

#[test]
fn a_model_whose_load_kills_the_executor_is_loaded_again_only_when_asked_for() {
    let mut bench = Bench::new();
    assert_eq!(bench.kill(), "start, load 1");
    assert_eq!(bench.kill(), "close 1");
    bench.call(1);
    assert_eq!(bench.effects(), "Failed to 1");
    bench.wait(100);
    assert_eq!(bench.effects(), "");
    bench.call(1);
    assert_eq!(bench.effects(), "start, load 1");
}

#[test]
fn a_load_that_kills_the_executor_fails_no_load_beside_it() {
    let mut bench = Bench::empty();
    bench.share(100, "deadly", "a");
    bench.share(101, "sound", "b");
    assert_eq!(bench.effects(), "start, load 1, load 2");
    assert_eq!(bench.kill(), "start, load 1");
    assert_eq!(bench.kill(), "close 1, Failed to 100, close 1, start, load 2");
    bench.loaded(2);
    assert_eq!(bench.effects(), "Control to 101");
}

#[test]
fn a_load_that_hangs_blocks_no_other_model() {
    let mut bench = Bench::new();
    bench.share(101, "hangs", "b");
    assert_eq!(bench.effects(), "load 2");
    bench.share(102, "later", "c");
    bench.call(1);
    assert_eq!(bench.effects(), "load 3, [1] on 1");
    bench.loaded(3);
    bench.call_with(2, 3, 0);
    assert_eq!(bench.effects(), "Control to 102, [2] on 3");
    bench.0.caller_left(101);
    assert_eq!(bench.effects(), "close 2");
}

#[test]
fn a_wait_for_card_memory_is_not_taken_for_a_hang() {
    let mut bench = Bench::new();
    bench.call(1);
    bench.effects();
    bench.0.caller_left(1);
    bench.effects();
    bench.0.set_time(bench.0.now + Duration::from_secs(600));
    bench.0.end_a_hang(|| true);
    bench.wait(29);
    assert_eq!(bench.effects(), "");
    bench.wait(1);
    assert_eq!(bench.effects(), "end");
}

#[test]
fn a_suspect_whose_load_hangs_delays_other_suspects_only_for_a_while() {
    let mut bench = Bench::empty();
    bench.share(100, "hangs", "a");
    bench.share(101, "sound", "b");
    bench.effects();
    assert_eq!(bench.kill(), "start, load 1");
    bench.wait(29);
    assert_eq!(bench.effects(), "");
    bench.wait(1);
    assert_eq!(bench.effects(), "load 2");
}

#[test]
fn equal_snapshots_use_one_copy_until_the_last_holder_leaves() {
    let mut bench = Bench::twins();
    (1..3).for_each(|share| bench.call_with(share, share, 0));
    assert_eq!(bench.effects(), "[1, 2] on 1");
    bench.finish(&[1, 2]);
    bench.0.caller_left(HOLDER);
    assert_eq!(bench.effects(), "Reply to 1, Reply to 2");
    assert_eq!(bench.find("net"), 2);
    bench.0.caller_left(101);
    assert_eq!(bench.effects(), "close 1");
}

#[test]
fn a_change_moves_the_other_shares_and_their_calls_to_a_new_copy() {
    let mut bench = Bench::twins();
    [(1, 2), (2, 1), (3, 1)].into_iter().for_each(|(caller, share)| bench.call_with(caller, share, 0));
    assert_eq!(bench.effects(), "[1, 2, 3] on 1");
    [(4, 1), (5, 2)].into_iter().for_each(|(caller, share)| bench.call_with(caller, share, 0));
    bench.report(MODEL, json!({"op": "changed", "by": 2}));
    bench.say(MODEL, Kind::Again, 0, &[2, 3]);
    bench.finish(&[1]);
    assert_eq!(bench.effects(), "Reply to 1, load 2, [5] on 1");
    bench.loaded(2);
    assert_eq!(bench.effects(), "[2, 3, 4] on 2");

    bench.share(102, "net", "a");
    assert_eq!(bench.effects(), "Control to 102");
    assert_eq!(bench.0.shares[&3].model, 2);
}

#[test]
fn a_name_stays_with_its_oldest_share_whoever_changes_the_model() {
    for changer in [1, 2] {
        let mut bench = Bench::twins();
        bench.report(MODEL, json!({"op": "changed", "by": changer}));
        assert_eq!(bench.effects(), "load 2");
        assert_eq!(bench.find("net"), SHARE);
    }
}

#[test]
fn a_call_that_comes_back_after_the_new_copy_failed_to_load_fails_too() {
    let mut bench = Bench::twins();
    (1..3).for_each(|share| bench.call_with(share, share, 0));
    bench.effects();
    bench.report(MODEL, json!({"op": "changed", "by": 1}));
    assert_eq!(bench.effects(), "load 2");
    bench.report(2, json!({"op": "loaded", "failure": {"code": "model", "message": "out of memory"}}));
    bench.say(MODEL, Kind::Again, 0, &[2]);
    assert_eq!(bench.effects(), "close 2, Failed to 2");
}

#[test]
fn the_latest_share_takes_a_name_once_it_has_loaded() {
    let mut bench = Bench::new();
    bench.share(101, "net", "b");
    assert_eq!(bench.effects(), "load 2");
    assert_eq!(bench.find("net"), SHARE);
    bench.loaded(2);
    assert_eq!(bench.answer()["name"], "net");
    assert_eq!(bench.find("net"), 2);
    bench.call(1);
    assert_eq!(bench.effects(), "[1] on 1");
}

#[test]
fn a_declared_name_is_refused() {
    let mut bench = Bench::declared(false);
    bench.share(HOLDER, "net", "a");
    assert_eq!(bench.answer()["message"], "the engine already has a declared model named net");
    assert_eq!(bench.effects(), "");
}

#[test]
fn saved_files_are_replayed_after_a_restart() {
    let mut bench = Bench::new();
    bench.report(MODEL, json!({"op": "unsaved"}));
    [&[1][..], &[1, 2], &[1, 3], &[1, 3]].into_iter().for_each(|numbers| bench.save(numbers));
    assert_eq!(bench.kill(), "start, file 1, file 3, load 1");
    bench.call(1);
    bench.loaded(MODEL);
    assert_eq!(bench.effects(), "[1] on 1");
}

#[test]
fn saved_files_that_do_not_fit_fail_the_calls_that_wait() {
    let mut bench = Bench::new();
    bench.save(&[1]);
    bench.kill();
    bench.call(1);
    bench.report(MODEL, json!({"op": "unrestorable"}));
    assert_eq!(bench.effects(), "close 1, Failed to 1, load 1");
}

#[test]
fn a_saved_file_that_never_arrived_counts_as_unsaved() {
    let mut bench = Bench::new();
    bench.report(MODEL, json!({"op": "saved", "numbers": [1]}));
    bench.kill();
    bench.call(1);
    assert_eq!(bench.effects(), "Failed to 1");
}

#[test]
fn unsaved_changes_are_lost_at_a_restart_until_weights_are_loaded() {
    let mut bench = Bench::new();
    bench.save(&[1]);
    bench.report(MODEL, json!({"op": "unsaved"}));
    bench.call(1);
    assert_eq!(bench.kill(), "Failed to 1, start, load 1");
    bench.loaded(MODEL);
    for outcome in [RAISED, 0] {
        bench.call(1);
        assert!(bench.answer()["message"].as_str().unwrap().contains("lost when the executor restarted"));
        bench.call_with(1, SHARE, RESTORES);
        assert_eq!(bench.effects(), "[1] on 1");
        bench.say(MODEL, Kind::Done, ROOM | outcome, &[1]);
        assert_eq!(bench.effects(), "Reply to 1");
    }
    bench.call(1);
    assert_eq!(bench.effects(), "[1] on 1");
}

#[test]
fn weights_for_one_share_do_not_hide_a_loss_from_another() {
    let mut bench = Bench::twins();
    bench.report(MODEL, json!({"op": "unsaved"}));
    bench.kill();
    bench.loaded(MODEL);
    bench.call_with(2, 2, RESTORES);
    bench.effects();
    bench.finish(&[2]);
    assert_eq!(bench.effects(), "Reply to 2, load 2");
    (1..3).for_each(|share| bench.call_with(share, share, 0));
    assert_eq!(bench.effects(), "Failed to 1, [2] on 1");
}

#[test]
fn a_later_sidecar_learns_that_a_declared_model_may_have_changed() {
    let mut bench = Bench::declared(false);
    bench.report(MODEL, json!({"op": "unsaved"}));
    bench.report(MODEL, json!({"op": "saved", "numbers": []}));
    bench.report(MODEL, json!({"op": "changed", "by": SHARE}));
    bench.save(&[1]);
    assert_eq!(bench.effects(), "mark net true, mark net false, mark net true");

    let mut later = Bench::declared(true);
    later.call(1);
    assert!(later.answer()["message"].as_str().unwrap().contains("lost when the sidecar restarted"));
}

#[test]
fn a_question_is_answered_by_its_caller_or_with_nothing_once_that_has_gone() {
    let mut bench = Bench::new();
    bench.call(1);
    bench.effects();
    bench.ask(1);
    bench.0.hear_caller(1, &Frame::new(Kind::Answer, 0, b"yes").encode(), None);
    assert_eq!(bench.effects(), r#"Ask to 1, answer "yes" from 1"#);
    bench.ask(1);
    bench.0.caller_left(1);
    assert_eq!(bench.effects(), r#"Ask to 1, answer "" from 1"#);
    bench.ask(1);
    assert_eq!(bench.effects(), r#"answer "" from 1"#);
}

#[test]
fn a_nested_call_passes_the_queue_only_while_its_model_is_at_work() {
    let mut bench = Bench::new();
    bench.call_with(1, SHARE, NESTED);
    assert_eq!(bench.effects(), "[1] on 1");
    bench.call(2);
    bench.call_with(3, SHARE, NESTED);
    assert_eq!(bench.effects(), "nested [3] on 1");
    bench.say(MODEL, Kind::Done, 0, &[3]);
    assert_eq!(bench.effects(), "Reply to 3");
    bench.finish(&[1]);
    assert_eq!(bench.effects(), "Reply to 1, [2] on 1");
}

#[test]
fn a_wish_for_a_slot_goes_ahead_of_its_batch_until_the_engine_drains() {
    let mut bench = Bench::new();
    bench.call(1);
    bench.call_with(2, SHARE, WANTS_CALL_SLOT);
    assert_eq!(bench.effects(), "slots for [2], [1, 2] on 1");
    bench.0.hear_model(MODEL, &Frame::new(Kind::CallSlot, 2, &[]).encode(), memory_file().ok());
    bench.call_with(3, SHARE, WANTS_CALL_SLOT);
    bench.0.drain();
    bench.finish(&[1, 2]);
    assert_eq!(bench.effects(), "slot to 2, slots for [], Reply to 1, Reply to 2, [3] on 1");
}

#[test]
fn a_lone_call_is_not_blamed_for_a_context_that_a_call_in_a_slot_may_have_spoiled() {
    let mut bench = Bench::new();
    bench.call(1);
    bench.effects();
    let failure = json!({"code": "model", "message": "assert"});
    bench.report(MODEL, json!({"op": "spoiled", "failure": failure, "begun": [], "has_slots": true}));
    assert_eq!(bench.effects(), "end");
    assert_eq!(bench.kill(), "start, load 1");
    bench.loaded(MODEL);
    assert_eq!(bench.effects(), "[1] on 1");
}

#[test]
fn a_call_that_is_handed_back_leads_the_next_batch_and_its_wait_counts_once() {
    let mut bench = Bench::new();
    (1..3).for_each(|caller| bench.call(caller));
    assert_eq!(bench.effects(), "[1, 2] on 1");
    bench.call(3);
    bench.say(MODEL, Kind::Again, 0, &[2]);
    bench.wait(2);
    bench.finish(&[1]);
    assert_eq!(bench.effects(), "Reply to 1, [2, 3] on 1");
    bench.wait(5);
    bench.finish(&[2, 3]);
    let waits = &bench.0.models[&MODEL].series.queue_seconds;
    assert_eq!((waits.get_sample_count(), waits.get_sample_sum()), (3, 4.0));
}
