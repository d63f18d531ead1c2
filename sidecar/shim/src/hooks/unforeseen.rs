//! Calls whose cost cannot be known beforehand. NVML charges it afterwards.

use std::ffi::CStr;
use std::sync::Mutex;

use gpuslice_ledger::Note;

use super::call::Call;
use crate::accounting;
use crate::agent;
use crate::driver::status::Result;
use crate::os::{self, Leaked, lock};

/// A function whose name has one of these could take card memory.
const SUSPECT: [&str; 7] = ["Alloc", "Create", "Load", "Map", "Pool", "Instantiate", "Reserve"];

/// A module's code and globals are the driver's own memory, and may take the pod past its budget.
pub fn measure_after(call: &Call) -> Result {
    let accounting = agent::attached()?;
    call.forward().map(|()| accounting.measure_all())
}

/// A function that allocates in a way that has no hook, such as the 32-bit ones from before CUDA 3.2.
pub fn report(call: &Call) -> Result {
    measure_after(call).map(|()| tell(call.function().name()))
}

/// The first call of a function that is newer than the table.
pub fn first_call_of_unknown(name: &CStr) {
    let text = name.to_string_lossy();
    if text.starts_with("cu") && SUSPECT.iter().any(|part| text.contains(part)) {
        tell(name);
    }
}

fn tell(name: &CStr) {
    static TOLD: Leaked<Mutex<Vec<Box<CStr>>>> = Leaked::new();
    if let Some(accounting) = accounting::get() {
        accounting.slot.set_note(Note::UnknownCall, true);
        let mut told = lock(TOLD.get_or_default());
        if told.iter().all(|earlier| **earlier != *name) {
            told.push(name.into());
            os::say(format_args!(
                "this form of {} is unknown to gpuslice and could allocate: what it takes is charged afterwards, if NVML shows it",
                name.to_string_lossy()
            ));
        }
    }
}
