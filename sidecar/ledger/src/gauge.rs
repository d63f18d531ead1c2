//! Asking the sidecar what is really free on the cards, which a parked process cannot ask the driver.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use gpuslice_api::{Bytes, MAX_CARDS};

use crate::{Ledger, now, sys};

/// How long an answer is awaited. NVML can be held up by another process's restore.
const PATIENCE: Duration = Duration::from_secs(1);

impl Ledger {
    /// A fresh reading for each card of the grant. If no sidecar answers, `stand_in` may publish one. A card
    /// that could not be read has all the room there is.
    pub fn ask_free_on_cards(self, stand_in: impl FnOnce()) -> Option<[Bytes; MAX_CARDS]> {
        let (control, asked) = (&self.0.control, now());
        let answer = || {
            (control.gauged.get() >= asked).then(|| control.free_on_cards.each_ref().map(|free| free.get()))
        };
        sys::ring(&control.gauge_asked);
        while self.sidecar_is_up() && now() < asked + PATIENCE {
            let heard = control.gauge_answered.load(SeqCst);
            if let Some(free) = answer() {
                return Some(free);
            }
            sys::listen(&control.gauge_answered, heard, PATIENCE / 10);
        }
        stand_in();
        answer()
    }

    /// Publishes a reading. `read` takes a card's index.
    pub fn publish_free_on_cards(self, mut read: impl FnMut(usize) -> Option<Bytes>) {
        let (control, began) = (&self.0.control, now());
        for (card, free) in control.free_on_cards.iter().enumerate() {
            free.set(read(card).unwrap_or(Bytes::new(u64::MAX)));
        }
        control.gauged.set(began);
        sys::ring(&control.gauge_answered);
    }

    /// Waits up to `timeout` for a question after the one numbered `last`, and answers it with `read`.
    /// Returns the question's number.
    pub fn answer_free_on_cards(
        self,
        last: u32,
        timeout: Duration,
        read: impl FnMut(usize) -> Option<Bytes>,
    ) -> u32 {
        let control = &self.0.control;
        sys::listen(&control.gauge_asked, last, timeout);
        let question = control.gauge_asked.load(SeqCst);
        if question != last {
            self.publish_free_on_cards(read);
        }
        question
    }
}
