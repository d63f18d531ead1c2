//! Counting a refusal, and saying why it came.

use std::cmp::Reverse;
use std::fmt::Write;
use std::sync::Mutex;
use std::time::Duration;

use gpuslice_api::Bytes;
use gpuslice_ledger::now;

use super::Accounting;
use super::books::CardIndex;
use super::cards::Card;
use crate::driver::cuda::Device;
use crate::os::{self, lock};

/// The least time between two refusal messages of one process.
const QUIET: Duration = Duration::from_secs(5);
/// How many holders a refusal names.
const NAMED: usize = 4;
/// A caller that backs off asks again well within this time.
pub const BACK_OFF: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Refusals {
    told: Mutex<Option<Duration>>,
    /// One that is no failure if its caller goes on to get less.
    doubtful: Mutex<Option<Refusal>>,
}

struct Refusal {
    card: CardIndex,
    device: Device,
    bytes: Bytes,
    /// What kept it from borrowing, or from having what the pod had lent.
    cause: Option<&'static str>,
    /// When it came, and the process's charge then.
    at: Duration,
    charge: Bytes,
}

impl Refusals {
    /// The caller is asking again, and will get an answer of its own.
    pub fn withdraw(&self) {
        lock(&self.doubtful).take();
    }
}

impl Accounting {
    pub(super) fn refuse(&self, card: &Card, bytes: Bytes, backs_off: bool, cause: Option<&'static str>) {
        let charge = self.books().charge(card.index);
        let refusal = Refusal { card: card.index, device: card.device, bytes, cause, at: now(), charge };
        if backs_off { *lock(&self.refusals.doubtful) = Some(refusal) } else { self.report(refusal) }
    }

    /// Reports a refusal that has stood for `age`, with no smaller allocation after it.
    pub fn confirm_refusal(&self, age: Duration) {
        let stood = lock(&self.refusals.doubtful).take_if(|refusal| now() >= refusal.at + age);
        if let Some(refusal) = stood.filter(|refusal| self.books().charge(refusal.card) <= refusal.charge) {
            self.report(refusal);
        }
    }

    fn report(&self, Refusal { card, device, bytes, cause, .. }: Refusal) {
        self.pod.ledger.record_refused(bytes);
        self.pod.ledger.count_refusal();
        {
            let mut told = lock(&self.refusals.told);
            if told.is_some_and(|then| now().saturating_sub(then) < QUIET) {
                return;
            }
            *told = Some(now());
        }
        let mut holders = self.pod.ledger.snapshot(card + 1).processes;
        holders.retain(|holder| !holder.on(card).total.is_zero());
        // A sort would add 5 KiB to the library.
        let largest = || {
            let (at, _) =
                holders.iter().enumerate().min_by_key(|(_, holder)| Reverse(holder.on(card).total))?;
            Some(holders.remove(at))
        };
        let named: Vec<_> = std::iter::from_fn(largest).take(NAMED).collect();
        let rest = holders;
        let mut text = String::new();
        for holder in named {
            let who = if holder.slot == self.slot.index() { "this process" } else { &holder.command };
            let _ = write!(text, "; {who} (pid {}) holds {}", holder.pid, holder.on(card).total);
        }
        if !rest.is_empty() {
            let _ = write!(
                text,
                "; {} others hold {}",
                rest.len(),
                rest.iter().map(|holder| holder.on(card).total).sum::<Bytes>()
            );
        }
        let bounds = self.pod.limits.bounds(card);
        let (name, most) = match cause {
            None if bounds.limit > bounds.memory => ("limit", bounds.limit),
            _ => ("budget", bounds.memory),
        };
        text.extend(cause.into_iter().flat_map(|cause| ["; ", cause]));
        os::say(format_args!(
            "out of memory: {bytes} more does not fit the {name} of {most} on device {}{text}",
            device.0
        ));
    }
}
