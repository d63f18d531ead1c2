//! The agent: the thread that holds the process's seat, keeps its slot true and carries out orders.

mod heap;
mod round;

use std::sync::{Arc, Condvar, Mutex, PoisonError};

use gpuslice_api::Bytes;

pub use self::heap::STRIDE;
pub use self::round::IS_EXECUTOR;
use crate::accounting::pod::{self, Unusable};
use crate::accounting::{self, Accounting};
use crate::driver::status::Result;
use crate::os::{self, Leaked, lock};

static ATTACHING: Leaked<Mutex<()>> = Leaked::new();

/// The process's accounting. It takes a seat first if it has none, and if it cannot, it may not use a card.
#[inline]
pub fn attached() -> Result<&'static Accounting> {
    accounting::get().map_or_else(|| attach().map_err(Unusable::report), Ok)
}

/// Called from the allocator, before it takes `size` bytes and after it has taken many.
#[cold]
pub fn before_allocating(size: Bytes) {
    if heap::look_before_allocating(size) {
        // Without an agent the process only goes untrimmed while it is idle, which needs no message.
        let _ = attach();
    }
}

pub fn after_fork() {
    accounting::forget();
    ATTACHING.forget();
}

/// Starts the agent, which takes the seat so that the seat lasts as long as the process does.
#[cold]
fn attach() -> std::result::Result<&'static Accounting, Unusable> {
    let _alone = lock(ATTACHING.get_or_default());
    if let Some(accounting) = accounting::get() {
        return Ok(accounting);
    }
    let pod = pod::open()?;
    let report = Arc::new((Mutex::new(None), Condvar::new()));
    let agents_report = report.clone();
    let agent = move || {
        let command = std::fs::read("/proc/self/cmdline").unwrap_or_default();
        // An interpreter's folder would crowd out the script's name.
        let program = command.split(|byte| *byte == 0).next().unwrap_or_default();
        let start = program.iter().rposition(|byte| *byte == b'/').map_or(0, |slash| slash + 1);
        let joined = pod.ledger.join(&String::from_utf8_lossy(command.get(start..).unwrap_or_default()));
        let accounting = joined.map(|seat| accounting::begin(pod, seat)).map_err(Unusable::Files);
        let seated = accounting.as_ref().ok().copied();
        *lock(&agents_report.0) = Some(accounting);
        agents_report.1.notify_one();
        if let Some(accounting) = seated {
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
