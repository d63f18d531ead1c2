//! What most cases need: a context, NVML's figure for this process, memory and kernels.

use std::ffi::{CStr, CString};

use crate::call::Word;

pub const MIB: u64 = 1 << 20;

/// The start of a `CUmemAllocationProp` or a `CUmemPoolProps`: pinned memory on device 0.
pub const ON_CARD: [u64; 11] = [1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0];
/// The same, which may be exported as a file descriptor.
pub const EXPORTABLE: [u64; 4] = [1 | 1 << 32, 1, 0, 0];

/// Makes device 0's primary context current.
pub fn start() -> u64 {
    ok!(cuInit(0));
    let context = get!(cuDevicePrimaryCtxRetain(out, 0));
    ok!(cuCtxSetCurrent(context));
    context
}

/// Device 0's UUID, as NVML spells it.
pub fn uuid() -> String {
    let mut bytes = [0u8; 16];
    ok!(cuDeviceGetUuid_v2(&mut bytes, 0));
    let hex = format!("{:032x}", u128::from_be_bytes(bytes));
    format!("GPU-{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..])
}

/// NVML's view of device 0.
#[derive(Clone, Copy)]
pub struct Meter {
    pub device: u64,
    before: i64,
}

impl Meter {
    /// Counts from what the process holds now.
    pub fn new() -> Self {
        ok!(nvmlInit_v2());
        let uuid = CString::new(uuid()).expect("digits only");
        let meter = Self { device: get!(nvmlDeviceGetHandleByUUID(uuid.as_c_str(); out)), before: 0 };
        Self { before: meter.grown(), ..meter }
    }

    /// The MiB that a process holds, if it is listed.
    pub fn of(self, pid: u32) -> Option<i64> {
        let (mut rows, mut count) = ([[0u64; 3]; 256], 256u32);
        ok!(nvmlDeviceGetComputeRunningProcesses_v3(self.device, &mut count, &mut rows));
        rows.iter().take(count as usize).find(|row| row[0] as u32 == pid).map(|row| (row[1] / MIB) as i64)
    }

    pub fn own(self) -> Option<i64> {
        self.of(std::process::id())
    }

    /// The MiB that this process has gained.
    pub fn grown(self) -> i64 {
        self.own().unwrap_or(0) - self.before
    }

    /// The MiB that are free on the card.
    pub fn free(self) -> i64 {
        let mut memory = [0u64; 3];
        ok!(nvmlDeviceGetMemoryInfo(self.device, &mut memory));
        (memory[1] / MIB) as i64
    }
}

pub fn allocate(size: u64) -> u64 {
    get!(cuMemAlloc_v2(out, size))
}

pub fn stream() -> u64 {
    get!(cuStreamCreate(out, 1))
}

pub fn words<const N: usize>(address: u64) -> [u32; N] {
    let mut words = [0; N];
    ok!(cuMemcpyDtoH_v2(&mut words, address, N * 4));
    words
}

/// Sets words, and waits until other processes can see them.
pub fn fill(address: u64, value: u32, count: u64) {
    ok!(cuMemsetD32_v2(address, value, count));
    ok!(cuCtxSynchronize());
}

/// Maps a handle at a fresh address, for reading and writing.
pub fn map(handle: u64, size: u64) -> u64 {
    let address = get!(cuMemAddressReserve(out, size, 0, 0, 0));
    ok!(cuMemMap(address, size, 0, handle, 0));
    ok!(cuMemSetAccess(address, size, &[1u32, 0, 3], 1));
    address
}

/// Loads the kernels, with some more PTX after them.
pub fn module(more: &str) -> u64 {
    let image = CString::new(format!("{}{more}", include_str!("kernels.ptx"))).expect("PTX is text");
    get!(cuModuleLoadData(out, image.as_c_str()))
}

pub fn kernel(name: &CStr) -> u64 {
    get!(cuModuleGetFunction(out, module(""), name))
}

/// Launches one thread.
#[track_caller]
pub fn launch(kernel: u64, stream: u64, arguments: &[u64]) {
    let pointers: Vec<u64> = arguments.iter().map(Word::word).collect();
    ok!(cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, stream, pointers.as_slice(), 0));
}
