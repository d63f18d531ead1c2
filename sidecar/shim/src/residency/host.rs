//! What the host must allow before memory leaves the card.

use gpuslice_api::Bytes;
use gpuslice_ledger::{Blocker, OwnSlot, RDMA_DEVICES};

use crate::os::cgroup::{self, Limit};

/// Host memory that the pod's other processes will leave for this one, until it is dropped.
pub struct HostRoom(OwnSlot);

impl Drop for HostRoom {
    fn drop(&mut self) {
        self.0.reserve_host(0, Bytes::ZERO);
    }
}

/// Reserves `bytes` under the container's limit, and on the machine.
pub fn reserve(slot: OwnSlot, bytes: Bytes) -> Option<HostRoom> {
    let room = HostRoom(slot);
    cgroup::has_room_for(slot.reserve_host(cgroup::limits().first().map_or(0, Limit::id), bytes))
        .then_some(room)
}

/// Memory that a network card may be using must stay where it is.
pub fn note_rdma(slot: OwnSlot) {
    if holds_rdma() {
        slot.set_blocker(Blocker::Collectives, true);
    }
}

/// Whether a network card may be reading or writing this process's card memory, which no CUDA call shows.
fn holds_rdma() -> bool {
    let targets = std::fs::read_dir("/proc/self/fd")
        .into_iter()
        .flatten()
        .filter_map(|entry| entry.ok()?.path().read_link().ok());
    targets.into_iter().any(|target| RDMA_DEVICES.iter().any(|device| target.starts_with(device)))
}
