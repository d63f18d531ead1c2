//! Starting CUDA, and every kind of context.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::time::Duration;

use gpuslice_ledger::Kind;

use super::call::{Call, Pointer};
use super::shortcut;
use crate::accounting::books::ContextEntry;
use crate::accounting::{self, Accounting, Card, DEFAULT_STACK};
use crate::agent;
use crate::backing::{imports, moving, plain};
use crate::compute;
use crate::driver::cuda::{Context, Device, Handle};
use crate::driver::status::{Failure, Result};
use crate::gate;
use crate::os::{duty, lock};
use crate::residency::swap;

pub fn init(call: &Call) -> Result {
    static STARTED: AtomicBool = AtomicBool::new(false);
    let accounting = agent::attached()?;
    call.forward()?;
    if !STARTED.swap(true, Relaxed) {
        // Without it only the charge of an orphan's parent comes back too early, which the audit sees.
        let _ = accounting.slot.bequeath();
        duty::stand_down_at_exit();
        // SAFETY: the handler is a plain function of a library that is never unloaded.
        unsafe { libc::atexit(confirm_refusal) };
        shortcut::take();
    }
    Ok(())
}

/// A program that ends just after a refusal did not back off.
extern "C" fn confirm_refusal() {
    if let Some(accounting) = accounting::get() {
        accounting.confirm_refusal(Duration::ZERO);
    }
}

fn device_at(call: &Call, at: usize) -> Device {
    Device(call.word(at) as i32)
}

/// Every form of `cuCtxCreate`, whose device is argument `DEVICE`.
pub fn create<const DEVICE: usize>(call: &Call, out: Pointer<Context>) -> Result {
    let accounting = agent::attached()?;
    let card = accounting.cards.get(device_at(call, DEVICE))?;
    let _alone = lock(&card.contexts);
    add(accounting, card, false, || call.forward().map(|()| out.read().unwrap_or_default()))
}

/// `cuDevicePrimaryCtxRetain`, and `cuGreenCtxCreate`, which retains the primary context too.
pub fn retain_primary<const DEVICE: usize>(call: &Call) -> Result {
    let accounting = agent::attached()?;
    let card = accounting.cards.get(device_at(call, DEVICE))?;
    let _alone = lock(&card.contexts);
    if card.device.primary_is_active() && accounting.books().primary_on(card.index).is_some() {
        return call.forward();
    }
    settle_primary(accounting, card);
    add(accounting, card, true, || call.forward().and_then(|()| card.device.primary()))
}

fn add(
    accounting: &Accounting,
    card: &Card,
    primary: bool,
    make: impl FnOnce() -> Result<Context>,
) -> Result {
    // Reclaim must never cost memory, whatever a framework or a callback tries.
    if gate::on_our_thread() {
        return Err(Failure::NOT_PERMITTED);
    }
    let ledger = accounting.pod.ledger;
    let bytes = ledger.context_size(card.index).unwrap_or(card.bare_context());
    ledger.record_arrival(card.index, bytes);
    let reservation = accounting.reserve(card, bytes)?;
    accounting.want_nvml();
    let context = make()?;
    let (device, threads) = (card.device, card.threads);
    let first = reservation.commit(|books| {
        books.contexts.push(ContextEntry {
            context,
            card: card.index,
            device,
            primary,
            bytes,
            threads,
            stack: DEFAULT_STACK,
            attached: 0,
        });
        books.accounts.on(card.index, |account| account.add(Kind::Context, bytes));
        books.contexts_on(card.index).count() == 1
    });
    accounting.await_nvml();
    accounting.measure(card);
    if first && accounting.meter.is_trusted(card.index) {
        let measured = accounting.books().accounts.on(card.index, |account| account.context());
        ledger.record_context_size(card.index, measured);
    }
    Ok(())
}

