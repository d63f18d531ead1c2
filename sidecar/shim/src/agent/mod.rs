//! The agent: the thread that holds the process's slot, keeps it true and carries out orders.

mod heap;
mod round;

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use gpuslice_api::Bytes;
use gpuslice_ledger::Stat;

pub use self::heap::STRIDE;
pub use self::round::IS_EXECUTOR;
use self::round::RETIRING;
use crate::accounting::pod::{self, Unusable};
use crate::accounting::{self, Accounting};
use crate::driver::status::Result;
use crate::os::{self, Leaked, lock};
use crate::residency::sweep;

/// How long the agent gets to end.
const RETIREMENT: Duration = Duration::from_secs(2);

static ATTACHING: Leaked<Mutex<()>> = Leaked::new();

/// The process's accounting. It takes a slot first if it has none, and if it cannot, it may not use a card.
#[inline]
pub fn attached() -> Result<&'static Accounting> {
    accounting::get().map_or_else(|| attach().map_err(Unusable::report), Ok)
}

/// Called from the allocator, before it takes `size` bytes and after it has been `asked` for many.
#[cold]
pub fn before_allocating(size: Bytes, asked: Bytes) {
    if heap::look_before_allocating(size, asked) {
        // Without an agent the process only goes untrimmed while it is idle, which needs no message.
        let _ = attach();
    }
}

/// Ends the agent if it is the only thread besides the caller, which it never is once CUDA has started.
/// Returns whether it did. The heap's next growth starts another.
pub fn retire() -> bool {
    let threads = || Stat::of(std::process::id()).map_or(0, |stat| stat.threads);
    let Some(accounting) = accounting::get() else { return false };
    if !(os::within(RETIREMENT, || !sweep::is_running()) && threads() == 2) {
        return false;
    }
    RETIRING.store(true, Relaxed);
    os::within(RETIREMENT, || {
        accounting.slot.ring_agent();
        threads() == 1
    });
    accounting::forget();
    os::heap::trim();
    true
}

pub fn after_fork() {
    accounting::forget();
    ATTACHING.forget();
}

/// Starts the agent, which takes the slot so that the slot lasts as long as the process does.
#[cold]
fn attach() -> std::result::Result<&'static Accounting, Unusable> {
    let _alone = lock(ATTACHING.get_or_default());
    if let Some(accounting) = accounting::get() {
        return Ok(accounting);
    }
    let pod = pod::open()?;
    RETIRING.store(false, Relaxed);
    let report = Arc::new((Mutex::new(None), Condvar::new()));
    let agents_report = report.clone();
    let agent = move || {
        let command = std::fs::read("/proc/self/cmdline").unwrap_or_default();
        // An interpreter's folder would crowd out the script's name.
        let program = command.split(|byte| *byte == 0).next().unwrap_or_default();
        let start = program.iter().rposition(|byte| *byte == b'/').map_or(0, |slash| slash + 1);
        let joined = pod.ledger.join(&String::from_utf8_lossy(command.get(start..).unwrap_or_default()));
        let accounting = joined.map(|slot| accounting::begin(pod, slot)).map_err(Unusable::Files);
        let started = accounting.as_ref().ok().copied();
        *lock(&agents_report.0) = Some(accounting);
        agents_report.1.notify_one();
        if let Some(accounting) = started {
            round::run(accounting);
        }
    };
    os::spawn(c"gpuslice", agent).map_err(Unusable::NoThread)?;
    let mut joined = lock(&report.0);
    loop {
        match joined.take() {
            Some(accounting) => return accounting,
            None => joined = report.1.wait(joined).unwrap_or_else(PoisonError::into_inner),
        }
    }
}
