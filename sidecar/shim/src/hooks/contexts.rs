//! Starting CUDA, and every kind of context.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, Release};

use gpuslice_api::Bytes;
use gpuslice_ledger::Kind;

use crate::books::ContextEntry;
use crate::call::{Call, Pointer};
use crate::cuda::{self, Context, Device};
use crate::os::lock;
use crate::process::{self, Card, DEFAULT_STACK, Process};
use crate::status::{Failure, Result};
use crate::{gate, host};

pub fn init(call: &Call) -> Result {
    static STARTED: AtomicBool = AtomicBool::new(false);
    process::attached()?;
    call.forward()?;
    if !STARTED.swap(true, Relaxed) {
        process::stand_down_at_exit();
        host::shortcut::take();
    }
    Ok(())
}

fn device_at(call: &Call, at: usize) -> Device {
    Device(call.word(at) as i32)
}

/// Every form of `cuCtxCreate`, whose device is argument `DEVICE`.
pub fn create<const DEVICE: usize>(call: &Call, out: Pointer<Context>) -> Result {
    let process = process::attached()?;
    let card = process.card(device_at(call, DEVICE))?;
    let _alone = lock(&card.contexts);
    add(process, card, false, || call.forward().map(|()| out.read().unwrap_or_default()))
}

/// `cuDevicePrimaryCtxRetain`, and `cuGreenCtxCreate`, which retains the primary context too.
pub fn retain_primary<const DEVICE: usize>(call: &Call) -> Result {
    let process = process::attached()?;
    let card = process.card(device_at(call, DEVICE))?;
    let _alone = lock(&card.contexts);
    if card.device.primary_is_active() && process.books().primary_on(card.index).is_some() {
        return call.forward();
    }
    settle_primary(process, card);
    add(process, card, true, || call.forward().and_then(|()| card.device.primary()))
}

fn add(process: &Process, card: &Card, primary: bool, make: impl FnOnce() -> Result<Context>) -> Result {
    // Reclaim must never cost memory, whatever a framework or a callback tries.
    if gate::on_our_thread() {
        return Err(Failure::NOT_PERMITTED);
    }
    let ledger = process.pod.ledger;
    let bytes = ledger.context_size(card.index).unwrap_or(card.bare_context());
    ledger.record_arrival(card.index, bytes);
    let reservation = process.reserve(card, bytes)?;
    process.want_nvml();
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
            shrunk_from: None,
            attached: 0,
        });
        books.accounts.on(card.index, |account| account.add(Kind::Context, bytes));
        books.contexts_on(card.index).count() == 1
    });
    process.await_nvml();
    process.measure(card);
    if first && process.meter.is_trusted(card.index) {
        let measured = process.books().accounts.on(card.index, |account| account.holding().of(Kind::Context));
        ledger.record_context_size(card.index, measured);
    }
    Ok(())
}

/// Makes a call that may end a context of `card`, and lets `settle` take off what did end.
fn ending(process: &Process, card: &Card, call: impl FnOnce() -> Result, settle: impl FnOnce()) -> Result {
    let _alone = lock(&card.contexts);
    let at_stake = process.books().accounts.on(card.index, |account| {
        let all = account.resident();
        account.begin_leaving(all);
        all
    });
    let before = process.books().contexts.len();
    process.contexts_ended.fetch_add(1, Release);
    let result = call().inspect(|()| settle());
    process.contexts_ended.fetch_add(1, Release);
    process.books().accounts.on(card.index, |account| account.end_leaving(at_stake));
    if process.books().contexts.len() != before {
        process.measure(card);
    }
    result
}

fn settle_primary(process: &Process, card: &Card) {
    let primary = process.books().primary_on(card.index);
    if let Some(primary) = primary.filter(|_| !card.device.primary_is_active()) {
        process.enter(card.index, |books| books.remove_context(primary));
    }
}

/// `cuDevicePrimaryCtxRelease` and `cuDevicePrimaryCtxReset`.
pub fn release_primary(call: &Call, device: Device) -> Result {
    let found = process::get().and_then(|process| Some((process, process.find_card(device).ok()?.ok()?)));
    let Some((process, card)) = found else { return call.forward() };
    ending(process, card, || call.forward(), || settle_primary(process, card))
}

pub fn destroy_green(call: &Call) -> Result {
    let Some(process) = process::get() else { return call.forward() };
    process.books().forget_unlisted_streams();
    call.forward()?;
    process.cards().try_for_each(|card| ending(process, card, || Ok(()), || settle_primary(process, card)))
}

pub fn destroy(call: &Call, context: Context) -> Result {
    let found = process::get().and_then(|process| {
        let device = process.books().context_mut(context).filter(|entry| !entry.primary)?.device;
        Some((process, process.card(device).ok()?))
    });
    let Some((process, card)) = found else { return call.forward() };
    ending(
        process,
        card,
        || call.forward(),
        || process.enter(card.index, |books| books.remove_context(context)),
    )
}

pub fn attach(call: &Call, out: Pointer<Context>) -> Result {
    call.forward()?;
    if let (Some(process), Some(context)) = (process::get(), out.read())
        && let Some(entry) = process.books().context_mut(context)
    {
        entry.attached += 1;
    }
    Ok(())
}

pub fn detach(call: &Call, context: Context) -> Result {
    let lives_on = process::get().and_then(|process| {
        process
            .books()
            .context_mut(context)
            .filter(|entry| entry.attached > 0)
            .map(|entry| entry.attached -= 1)
    });
    if lives_on.is_some() { call.forward() } else { destroy(call, context) }
}

/// A larger stack is taken at once, for every thread that the card can run.
pub fn set_limit(call: &Call, limit: u32, value: Bytes) -> Result {
    /// The driver refuses more than this as an invalid value.
    const MAX_STACK: Bytes = Bytes::new(512 << 10);
    if limit != cuda::STACK_LIMIT || value > MAX_STACK {
        return call.forward();
    }
    let process = process::attached()?;
    let (card, context) = process.here()?;
    let growth = (value - cuda::stack_limit()?).times(card.threads).round_up(crate::books::PAGE);
    let reservation = process.reserve(card, growth)?;
    call.forward()?;
    reservation.commit(|books| {
        books.accounts.on(card.index, |account| account.presume(growth));
        if let Some(entry) = books.context_mut(context) {
            entry.stack = value;
        }
    });
    process.measure(card);
    Ok(())
}
