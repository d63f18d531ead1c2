//! A call, from admission to its reply.

use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

use super::model::State;
use super::{Dispatcher, Effect, Executor};
use crate::frame::{Entry, Frame, Kind, NESTED, RAISED, RESTORES, ROOM, SPIN, WANTS_CALL_SLOT};
use crate::layout::Shape;
use crate::messages::{Caller, Code, Failure, ModelId};
use crate::queue::Call;

/// A call that is answered within this time is worth spinning for.
const QUICK: Duration = Duration::from_micros(400);

impl Dispatcher {
    pub(super) fn admit(
        &mut self,
        caller: Caller,
        frame: &Frame,
        segment: Option<File>,
    ) -> Result<(), Failure> {
        let connection = self.connections.entry(caller).or_default();
        if connection.segment.is_none() {
            connection.segment = segment.map(Arc::new);
        }
        if connection.calling || connection.segment.is_none() {
            return Err(
                Code::Invalid.with("a connection brings its shared memory, and makes one call at a time")
            );
        }
        self.check_open()?;
        let (share, restores) = (frame.number, frame.flags & RESTORES != 0);
        let id = self.shared(share)?.model;
        let Some(model) = self.models.get_mut(&id) else {
            return Err(Code::Unknown.with("the model has left the engine"));
        };
        let shape = model
            .admit(restores, self.now)
            .and_then(|()| Shape::of(frame.tail).map_err(|error| Code::Invalid.with(error)));
        let Shape { key, size, rows, length } = shape.inspect_err(|_| model.series.refused.inc())?;
        let entry = Entry { caller, share, size, rows, length };
        let wants_call_slot = frame.flags & (WANTS_CALL_SLOT | NESTED) == WANTS_CALL_SLOT;
        let call = Call { restores, wants_call_slot, ..Call::new(entry, key, self.now) };
        self.connections.entry(caller).or_default().calling = true;
        // The model has no room until the callback has returned, which waits for this.
        if frame.flags & NESTED != 0 && self.in_flight.values().any(|(model, _)| *model == id) {
            self.send_batch(id, vec![call], NESTED);
        } else {
            model.with_queue(|queue| queue.push(call));
        }
        Ok(())
    }

    /// Sends a batch to each model that has room.
    pub(super) fn advance_calls(&mut self) {
        if self.executor != Executor::Running {
            return;
        }
        let (mut batches, mut is_trying) = (Vec::new(), false);
        for (id, model) in self.models.iter_mut().filter(|(_, model)| !model.queue.is_empty()) {
            let State::Ready { has_room: true } = model.state else { continue };
            let flights = || self.in_flight.values();
            if flights().any(|(other, call)| other == id && call.suspect) {
                continue;
            }
            // Suspects go one at a time, each with nothing else of its model's.
            let may_try = || !is_trying && flights().all(|(other, call)| other != id && !call.suspect);
            let max_rows = model.options.max_batch;
            let batch = model.with_queue(|queue| queue.next_batch(max_rows, may_try));
            if let Some(first) = batch.first() {
                is_trying |= first.suspect;
                model.state = State::Ready { has_room: false };
                batches.push((*id, batch));
            }
        }
        batches.into_iter().for_each(|(id, batch)| self.send_batch(id, batch, 0));
    }

    fn send_batch(&mut self, id: ModelId, mut batch: Vec<Call>, flags: u16) {
        batch.iter_mut().for_each(|call| call.waited = self.now - call.arrived);
        let Some(first) = batch.first().filter(|_| self.models.contains_key(&id)) else { return };
        for call in &batch {
            let connection = self.connections.entry(call.entry.caller).or_default();
            if !connection.attached.contains(&id) {
                connection.attached.retain(|model| self.models.contains_key(model));
                connection.attached.push(id);
                let attach = Frame::new(Kind::Attach, call.entry.caller, &[]).encode();
                self.effects.push_back(Effect::ToModel(id, attach, connection.segment.clone()));
            }
        }
        let wanting = batch.iter().filter(|call| call.wants_call_slot && !call.suspect && !self.draining);
        let entries: Vec<_> = wanting.map(|call| call.entry).collect();
        if !entries.is_empty() {
            let frame = Frame { entries, ..Frame::new(Kind::CallSlot, 0, &first.key) };
            self.effects.push_back(Effect::ToModel(id, frame.encode(), None));
        }
        let entries = batch.iter().map(|call| call.entry).collect();
        let frame = Frame { flags: flags | self.spin(), entries, ..Frame::new(Kind::Batch, 0, &first.key) };
        self.effects.push_back(Effect::ToModel(id, frame.encode(), None));
        self.in_flight.extend(batch.into_iter().map(|call| (call.entry.caller, (id, call))));
    }

