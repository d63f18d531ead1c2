//! The executor's life.

use std::cmp::Reverse;
use std::time::Duration;

use super::model::State;
use super::{Dispatcher, Effect, Executor};
use crate::executor::DEFAULT_PYTHON;
use crate::messages::{Caller, Code, Failure, ModelId};
use crate::queue::Call;

/// A model is taken to hang once it has worked this long only for callers that have given up.
const ABANDONED: Duration = Duration::from_secs(30);

/// What the executor said when a kernel spoiled its context.
pub struct Spoiled {
    /// The model that noticed first.
    model: ModelId,
    failure: Failure,
    begun: Vec<Caller>,
    has_slots: bool,
}

impl Dispatcher {
    /// Returns whether there is an executor that takes orders.
    pub(super) fn start_executor(&mut self) -> bool {
        if self.executor == Executor::Stopped {
            let python =
                self.python.as_ref().map_or(DEFAULT_PYTHON.into(), |python| python.executable.clone());
            self.effects.push_back(Effect::StartExecutor(python));
            self.executor = Executor::Running;
        }
        self.executor == Executor::Running
    }

    pub(super) fn end_executor(&mut self) {
        if self.executor == Executor::Running {
            self.executor = Executor::Ending;
            self.effects.push_back(Effect::EndExecutor);
        }
    }

    /// A thread that hangs cannot be ended, so the whole executor is. One that waits for card memory does not hang.
    pub fn end_a_hang(&mut self, has_waited: impl FnOnce() -> bool) {
        let closed = |caller| self.connections.get(caller).and_then(|connection| connection.closed);
        if self.in_flight.keys().any(|caller| closed(caller).is_some()) && has_waited() {
            self.waited = self.now;
        }
        let is_abandoned =
            |caller| closed(caller).is_some_and(|closed| self.now - closed.max(self.waited) >= ABANDONED);
        let hangs = |id: &ModelId| {
            self.in_flight.iter().all(|(caller, (model, _))| model != id || is_abandoned(caller))
        };
        if self.in_flight.iter().any(|(caller, (id, _))| is_abandoned(caller) && hangs(id)) {
            self.end_executor();
        }
    }

    pub(super) fn spoiled(&mut self, model: ModelId, failure: Failure, begun: Vec<Caller>, has_slots: bool) {
        self.spoiled
            .get_or_insert(Spoiled { model, failure, begun: Vec::new(), has_slots })
            .begun
            .extend(begun);
        self.end_executor();
    }

    /// Calls in flight fail, and those in the queue wait for the next executor.
    ///
    /// A spoiled context is one call's fault. If several were in flight, those whose model's code had not begun
    /// run again, each by itself.
    pub fn executor_ended(&mut self, how: &str) {
        self.executor = Executor::Stopped;
        // Nothing that was meant for it may reach the next one.
        self.effects.retain(|effect| {
            !matches!(effect, Effect::EndExecutor | Effect::OpenModel(_) | Effect::ToModel(..))
        });
        self.metrics.restarts.inc();
        self.connections.values_mut().for_each(|connection| connection.attached.clear());
        let failure =
            Code::Unavailable.with(format!("the engine's executor ended during this request ({how})"));
        let (spoiled, mut calls): (_, Vec<_>) = (self.spoiled.take(), self.in_flight.drain().collect());
        // Each goes back to the head of its queue, so the oldest goes last.
        calls.sort_by_key(|(caller, (_, call))| Reverse((call.arrived, *caller)));
        let loads = self.models.values().filter(|model| matches!(model.state, State::Loading { .. })).count();
        let count = calls.len() + usize::from(spoiled.as_ref().is_some_and(|spoiled| spoiled.has_slots));
        let (several_calls, several_things) = (count > 1, count + loads > 1);
        for (caller, (id, call)) in calls {
            match &spoiled {
                Some(spoiled) if several_calls && !call.suspect && !spoiled.begun.contains(&caller) => {
                    self.put_back(Call { suspect: true, ..call });
                }
                Some(spoiled) if spoiled.model == id => self.fail_calls(id, vec![call], &spoiled.failure),
                _ => self.fail_calls(id, vec![call], &failure),
            }
        }
        for id in self.models.keys().copied().collect::<Vec<_>>() {
            let Some(model) = self.models.get_mut(&id) else { continue };
            let is_unsaved = model.changes.is_unsaved;
            match model.state {
                State::Loading { .. } if several_things && !model.is_suspect => {
                    (model.state, model.is_suspect) = (State::Wanted, true);
                }
                State::Loading { .. } => self.load_failed(id, &failure, false),
                State::Ready { .. } => model.state = State::Wanted,
                State::Unloaded | State::Wanted | State::Failed { .. } => {}
            }
            if is_unsaved {
                self.lose_changes(id, "the executor restarted");
            }
        }
        if self.models.values().all(|model| matches!(model.state, State::Failed { .. } | State::Unloaded)) {
            // The interpreter may be at fault, and the next caller may have a better one.
            self.python = None;
        }
    }
}
