//! What the engine keeps of one model: its calls, and enough to load it again in a new executor.

use std::fs::File;
use std::sync::Arc;
use std::time::{Duration, Instant};

use gpuslice_api::ModelOptions;

use super::state::Changes;
use crate::messages::{Code, Facts, Failure};
use crate::metrics::Series;
use crate::queue::{Call, Queue};
use crate::status::ModelStatus;

/// A failed load is tried again after this long, and twice as long each time up to the most.
const FIRST_RETRY: Duration = Duration::from_millis(500);
const LONGEST_RETRY: Duration = Duration::from_secs(15);
/// A suspect whose load hangs keeps the other suspects waiting only this long.
const LONGEST_TRIAL: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub enum Source {
    Function(String),
    Snapshot { file: Arc<File>, digest: String },
}

pub enum State {
    /// Nobody has asked for it yet.
    Unloaded,
    /// It is loaded as soon as there is an executor.
    Wanted,
    Loading {
        since: Instant,
    },
    Ready {
        has_room: bool,
    },
    /// It is loaded again for a request that comes after `retry`, or even with none if `by_itself`.
    Failed {
        failure: Failure,
        retry: Instant,
        by_itself: bool,
    },
}

pub struct Model {
    pub name: String,
    /// The name that was chosen for it. Others may ask for it by that, for as long as it has it.
    pub chosen_name: Option<String>,
    pub source: Source,
    pub options: ModelOptions,
    pub state: State,
    pub queue: Queue,
    pub changes: Changes,
    pub failed_loads: u32,
    /// An executor has ended while it was loading this, and doing other things too.
    pub is_suspect: bool,
    pub facts: Facts,
    pub series: Series,
}

impl Model {
    pub fn new(
        name: String,
        chosen_name: Option<String>,
        source: Source,
        options: ModelOptions,
        series: Series,
    ) -> Self {
        Self {
            name,
            chosen_name,
            source,
            options,
            state: State::Wanted,
            queue: Queue::default(),
            changes: Changes::default(),
            failed_loads: 0,
            is_suspect: false,
            facts: Facts::default(),
            series,
        }
    }

    pub fn is_declared(&self) -> bool {
        matches!(self.source, Source::Function(_))
    }

    pub fn is_public(&self) -> bool {
        self.chosen_name.as_ref() == Some(&self.name)
    }

    pub fn is_loaded(&self) -> bool {
        matches!(self.state, State::Ready { .. })
    }

    /// Whether other suspects wait for its load, so that a second crash is known to be its own.
    pub fn is_on_trial(&self, now: Instant) -> bool {
        self.is_suspect && matches!(self.state, State::Loading { since } if now - since < LONGEST_TRIAL)
    }

    pub fn has_a_timer(&self) -> bool {
        !self.is_declared() || matches!(self.state, State::Failed { by_itself: true, .. })
    }

    /// Has it loaded if it is not, unless that has just failed.
    pub fn request_load(&mut self, now: Instant) -> Result<(), Failure> {
        match &self.state {
            State::Failed { failure, retry, .. } if now < *retry => return Err(failure.clone()),
            State::Unloaded | State::Failed { .. } => self.state = State::Wanted,
            State::Wanted | State::Loading { .. } | State::Ready { .. } => {}
        }
        Ok(())
    }

    /// Why it takes no calls but those that load weights.
    pub fn loss(&self) -> Option<Failure> {
        let (name, cause) = (&self.name, self.changes.lost_to?);
        Some(Code::Unavailable.with(format!(
            "the changes that calls had made to {name} were lost when {cause}; call load_state_dict again, or share it again"
        )))
    }

    /// Whether it takes one more call.
    pub fn admit(&mut self, restores: bool, now: Instant) -> Result<(), Failure> {
        let (name, limit) = (&self.name, self.options.max_queue);
        if self.queue.len() >= limit as usize {
            return Err(Code::Full.with(format!(
                "the queue of {name} is full, with {limit} calls; try again, or raise max-queue"
            )));
        }
        self.prepare(restores, now)
    }

    /// Has it loaded for a call, unless that call could not run.
    pub fn prepare(&mut self, restores: bool, now: Instant) -> Result<(), Failure> {
        match self.loss() {
            Some(loss) if !restores => Err(loss),
            _ => self.request_load(now),
        }
    }

    /// Every change to the queue goes through here, so that the gauge follows it.
    pub fn with_queue<T>(&mut self, change: impl FnOnce(&mut Queue) -> T) -> T {
        let result = change(&mut self.queue);
        self.series.queued.set(self.queue.len() as i64);
        result
    }

    pub fn take_queued(&mut self, unwanted: impl FnMut(&Call) -> bool) -> Vec<Call> {
        self.with_queue(|queue| queue.take_if(unwanted))
    }

    pub fn fail(&mut self, failure: Failure, now: Instant, by_itself: bool) {
        let pause = FIRST_RETRY.saturating_mul(2u32.saturating_pow(self.failed_loads)).min(LONGEST_RETRY);
        self.failed_loads += 1;
        self.state = State::Failed { failure, retry: now + pause, by_itself };
    }

    pub fn status(&self, holders: usize) -> ModelStatus {
        let (state, mut facts) = match &self.state {
            State::Unloaded => ("unloaded", Facts::default()),
            State::Wanted | State::Loading { .. } => ("loading", Facts::default()),
            State::Ready { .. } => ("ready", self.facts.clone()),
            State::Failed { failure, .. } => {
                let cause = failure.message.lines().next().unwrap_or_default();
                ("failed", Facts { notes: vec![format!("did not load: {cause}")], ..Facts::default() })
            }
        };
        facts.notes.extend(self.loss().map(|loss| format!("takes no calls: {}", loss.message)));
        ModelStatus {
            name: self.name.clone(),
            state: state.into(),
            holders,
            queued: self.queue.len(),
            requests: self.series.ok.get(),
            steady: self.series.steady.get(),
            batches: self.series.batch_size.get_sample_count(),
            facts,
        }
    }
}
