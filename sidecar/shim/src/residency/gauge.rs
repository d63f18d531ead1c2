//! Making sure that a card really has room for a wake.

use std::ffi::CString;
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;
use std::{mem, ptr};

use gpuslice_api::Bytes;
use gpuslice_api::names::PROBE_VARIABLE;
use gpuslice_ledger::{State, now};

use crate::accounting::{Accounting, Card, pod};
use crate::driver::nvml;
use crate::driver::status::{Failure, Result};
use crate::os;

/// How often a wake looks at a card that is full.
const FULL_CARD_POLL: Duration = Duration::from_millis(50);
/// The question that makes a new process read the cards.
pub const GAUGE: &str = "gauge";
/// How long the driver gets to answer it.
const GAUGE_SECONDS: u32 = 5;

/// A restore that fails, as it does on a card that strangers have filled, fails for good. NVML blocks
/// in a parked process, so another is asked. If none can say, room in the budget has to do.
pub fn await_free_cards(accounting: &Accounting) -> Result {
    let ledger = accounting.pod.ledger;
    let deadline = now() + ledger.pacing().max_wait;
    loop {
        let Some(free) = ledger.ask_free_on_cards(|| gauge_in_a_new_process(accounting.pod)) else {
            return Ok(());
        };
        // Of several that wake together, each leaves room for those in earlier slots.
        let mut waking = ledger.snapshot(accounting.pod.uuids().count()).processes;
        waking.retain(|process| {
            process.state == Some(State::Waking) && process.slot <= accounting.slot.index()
        });
        let is_short = |card: &&Card| {
            let needed: Bytes = waking.iter().map(|process| process.on(card.index).away).sum();
            free.get(card.index).is_some_and(|free| *free < needed)
        };
        let Some(card) = accounting.cards.iter().find(is_short) else { return Ok(()) };
        if now() >= deadline {
            ledger.count_refusal();
            os::say(format_args!(
                "out of memory: this process stays parked, because programs outside its budget have filled device {}",
                card.device.0
            ));
            return Err(Failure::OUT_OF_MEMORY);
        }
        std::thread::sleep(FULL_CARD_POLL);
    }
}

/// Publishes what is really free on the pod's cards.
pub fn publish_gauge() {
    // SAFETY: it takes only an integer.
    unsafe { libc::alarm(GAUGE_SECONDS) };
    if let Some(pod) = pod::open().ok().filter(|_| nvml::start()) {
        pod.ledger.publish_free_on_cards(|card| nvml::free(pod.uuids().nth(card)?));
    }
}

/// Runs `publish_gauge` in a new process, and waits for it. The program gets no SIGCHLD and no child to wait for,
/// because that process is the child of a go-between that signals nobody.
fn gauge_in_a_new_process(pod: &pod::Pod) {
    let Ok(program) = CString::new(pod.folder.program().as_os_str().as_bytes()) else { return };
    let kept = std::env::vars_os()
        .filter(|(name, _)| name != "LD_PRELOAD" && name != PROBE_VARIABLE)
        .chain([(PROBE_VARIABLE.into(), GAUGE.into())]);
    let variables: Vec<CString> = kept
        .filter_map(|(name, value)| CString::new([name.as_bytes(), b"=", value.as_bytes()].concat()).ok())
        .collect();
    let environment: Vec<_> =
        variables.iter().map(|variable| variable.as_ptr()).chain([ptr::null()]).collect();
    let arguments = [program.as_ptr(), ptr::null()];
    // SAFETY: it only spawns and waits, with lists of C strings that outlive it.
    unsafe {
        os::in_a_go_between(&mut || {
            let (mut pid, mut attributes) = (0, mem::zeroed());
            // Signals are blocked here, and the alarm must get through there.
            libc::posix_spawnattr_init(&mut attributes);
            libc::posix_spawnattr_setflags(&mut attributes, libc::POSIX_SPAWN_SETSIGMASK as _);
            let (arguments, environment) = (arguments.as_ptr().cast(), environment.as_ptr().cast());
            if libc::posix_spawn(&mut pid, program.as_ptr(), ptr::null(), &attributes, arguments, environment)
                == 0
            {
                libc::waitpid(pid, ptr::null_mut(), 0);
            }
        });
    }
}
