//! Starting and ending the library's use, and what it says about the driver.

use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use simulator_cards::ffi::Out;
use simulator_cards::{CUDA_VERSION, Machine, State, locate, pid_namespace};

use crate::error::{Error, Result};

static MACHINE: OnceLock<Machine> = OnceLock::new();
static USERS: AtomicUsize = AtomicUsize::new(0);

fn init() -> Result {
    if MACHINE.get().is_none() {
        let machine = Machine::open(&locate()).map_err(|error| {
            eprintln!("simulator: {error}");
            Error::DriverNotLoaded
        })?;
        let _ = MACHINE.set(machine);
    }
    USERS.fetch_add(1, SeqCst);
    machine().map(drop)
}

/// The machine, once the checkpoint API does not have this process locked.
pub fn machine() -> Result<&'static Machine> {
    let machine = MACHINE.get().filter(|_| USERS.load(SeqCst) > 0).ok_or(Error::Uninitialized)?;
    while machine.processes().any(|process| {
        process.state != State::Running
            && process.pid == std::process::id()
            && process.pid_namespace == pid_namespace()
    }) {
        std::thread::sleep(Duration::from_millis(1));
    }
    Ok(machine)
}

/// Answers with a string, which NVML never truncates.
pub fn answer(out: Out<u8>, room: u32, text: &str) -> Result {
    out.check()?;
    if text.len() >= room as usize {
        return Err(Error::InsufficientSize);
    }
    Ok(out.set_text(text, room as usize)?)
}

entries! {
    nvmlInit() { init() }
    nvmlInit_v2() { init() }
    nvmlInitWithFlags(_flags: u32) { init() }
    nvmlShutdown() {
        USERS
            .fetch_update(SeqCst, SeqCst, |users| users.checked_sub(1))
            .map(drop)
            .or(Err(Error::Uninitialized))
    }
    nvmlSystemGetDriverVersion(out: Out<u8>, room: u32) {
        machine()?;
        answer(out, room, "580.0.0")
    }
    nvmlSystemGetNVMLVersion(out: Out<u8>, room: u32) { answer(out, room, "13.580.0.0") }
    nvmlSystemGetCudaDriverVersion(out: Out<i32>) { Ok(out.set(CUDA_VERSION)?) }
    nvmlSystemGetCudaDriverVersion_v2(out: Out<i32>) { Ok(out.set(CUDA_VERSION)?) }
}
