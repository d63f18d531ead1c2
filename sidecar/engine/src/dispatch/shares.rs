//! Who holds which model. Each `share` gets a model of its own as far as it can tell: equal snapshots use one copy
//! only until a call of one of them changes it.

use std::fs::File;
use std::sync::Arc;
use std::time::{Duration, Instant};

use gpuslice_api::{DeclaredModel, MAX_MODELS, check_model_name};

use super::Dispatcher;
use super::model::{Source, State};
use crate::messages::{Caller, Code, Failure, Held, ModelId, Python, ShareId, Sharing};

/// How long a share outlives its last holder after a proxy was pickled.
const KEEP_ALIVE: Duration = Duration::from_secs(30);

pub struct Share {
    pub model: ModelId,
    pub holders: usize,
    /// The caller that waits for its first load.
    pub sharer: Option<Caller>,
    /// Until then, a holder may be on its way in a pickle.
    kept_until: Option<Instant>,
}

impl Dispatcher {
    /// With `eager` it is loaded now, and otherwise at its first use. It `was_changed` under an earlier sidecar.
    pub fn declare(&mut self, declared: DeclaredModel, eager: bool, was_changed: bool) {
        let DeclaredModel { name, function, options } = declared;
        let (id, model) = self.add_model(&name, Some(name.clone()), Source::Function(function), options);
        if was_changed {
            model.changes.lose("the sidecar restarted");
        }
        if !eager {
            model.state = State::Unloaded;
        }
        self.add_share(id, None);
    }

    pub(super) fn share(&mut self, caller: Caller, sharing: Sharing, file: File) -> Result<(), Failure> {
        let Sharing { name, class, options, python, digest } = sharing;
        let stem = name.clone().unwrap_or(class);
        options
            .check()
            .and_then(|()| check_model_name(&stem))
            .map_err(|problem| Code::Invalid.with(problem))?;
        if self.models.values().any(|model| model.is_declared() && model.chosen_name == name) {
            return Err(Code::Invalid.with(format!("the engine already has a declared model named {stem}")));
        }
        self.release_the_unheld();
        let equal = self.models.iter().find(|(_, model)| {
            matches!(&model.source, Source::Snapshot { digest: theirs, .. } if *theirs == digest)
                && (&model.chosen_name, &model.options) == (&name, &options)
                && !model.changes.is_changed
                && !matches!(model.state, State::Failed { .. })
        });
        let (id, is_loaded) = match equal {
            Some((id, model)) => (*id, model.is_loaded()),
            None if self.models.len() >= MAX_MODELS => {
                let full = format!("the engine has {MAX_MODELS} models, its limit; drop a proxy of one");
                return Err(Code::Full.with(full));
            }
            None => (
                self.add_model(&stem, name, Source::Snapshot { file: Arc::new(file), digest }, options).0,
                false,
            ),
        };
        self.python.get_or_insert(python);
        let share = self.add_share(id, Some(caller));
        self.take_hold(caller, share)?;
        if is_loaded {
            self.answer_sharers(id);
        }
        Ok(())
    }

    pub(super) fn hold(
        &mut self,
        caller: Caller,
        id: Option<ShareId>,
        name: &str,
        python: Python,
    ) -> Result<(), Failure> {
        let id = id.map_or_else(|| self.named(name), Ok)?;
        self.take_hold(caller, id)?;
        self.python.get_or_insert(python);
        self.describe(caller, id);
        Ok(())
    }

    pub(super) fn find(&mut self, caller: Caller, name: &str) -> Result<(), Failure> {
        self.describe(caller, self.named(name)?);
        Ok(())
    }

    pub(super) fn keep_alive(&mut self, caller: Caller) {
        let held =
            self.connections.get(&caller).and_then(|connection| self.shares.get_mut(&connection.holds?));
        if let Some(share) = held {
            share.kept_until = Some(self.now + KEEP_ALIVE);
        }
    }

    pub(super) fn let_go(&mut self, id: ShareId) {
        self.shares.entry(id).and_modify(|share| share.holders -= 1);
        self.has_unheld = true;
    }

    pub(super) fn shared(&mut self, id: ShareId) -> Result<&mut Share, Failure> {
        self.shares.get_mut(&id).ok_or_else(|| {
            Code::Unknown.with("the model has left the engine: its last holder went, or the sidecar restarted; share it again")
        })
    }

    /// Oldest first.
    pub(super) fn shares_of(&self, model: ModelId) -> impl Iterator<Item = (ShareId, &Share)> {
        self.shares.iter().filter(move |(_, share)| share.model == model).map(|(id, share)| (*id, share))
    }

