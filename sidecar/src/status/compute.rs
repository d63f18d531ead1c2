//! A pod's time on its cards.

use std::time::Duration;

use gpuslice_api::{Priority, Terms};
use gpuslice_ledger::Compute;
use serde::Serialize;

#[derive(Serialize)]
pub struct ComputeReport {
    priority: Priority,
    weight: Option<u8>,
    in_force: bool,
    on_card_seconds: f64,
    held_seconds: f64,
    longest_seconds: f64,
    longest_below_seconds: f64,
}

impl ComputeReport {
    pub fn of(terms: Terms, compute: Compute) -> Self {
        Self {
            priority: terms.priority,
            weight: terms.compute_weight,
            in_force: compute.in_force,
            on_card_seconds: compute.on_card.as_secs_f64(),
            held_seconds: compute.held.as_secs_f64(),
            longest_seconds: compute.longest.as_secs_f64(),
            longest_below_seconds: compute.longest_below.as_secs_f64(),
        }
    }

    /// For people. There are none for a pod that priorities and weights have never touched.
    pub fn lines(&self) -> Vec<String> {
        let Self { priority, weight, in_force, on_card_seconds: on_card, held_seconds: held, .. } = self;
        if (*priority, *weight, *in_force, on_card + held) == (Priority::Normal, None, false, 0.0) {
            return Vec::new();
        }
        let weight = weight.map(|weight| format!(", compute-weight {weight}")).unwrap_or_default();
        let now = if *in_force { "" } else { "; the driver's time slices decide just now" };
        let time = format!(
            "priority {}{weight}: on the card {on_card:.1} s, held {held:.1} s{now}",
            priority.name()
        );
        let lengths = [
            (self.longest_seconds, "its longest kernel or graph", "which cannot be held once it has begun"),
            (
                self.longest_below_seconds,
                "the longest kernel or graph of a lower priority",
                "and can delay this pod's work by that",
            ),
        ];
        let known = lengths.into_iter().filter(|(seconds, ..)| *seconds > 0.0);
        let lengths =
            known.map(|(seconds, what, cost)| format!("{what} takes {:.2} ms, {cost}", seconds * 1e3));
        [time].into_iter().chain(lengths).collect()
    }

    /// The parts of the time that has `elapsed` since an earlier report.
    pub fn since(&self, before: &Self, elapsed: Duration) -> Option<String> {
        let percent = |now: f64, then: f64| 100.0 * (now - then) / elapsed.as_secs_f64().max(1e-3);
        let on_card = percent(self.on_card_seconds, before.on_card_seconds);
        let held = percent(self.held_seconds, before.held_seconds);
        self.in_force.then(|| format!("on the card {on_card:.0}%, held {held:.0}%"))
    }
}
