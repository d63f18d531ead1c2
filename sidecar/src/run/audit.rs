//! Finding a run's processes that use a card without the shim, and ending them if they pass the budget.
//!
//! That takes `RTLD_DEEPBIND`, or a parent that both drops the variables and starts one by a raw system call.
//! Nothing can refuse such a process's calls. In a cluster the node does this job.

use std::collections::HashSet;
use std::iter;
use std::thread::sleep;
use std::time::Duration;

use gpuslice_api::Bytes;
use gpuslice_ledger::Stat;
use nvml_wrapper::Nvml;
use nvml_wrapper::enums::device::UsedGpuMemory;

use crate::pod::Pod;
use crate::verdicts::{kill, tell};
use crate::{cards, mark};

const EVERY: Duration = Duration::from_secs(1);

pub fn watch(mut pod: Pod, command: u32) {
    // A short command is spared the cost of NVML.
    sleep(2 * EVERY);
    let Ok(nvml) = cards::nvml() else { return };
    let mut warned = HashSet::new();
    loop {
        pod.follow_grant();
        for (card, budget) in pod.bounds().into_iter().map(|bounds| bounds.limit).enumerate() {
            let mut unheld = unheld(&nvml, &pod, card, command);
            for (pid, _) in unheld.iter().filter(|(pid, _)| warned.insert(*pid)) {
                tell(
                    *pid,
                    "uses the card without libgpuslice.so, so its calls are NOT held to the budget, and it will be killed if the run passes that; keep LD_PRELOAD in its environment",
                );
            }
            unheld.sort_by_key(|(_, bytes)| *bytes);
            let mut used = pod.ledger.used(card);
            for (pid, bytes) in unheld {
                if used + bytes <= budget {
                    used += bytes;
                    continue;
                }
                kill(
                    pid,
                    &format!(
                        "is killed: it has no libgpuslice.so, and the run is past its budget of {budget}"
                    ),
                );
            }
        }
        sleep(EVERY);
    }
}

/// The run's processes that are on a card with no slot, and what each holds. One with no figure may hold anything.
fn unheld(nvml: &Nvml, pod: &Pod, card: usize, command: u32) -> Vec<(u32, Bytes)> {
    let in_ledger = || pod.snapshot().processes.iter().map(|process| process.pid).collect::<HashSet<_>>();
    // A process has its slot for longer than NVML lists it, so one of two looks around NVML's has it.
    let in_ledger_before = in_ledger();
    let device = pod.grant.cards().get(card).and_then(|card| nvml.device_by_uuid(card.uuid.to_string()).ok());
    let listed = device.and_then(|device| device.running_compute_processes().ok()).unwrap_or_default();
    let in_ledger_after = in_ledger();
    let is_unheld = |pid: u32| {
        !in_ledger_before.contains(&pid)
            && !in_ledger_after.contains(&pid)
            && (mark::is_on(pid, &pod.folder) || descends_from(pid, command))
            && is_using_the_driver(pid)
    };
    let figure = |used| match used {
        UsedGpuMemory::Used(bytes) => Bytes::new(bytes),
        UsedGpuMemory::Unavailable => Bytes::new(u64::MAX),
    };
    listed
        .into_iter()
        .filter(|listed| is_unheld(listed.pid))
        .map(|listed| (listed.pid, figure(listed.used_gpu_memory)))
        .collect()
}

/// NVML also lists processes that are exiting, and may list the host's pids, which mean other processes here.
fn is_using_the_driver(pid: u32) -> bool {
    let maps = std::fs::read(format!("/proc/{pid}/maps")).unwrap_or_default();
    String::from_utf8_lossy(&maps).contains("/libcuda.so") && Stat::of(pid).is_ok_and(|stat| !stat.exiting)
}

fn descends_from(pid: u32, ancestor: u32) -> bool {
    const DEEPEST: usize = 64;
    iter::successors(Some(pid), |pid| Some(Stat::of(*pid).ok()?.parent))
        .take(DEEPEST)
        .any(|pid| pid == ancestor)
}
