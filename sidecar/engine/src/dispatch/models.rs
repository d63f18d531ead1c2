//! A model, from loading to release.

use std::fs::File;

use gpuslice_api::ModelOptions;

use super::model::{Model, Source, State};
use super::state::Changes;
use super::{Dispatcher, Effect};
use crate::frame::Kind;
use crate::messages::{Failure, ModelId, Order, Report, ShareId, json_frame};

impl Dispatcher {
    /// It is called `stem`, with a number after it if that is taken.
    pub(super) fn add_model(
        &mut self,
        stem: &str,
        chosen_name: Option<String>,
        source: Source,
        options: ModelOptions,
    ) -> (ModelId, &mut Model) {
        self.last_model += 1;
        let name = self.free_name(stem);
        let series = self.metrics.add(&name);
        let model = Model::new(name, chosen_name, source, options, series);
        (self.last_model, self.models.entry(self.last_model).or_insert(model))
    }

    pub(super) fn remove_model(&mut self, id: ModelId) {
        let Some(model) = self.models.remove(&id) else { return };
        self.metrics.remove(&model.name);
        self.effects.push_back(Effect::CloseModel(id));
    }

    /// Gives a model the name that was chosen for it. The model that had it stays, under another.
    pub(super) fn claim_name(&mut self, id: ModelId) {
        let wanting = self.models.get(&id).filter(|model| !model.is_public());
        let Some(name) = wanting.and_then(|model| model.chosen_name.clone()) else { return };
        if let Some((&other, _)) = self.models.iter().find(|(_, model)| model.name == name) {
            self.rename(other, self.free_name(&name));
        }
        self.rename(id, name);
    }

    fn free_name(&self, stem: &str) -> String {
        let mut names = [stem.into()].into_iter().chain((2..).map(|number| format!("{stem}-{number}")));
        names.find(|name| self.models.values().all(|model| model.name != *name)).unwrap_or_default()
    }

    fn rename(&mut self, id: ModelId, name: String) {
        let Some(model) = self.models.get_mut(&id) else { return };
        self.metrics.remove(&model.name);
        (model.series, model.name) = (self.metrics.add(&name), name);
        model.with_queue(|_| ());
    }

    /// Begins every load that is wanted, though of suspects one at a time. The executor decides which go first.
    pub(super) fn advance_models(&mut self) {
        self.release_the_unheld();
        let mut wanted = Vec::new();
        for (id, model) in &mut self.models {
            if let State::Failed { by_itself: true, .. } = model.state {
                let _ = model.request_load(self.now);
            }
            wanted.extend(matches!(model.state, State::Wanted).then_some(*id));
        }
        if !wanted.is_empty() && self.start_executor() {
            wanted.into_iter().for_each(|id| self.load(id));
        }
    }

    fn load(&mut self, id: ModelId) {
        let is_trying = self.models.values().any(|model| model.is_on_trial(self.now));
        let Some(model) = self.models.get_mut(&id) else { return };
        if model.is_suspect && is_trying {
            return;
        }
        model.state = State::Loading { since: self.now };
        let (function, file) = match &model.source {
            Source::Function(function) => (Some(function.as_str()), None),
            Source::Snapshot { file, .. } => (None, Some(file.clone())),
        };
        let path = self.python.as_ref().map_or(&[][..], |python| &python.path);
        let saved = model
            .changes
            .saved
            .iter()
            .map(|(number, file)| (Order::Saved { number: *number }, Some(file.clone())));
        let load = Order::Load { name: &model.name, function, options: &model.options, path };
        self.effects.push_back(Effect::OpenModel(id));
        for (order, file) in saved.chain([(load, file)]) {
            self.effects.push_back(Effect::ToModel(id, json_frame(Kind::Control, &order), file));
        }
    }

    pub(super) fn note(&mut self, id: ModelId, report: Report, file: Option<File>) {
        let Some(model) = self.models.get_mut(&id) else { return };
        match report {
            Report::Loaded { failure: None } => {
                (model.state, model.failed_loads, model.is_suspect) =
                    (State::Ready { has_room: true }, 0, false);
                self.answer_sharers(id);
            }
            Report::Loaded { failure: Some(failure) } => self.load_failed(id, &failure, true),
            Report::Unrestorable => {
                model.state = State::Wanted;
                self.effects.push_back(Effect::CloseModel(id));
                self.lose_changes(id, "the executor restarted, and they did not fit the model that it built");
            }
            Report::Facts { facts } => model.facts = facts,
            Report::Changed { by } => {
                self.update_changes(id, |changes| changes.is_changed = true);
                self.separate(id, by);
            }
            Report::Unsaved => self.update_changes(id, |changes| changes.is_unsaved = true),
            Report::Saved { numbers } => self.update_changes(id, |changes| changes.save(&numbers, file)),
            Report::Spoiled { failure, begun, has_slots } => self.spoiled(id, failure, begun, has_slots),
            Report::Steady { tallies } => tallies.iter().for_each(|tally| model.series.count_steady(tally)),
        }
    }

    /// Calls that wait would run on the state of before, so they fail too.
    pub(super) fn lose_changes(&mut self, id: ModelId, cause: &'static str) {
        self.update_changes(id, |changes| changes.lose(cause));
        let Some((loss, model)) = self.models.get_mut(&id).and_then(|model| Some((model.loss()?, model)))
        else {
            return;
        };
        let calls = model.take_queued(|call| !call.restores);
        self.fail_calls(id, calls, &loss);
    }

    /// A model that had lost its state has weights again, but only for the share that gave them.
    pub(super) fn restored(&mut self, id: ModelId, share: ShareId) {
        self.separate(id, share);
        self.update_changes(id, |changes| changes.lost_to = None);
    }

    fn update_changes(&mut self, id: ModelId, update: impl FnOnce(&mut Changes)) {
        let Some(model) = self.models.get_mut(&id) else { return };
        let mattered = model.changes.matter();
        update(&mut model.changes);
        if model.is_declared() && model.changes.matter() != mattered {
            self.effects.push_back(Effect::MarkChanged(model.name.clone(), !mattered));
        }
    }

    /// A declared model may only lack files that are still being fetched, so if trying is `harmless` it
    /// is tried again unasked.
    pub(super) fn load_failed(&mut self, id: ModelId, failure: &Failure, harmless: bool) {
        let Some(model) = self.models.get_mut(&id) else { return };
        model.fail(failure.clone(), self.now, harmless && model.is_declared());
        let calls = model.take_queued(|_| true);
        self.effects.push_back(Effect::CloseModel(id));
        self.fail_calls(id, calls, failure);
        for (share, sharer) in self.take_sharers(id) {
            self.fail(sharer, failure);
            self.shares.remove(&share);
            self.has_unheld = true;
        }
    }
}
