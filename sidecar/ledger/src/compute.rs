//! A pod's time on its cards. It is measured only while priorities or weights decide who computes.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::layout::{Time, micros};
use crate::{Ledger, now};

/// Each process says so several times in this time, for as long as it lasts.
const SHARING: Duration = Duration::from_secs(1);

/// What a pod's processes have measured.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Compute {
    /// Whether priorities or weights decide just now. Otherwise the driver's time slices do.
    pub in_force: bool,
    /// Its time on its cards. Time in which several pods had work there is divided among them.
    pub on_card: Duration,
    /// How long it had a launch held.
    pub held: Duration,
    /// Its longest kernel, graph or copy lately, if it waits for others.
    pub longest: Duration,
    /// The same of the pods of a lower priority. Once begun, that is in this pod's way.
    pub longest_below: Duration,
}

impl Ledger {
    /// Adds to the time on a card and to the time held.
    pub fn count_compute(self, on_card: Duration, held: Duration) {
        for (total, span) in [(&self.0.control.on_card, on_card), (&self.0.control.held, held)] {
            total.0.fetch_add(micros(span), Relaxed);
        }
    }

    /// Says that priorities or weights are in force on a card, with the pod's `longest` and `longest_below` there.
    pub fn record_sharing(self, card: usize, lengths: [Duration; 2]) {
        if let Some([at, own, below]) = self.0.control.sharing.get(card) {
            [at, own, below]
                .into_iter()
                .zip([now(), lengths[0], lengths[1]])
                .for_each(|(cell, time)| cell.set(time));
        }
    }

    pub(crate) fn compute(self) -> Compute {
        let control = &self.0.control;
        let is_fresh = |[at, ..]: &&[Time; 3]| !at.get().is_zero() && now().abs_diff(at.get()) < SHARING;
        let shared = || control.sharing.iter().filter(is_fresh);
        Compute {
            in_force: shared().next().is_some(),
            on_card: control.on_card.get(),
            held: control.held.get(),
            longest: shared().map(|[_, own, _]| own.get()).max().unwrap_or_default(),
            longest_below: shared().map(|[.., below]| below.get()).max().unwrap_or_default(),
        }
    }
}
