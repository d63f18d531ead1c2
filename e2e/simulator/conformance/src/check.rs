//! Assertions that print what they measured and carry on, so that one run shows every difference.

use std::fmt::Arguments;
use std::panic::Location;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

static FAILED: AtomicBool = AtomicBool::new(false);

#[track_caller]
pub fn fail(what: Arguments) {
    let at = Location::caller();
    // One write, so that lines from several threads and processes stay whole.
    let line = format!("  {}:{}: {what}\n", at.file().rsplit('/').next().unwrap_or_default(), at.line());
    eprint!("{line}");
    FAILED.store(true, Relaxed);
}

pub fn failed() -> bool {
    FAILED.load(Relaxed)
}

/// Whether a condition comes true within twenty seconds.
pub fn eventually(mut condition: impl FnMut() -> bool) -> bool {
    let deadline = Instant::now() + Duration::from_secs(20);
    while !condition() {
        if Instant::now() > deadline {
            return false;
        }
        std::thread::sleep(Duration::from_millis(2));
    }
    true
}

macro_rules! same {
    ($measured:expr, $expected:expr) => {{
        let (measured, expected) = ($measured, $expected);
        if measured != expected {
            $crate::check::fail(format_args!("{} is {measured:?}, not {expected:?}", stringify!($measured)));
        }
    }};
}

macro_rules! within {
    ($measured:expr, $range:expr) => {{
        let (measured, range) = ($measured, $range);
        if !range.contains(&measured) {
            $crate::check::fail(format_args!("{} is {measured:?}, outside {range:?}", stringify!($measured)));
        }
    }};
}