    /// The model has loaded. The latest to be shared under a name has that name.
    pub(super) fn answer_sharers(&mut self, model: ModelId) {
        for (share, sharer) in self.take_sharers(model) {
            self.claim_name(model);
            self.describe(sharer, share);
        }
    }

    pub(super) fn take_sharers(&mut self, model: ModelId) -> Vec<(ShareId, Caller)> {
        let of_model = self.shares.iter_mut().filter(|(_, share)| share.model == model);
        of_model.filter_map(|(id, share)| Some((*id, share.sharer.take()?))).collect()
    }

    /// The changed copy stays with the share that changed it, and the others get the snapshot again. A name means
    /// the oldest share, and goes where that goes.
    pub(super) fn separate(&mut self, id: ModelId, changer: ShareId) {
        let oldest = self.shares_of(id).next().map(|(share, _)| share);
        let others: Vec<_> =
            self.shares_of(id).map(|(share, _)| share).filter(|share| *share != changer).collect();
        let Some(model) = self.models.get_mut(&id).filter(|model| !model.is_declared() && !others.is_empty())
        else {
            return;
        };
        let calls = model.take_queued(|call| call.entry.share != changer);
        let takes_name = model.is_public() && oldest != Some(changer);
        let (stem, chosen) = (model.name.clone(), model.chosen_name.clone());
        let (source, options) = (model.source.clone(), model.options.clone());
        let lost_to = model.changes.lost_to;
        let (copy, model) = self.add_model(&stem, chosen, source, options);
        // The changes that were lost may have been theirs.
        if let Some(cause) = lost_to {
            model.changes.lose(cause);
        }
        model.with_queue(|queue| calls.into_iter().for_each(|call| queue.push(call)));
        for share in others {
            self.shares.entry(share).and_modify(|share| share.model = copy);
        }
        if takes_name {
            self.claim_name(copy);
        }
        self.has_unheld = true;
    }

    /// Drops the shares that nobody holds or calls, and then the models that have no share.
    pub(super) fn release_the_unheld(&mut self) {
        if !std::mem::take(&mut self.has_unheld) {
            return;
        }
        let (models, in_flight) = (&self.models, &self.in_flight);
        self.shares.retain(|id, share| {
            let Some(model) = models.get(&share.model) else { return false };
            if share.holders > 0 || model.is_declared() {
                return true;
            }
            let mut calls = model.queue.iter().chain(in_flight.values().map(|(_, call)| call));
            let stays = share.kept_until.is_some_and(|until| until > self.now)
                || calls.any(|call| call.entry.share == *id);
            self.has_unheld |= stays;
            stays
        });
        let is_idle = |id: &ModelId| self.in_flight.values().all(|(model, _)| model != id);
        let unshared = self.models.keys().copied().filter(|id| self.shares_of(*id).next().is_none());
        let (idle, busy): (Vec<_>, Vec<_>) = unshared.partition(is_idle);
        self.has_unheld |= !busy.is_empty();
        idle.into_iter().for_each(|id| self.remove_model(id));
    }

    fn add_share(&mut self, model: ModelId, sharer: Option<Caller>) -> ShareId {
        self.last_share += 1;
        self.shares.insert(self.last_share, Share { model, holders: 0, sharer, kept_until: None });
        self.last_share
    }

    fn named(&self, name: &str) -> Result<ShareId, Failure> {
        let public = || self.models.iter().filter(|(_, model)| model.is_public());
        let found =
            public().find(|(_, model)| model.name == name).and_then(|(id, _)| self.shares_of(*id).next());
        found.map(|(share, _)| share).ok_or_else(|| {
            let known: Vec<&str> = public().map(|(_, model)| model.name.as_str()).collect();
            let known = if known.is_empty() {
                "none; declare it in `models` or with --model".into()
            } else {
                known.join(", ")
            };
            Code::Unknown.with(format!("there is no model named {name:.100?}; the engine has {known}"))
        })
    }

    fn take_hold(&mut self, caller: Caller, id: ShareId) -> Result<(), Failure> {
        self.shared(id)?.holders += 1;
        if let Some(earlier) = self.connections.entry(caller).or_default().holds.replace(id) {
            self.let_go(earlier);
        }
        Ok(())
    }

    fn describe(&mut self, caller: Caller, id: ShareId) {
        let Some(model) = self.shares.get(&id).and_then(|share| self.models.get(&share.model)) else {
            return;
        };
        let held = Held {
            id,
            name: model.name.clone(),
            declared: model.is_declared(),
            ready: model.is_loaded() && model.changes.lost_to.is_none(),
            options: model.options.clone(),
        };
        self.answer(caller, &held);
    }
}