    pub(super) fn done(&mut self, id: ModelId, frame: &Frame) {
        let calls = self.take_answered(id, frame);
        let Some(model) = self.models.get_mut(&id) else { return };
        if let (State::Ready { has_room }, ROOM) = (&mut model.state, frame.flags & ROOM) {
            *has_room = true;
        }
        let Some(first) = calls.first() else { return };
        if frame.flags & RAISED != 0 {
            model.series.error.inc_by(calls.len() as u64);
        } else {
            model.series.ok.inc_by(calls.len() as u64);
            model.series.batch_size.observe(calls.len() as f64);
            model.series.compute_seconds.observe(Duration::from_nanos(frame.number).as_secs_f64());
            if first.restores && model.changes.lost_to.is_some() {
                self.restored(id, first.entry.share);
            }
        }
        self.is_quick =
            self.may_spin && calls.len() == 1 && self.now - first.arrived < QUICK && self.is_drained();
        for Call { entry, .. } in calls {
            let reply =
                Frame { flags: self.spin(), entries: vec![entry], ..Frame::new(Kind::Reply, 0, frame.tail) };
            self.effects.push_back(Effect::ToCaller(entry.caller, reply.encode()));
            self.end_call(entry.caller);
        }
    }

    pub(super) fn failed(&mut self, id: ModelId, frame: &Frame, failure: &Failure) {
        let calls = self.take_answered(id, frame);
        self.fail_calls(id, calls, failure);
    }

    pub(super) fn again(&mut self, frame: &Frame) {
        self.take_in_flight(frame).into_iter().rev().for_each(|call| self.put_back(call));
    }

    /// Puts a call that was in flight at the head of the queue of the model that its share now has.
    pub(super) fn put_back(&mut self, call: Call) {
        let caller = call.entry.caller;
        let share = self.shares.get(&call.entry.share).filter(|_| self.is_open(caller));
        let Some((id, model)) =
            share.and_then(|share| Some((share.model, self.models.get_mut(&share.model)?)))
        else {
            return self.end_call(caller);
        };
        match model.prepare(call.restores, self.now) {
            Ok(()) => model.with_queue(|queue| queue.put_back(call)),
            Err(failure) => self.fail_calls(id, vec![call], &failure),
        }
    }

    /// Passes a model's question on to the caller whose call it is running.
    pub(super) fn ask(&mut self, id: ModelId, frame: &Frame) {
        self.effects.push_back(if self.is_open(frame.number) {
            Effect::ToCaller(frame.number, frame.encode())
        } else {
            Effect::ToModel(id, Frame::new(Kind::Answer, frame.number, &[]).encode(), None)
        });
    }

    /// Passes a caller's answer on. One that comes after the call has ended is dropped.
    pub(super) fn pass_answer(&mut self, caller: Caller, tail: &[u8]) {
        if let Some((id, _)) = self.in_flight.get(&caller) {
            self.effects.push_back(Effect::ToModel(
                *id,
                Frame::new(Kind::Answer, caller, tail).encode(),
                None,
            ));
        }
    }

    pub(super) fn fail_calls(&mut self, id: ModelId, calls: Vec<Call>, failure: &Failure) {
        for call in calls {
            self.models.get(&id).inspect(|model| model.series.error.inc());
            self.fail(call.entry.caller, failure);
            self.end_call(call.entry.caller);
        }
    }

    /// Lets go of a closed connection's segment, once the executor has finished with it.
    pub(super) fn forget_if_gone(&mut self, caller: Caller) {
        if self.is_open(caller) || self.in_flight.contains_key(&caller) {
            return;
        }
        for id in self.connections.remove(&caller).map(|connection| connection.attached).unwrap_or_default() {
            self.effects.push_back(Effect::ToModel(id, Frame::new(Kind::Detach, caller, &[]).encode(), None));
        }
    }

    fn is_open(&self, caller: Caller) -> bool {
        self.connections.get(&caller).is_some_and(|connection| connection.closed.is_none())
    }

    fn take_in_flight(&mut self, frame: &Frame) -> Vec<Call> {
        frame.entries.iter().filter_map(|entry| Some(self.in_flight.remove(&entry.caller)?.1)).collect()
    }

    /// Counts their waits only now, so that a call which was handed back counts once.
    fn take_answered(&mut self, id: ModelId, frame: &Frame) -> Vec<Call> {
        let calls = self.take_in_flight(frame);
        if let Some(model) = self.models.get(&id) {
            calls.iter().for_each(|call| model.series.queue_seconds.observe(call.waited.as_secs_f64()));
        }
        calls
    }

    fn end_call(&mut self, caller: Caller) {
        self.connections.entry(caller).and_modify(|connection| connection.calling = false);
        self.forget_if_gone(caller);
    }

    fn spin(&self) -> u16 {
        if self.is_quick { SPIN } else { 0 }
    }
}
