//! Keeping our threads out of the driver while the process exits.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::Duration;

/// How long an exit waits for our threads to leave the driver. A checkpoint can take seconds.
const EXIT_PATIENCE: Duration = Duration::from_secs(10);

static EXITING: AtomicBool = AtomicBool::new(false);
static ON_DUTY: AtomicU32 = AtomicU32::new(0);

/// Runs `work`, on one of our threads, unless the process is exiting.
pub fn unless_exiting<T>(work: impl FnOnce() -> T) -> Option<T> {
    ON_DUTY.fetch_add(1, SeqCst);
    let result = (!EXITING.load(SeqCst)).then(work);
    ON_DUTY.fetch_sub(1, SeqCst);
    result
}

pub fn is_exiting() -> bool {
    EXITING.load(SeqCst)
}

/// Has `exit` take our threads out of the driver before the driver's own clean-up. Handlers run last
/// first, so this is called after starting each of the driver's libraries.
pub fn stand_down_at_exit() {
    extern "C" fn stand_down() {
        if !EXITING.swap(true, SeqCst) {
            super::keeping_errno(|| super::within(EXIT_PATIENCE, || ON_DUTY.load(SeqCst) == 0));
        }
    }
    // SAFETY: the handler is a plain function of a library that is never unloaded.
    unsafe { libc::atexit(stand_down) };
}

pub fn after_fork() {
    EXITING.store(false, SeqCst);
    ON_DUTY.store(0, SeqCst);
}