/// Makes a call that may end a context of `card`, and lets `settle` take off what did end.
fn ending(
    accounting: &Accounting,
    card: &Card,
    call: impl FnOnce() -> Result,
    settle: impl FnOnce(),
) -> Result {
    let (_alone, _nobody_asks) = (lock(&card.contexts), lock(&accounting.handles));
    let at_stake = accounting.books().accounts.on(card.index, |account| {
        let all = account.resident();
        account.begin_leaving(all);
        all
    });
    let before = accounting.books().contexts.len();
    compute::forget_streams();
    accounting.cards.contexts_ended.fetch_add(1, Release);
    let result = call().inspect(|()| settle());
    accounting.cards.contexts_ended.fetch_add(1, Release);
    accounting.books().accounts.on(card.index, |account| account.end_leaving(at_stake));
    if accounting.books().contexts.len() != before {
        accounting.publish_residency(&accounting.books());
        accounting.measure(card);
    }
    result
}

/// The driver has freed what was the context's, but for what we mapped in its name.
fn remove(accounting: &Accounting, card: &Card, context: Context) {
    let (owned, others) = {
        let books = accounting.books();
        let others: Vec<_> =
            books.contexts.iter().map(|entry| entry.context).filter(|each| *each != context).collect();
        (books.primary_on(card.index) == Some(context), others)
    };
    // A primary context also owns what was made in its green contexts, which are not listed.
    plain::end_with(|owner| owner == context || (owned && !others.contains(&owner)));
    imports::after_contexts_ended();
    moving::forget_ring_of(context);
    let has_exports = !accounting.books().exported_bytes().is_zero();
    let silent_since = if has_exports { accounting.slot.await_importers() } else { None };
    accounting.enter(card.index, |books| {
        let exported = books.exported_bytes();
        books.remove_context(context);
        books.hand_over(card.index, exported - books.exported_bytes(), silent_since);
    });
    swap::note_movable(accounting);
}

fn settle_primary(accounting: &Accounting, card: &Card) {
    let primary = accounting.books().primary_on(card.index);
    if let Some(primary) = primary.filter(|_| !card.device.primary_is_active()) {
        remove(accounting, card, primary);
    }
}

/// `cuDevicePrimaryCtxRelease` and `cuDevicePrimaryCtxReset`.
pub fn release_primary(call: &Call, device: Device) -> Result {
    let found = accounting::get()
        .and_then(|accounting| Some((accounting, accounting.cards.find(device).ok()?.ok()?)));
    let Some((accounting, card)) = found else { return call.forward() };
    ending(accounting, card, || call.forward(), || settle_primary(accounting, card))
}

pub fn destroy_green(call: &Call, green: Handle) -> Result {
    let Some(accounting) = accounting::get() else { return call.forward() };
    if let Ok(context) = Context::of_green(green) {
        let _nobody_asks = lock(&accounting.handles);
        accounting.books().forget_streams(|owner| owner == context);
    }
    compute::forget_streams();
    call.forward()?;
    accounting
        .cards
        .iter()
        .try_for_each(|card| ending(accounting, card, || Ok(()), || settle_primary(accounting, card)))
}

pub fn destroy(call: &Call, context: Context) -> Result {
    let found = accounting::get().and_then(|accounting| {
        let device = accounting.books().context_mut(context).filter(|entry| !entry.primary)?.device;
        Some((accounting, accounting.cards.get(device).ok()?))
    });
    let Some((accounting, card)) = found else { return call.forward() };
    ending(accounting, card, || call.forward(), || remove(accounting, card, context))
}

pub fn attach(call: &Call, out: Pointer<Context>) -> Result {
    call.forward()?;
    if let (Some(accounting), Some(context)) = (accounting::get(), out.read())
        && let Some(entry) = accounting.books().context_mut(context)
    {
        entry.attached += 1;
    }
    Ok(())
}

pub fn detach(call: &Call, context: Context) -> Result {
    let lives_on = accounting::get().and_then(|accounting| {
        accounting
            .books()
            .context_mut(context)
            .filter(|entry| entry.attached > 0)
            .map(|entry| entry.attached -= 1)
    });
    if lives_on.is_some() { call.forward() } else { destroy(call, context) }
}
