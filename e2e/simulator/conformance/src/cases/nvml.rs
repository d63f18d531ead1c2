//! NVML.

use crate::call::*;
use crate::check::eventually;
use crate::gpu::{self, MIB, Meter};
use crate::peer::{Peer, listen, reply};

cases! {
    Together: nvml_describes_the_card_that_cuda_sees, nvml_lists_a_process_until_it_dies,
        a_forked_child_keeps_its_dead_parents_memory;
    Peer: hold_memory, hold_memory_and_fork;
}

const UNINITIALIZED: u32 = 1;
const INVALID_ARGUMENT: u32 = 2;
const NO_SUCH_CARD: u32 = 6;
const INSUFFICIENT_SIZE: u32 = 7;
const FUNCTION_NOT_FOUND: u32 = 13;

fn nvml_describes_the_card_that_cuda_sees() {
    fails!(nvmlDeviceGetCount_v2(&mut 0), UNINITIALIZED);
    ok!(cuInit(0));
    let (device, count) = (Meter::new().device, get!(nvmlDeviceGetCount_v2(out)));
    same!(get!(nvmlDeviceGetHandleByIndex_v2(get!(nvmlDeviceGetIndex(device; out)); out)), device);
    fails!(nvmlDeviceGetHandleByIndex_v2(count, &mut 0u64), INVALID_ARGUMENT);
    fails!(nvmlDeviceGetHandleByUUID(c"GPU-00000000-0000-0000-0000-000000000000", &mut 0u64), NO_SUCH_CARD);
    let [mut uuid, mut name, mut cuda_name, mut version] = [[0u8; 96]; 4];
    ok!(nvmlDeviceGetUUID(device, &mut uuid, 96));
    ok!(nvmlDeviceGetName(device, &mut name, 96));
    ok!(cuDeviceGetName(&mut cuda_name, 96, 0));
    ok!(nvmlSystemGetDriverVersion(&mut version, 96));
    same!((text(&uuid), text(&name)), (gpu::uuid(), text(&cuda_name)));
    within!(text(&version).split('.').next().and_then(|major| major.parse().ok()).unwrap_or(0), 580..1000);
    fails!(nvmlDeviceGetUUID(device, &mut uuid, 8), INSUFFICIENT_SIZE);
    within!(get!(nvmlDeviceGetMinorNumber(device; out)), 0..255);
    same!(get!(nvmlDeviceGetMigMode(device; out, &mut 0)), 0);
    within!(get!(nvmlDeviceGetUtilizationRates(device; out)) as u32, 0..=100);

    let (mut old, mut new) = ([0u64; 3], [2 << 24 | 40u64, 0, 0, 0, 0]);
    ok!(nvmlDeviceGetMemoryInfo(device, &mut old));
    ok!(nvmlDeviceGetMemoryInfo_v2(device, &mut new));
    let [_, total, reserved, free, used] = new;
    same!((old[0], old[1] + old[2], reserved + free + used), (total, total, total));
    within!((total - reserved).abs_diff(get!(cuDeviceTotalMem_v2(out, 0))), 0..MIB);
    fails!(nvmlDeviceGetMemoryInfo_v2(device, &mut [0u64; 5]), FUNCTION_NOT_FOUND);
    same!(text(call("nvmlErrorString", &[3])), "Not Supported");
    ok!(nvmlInit_v2());
    ok!(nvmlShutdown());
    ok!(nvmlDeviceGetCount_v2(&mut 0));
    ok!(nvmlShutdown());
    fails!(nvmlDeviceGetCount_v2(&mut 0), UNINITIALIZED);
}

fn hold_memory() {
    gpu::start();
    gpu::allocate(listen()[0]);
    reply(&[]);
    listen();
}

fn nvml_lists_a_process_until_it_dies() {
    let mut peer = Peer::start("hold_memory", &[]);
    ok!(cuInit(0));
    let (meter, pid) = (Meter::new(), peer.child.id());
    peer.ask(&[100 * MIB]);
    same!(meter.of(pid), Some(618));
    let (mut rows, mut count) = ([[0u64; 3]; 256], 0u32);
    fails!(nvmlDeviceGetComputeRunningProcesses_v3(meter.device, &mut count, 0), INSUFFICIENT_SIZE);
    within!(count, 1..);
    ok!(nvmlDeviceGetComputeRunningProcesses_v2(meter.device, &mut 256, &mut rows));
    same!(
        rows.iter().find(|row| row[0] as u32 == pid).map(|row| (row[1], row[2])),
        Some((618 * MIB, u64::MAX))
    );
    same!(peer.child.kill().and_then(|()| peer.child.wait()).is_ok(), true);
    same!(eventually(|| meter.of(pid).is_none()), true);
}

fn hold_memory_and_fork() {
    gpu::start();
    gpu::allocate(listen()[0]);
    // SAFETY: the child only sleeps, and leaves without running exit handlers.
    let child = unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::sleep(30);
            libc::_exit(0);
        }
        child
    };
    reply(&[child as u64]);
    listen();
}

fn a_forked_child_keeps_its_dead_parents_memory() {
    let mut peer = Peer::start("hold_memory_and_fork", &[]);
    ok!(cuInit(0));
    let (meter, pid, child) = (Meter::new(), peer.child.id(), peer.ask(&[100 * MIB])[0]);
    same!(peer.child.kill().and_then(|()| peer.child.wait()).is_ok(), true);
    // An exit frees well within this time.
    std::thread::sleep(std::time::Duration::from_millis(500));
    same!(meter.of(pid), Some(618));
    // SAFETY: it takes only integers, and the pid is that of our peer's child.
    same!(unsafe { libc::kill(child as i32, libc::SIGKILL) }, 0);
    same!(eventually(|| meter.of(pid).is_none()), true);
}
