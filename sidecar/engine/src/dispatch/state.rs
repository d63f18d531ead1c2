//! What calls have changed in a model. It outlives the executor, or the model says that it was lost.

use std::fs::File;
use std::sync::Arc;

/// The files are the executor's, and only it reads them.
#[derive(Default)]
pub struct Changes {
    /// Oldest first, each with its number.
    pub saved: Vec<(u64, Arc<File>)>,
    /// The executor has answered calls that may have changed more than the files hold.
    pub is_unsaved: bool,
    /// The model is known to differ from its source.
    pub is_changed: bool,
    /// What lost its state. It then takes no call until it is given weights.
    pub lost_to: Option<&'static str>,
}

impl Changes {
    pub fn save(&mut self, numbers: &[u64], file: Option<File>) {
        let new = numbers.last().copied().zip(file.map(Arc::new));
        let kept = if new.is_some() { &numbers[..numbers.len() - 1] } else { numbers };
        self.saved.retain(|(number, _)| kept.contains(number));
        self.saved.extend(new);
        // A frame arrives without its file when this process has no descriptor left.
        self.is_unsaved = self.saved.len() < numbers.len();
    }

    pub fn lose(&mut self, cause: &'static str) {
        *self = Self { lost_to: Some(cause), is_changed: true, ..Self::default() };
    }

    /// Whether loading it from its source alone could take something back.
    pub fn matter(&self) -> bool {
        self.is_changed || self.is_unsaved
    }
}
