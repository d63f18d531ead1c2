//! The NVML calls that the shim makes for itself. None may be made while the process is parked.

use std::ffi::{CStr, CString};

use gpuslice_api::{Bytes, CardUuid};

use super::targets;
use crate::driver::cuda::Handle;
use crate::driver::status::{Failure, Result};
use crate::driver::table::{Family, Function};

/// `nvmlProcessInfo_t`, in versions 2 and 3 of the call.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Listed {
    pub pid: u32,
    used: u64,
    instances: [u32; 2],
}

impl Listed {
    /// What it has on the card, if NVML says.
    pub fn used(self) -> Option<Bytes> {
        (self.used != u64::MAX).then_some(Bytes::new(self.used))
    }
}

/// Loads and starts NVML, which takes about 20 ms. It counts its users, so the program's own start and
/// shutdown work as before.
pub fn start() -> bool {
    // SAFETY: it takes no arguments.
    targets::load(Family::Nvml) && unsafe { Function::nvmlInit_v2.call(&[]) }.is_ok()
}

/// The number of the kernel driver's branch, such as 580.
pub fn driver_branch() -> Option<u32> {
    let mut text = [0u8; 80];
    // SAFETY: a buffer with its length.
    unsafe { Function::nvmlSystemGetDriverVersion.call(&[text.as_mut_ptr() as usize, text.len()]) }.ok()?;
    CStr::from_bytes_until_nul(&text).ok()?.to_str().ok()?.split('.').next()?.parse().ok()
}

pub fn card(uuid: CardUuid) -> Result<Handle> {
    let (text, mut card) = (CString::new(uuid.to_string()).unwrap_or_default(), Handle::default());
    // SAFETY: a C string, and room for a handle.
    unsafe { Function::nvmlDeviceGetHandleByUUID.call(&[text.as_ptr() as usize, &raw mut card as usize]) }
        .map(|()| card)
}

pub fn uuid(card: Handle) -> Option<CardUuid> {
    let mut text = [0u8; 96];
    // SAFETY: a handle that NVML has just accepted, and a buffer with its length.
    unsafe { Function::nvmlDeviceGetUUID.call(&[card.0, text.as_mut_ptr() as usize, text.len()]) }.ok()?;
    CStr::from_bytes_until_nul(&text).ok()?.to_str().ok()?.parse().ok()
}

/// What is free on the whole card.
pub fn free(uuid: CardUuid) -> Option<Bytes> {
    let mut total_free_used = [0u64; 3];
    // SAFETY: a handle from NVML, and room for an `nvmlMemory_t`.
    unsafe {
        Function::nvmlDeviceGetMemoryInfo.call(&[card(uuid).ok()?.0, total_free_used.as_mut_ptr() as usize])
    }
    .ok()?;
    let [_, free, _] = total_free_used;
    Some(Bytes::new(free))
}

/// The processes that have a context on `card`.
pub fn processes(card: Handle) -> Result<Vec<Listed>> {
    let newest = Function::nvmlDeviceGetComputeRunningProcesses_v3;
    let function =
        if newest.target().is_some() { newest } else { Function::nvmlDeviceGetComputeRunningProcesses_v2 };
    for room in [128u32, 4096] {
        let (mut count, mut listed) = (room, vec![Listed::default(); room as usize]);
        // SAFETY: a handle from NVML, and a buffer with its length.
        match unsafe { function.call(&[card.0, &raw mut count as usize, listed.as_mut_ptr() as usize]) } {
            Err(Failure::NVML_INSUFFICIENT_SIZE) => {}
            result => {
                listed.truncate(count as usize);
                return result.map(|()| listed);
            }
        }
    }
    Err(Failure::NVML_INSUFFICIENT_SIZE)
}
