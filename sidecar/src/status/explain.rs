//! The sentences that `status`, `top`, `reclaim` and `doctor` share.

use gpuslice_ledger::{Blocker, Note, Process};

pub const NO_CARDS: &str = "no cards: heap trimming alone";
pub const INHERITED: &str =
    "has ended, but its memory stays on the card until the children that it forked do";
pub const SIDECAR_DOWN: &str = "the sidecar is down: the budget holds, but nothing is reclaimed";

/// Every reason against parking a process, if there is any.
pub fn blockers(process: &Process) -> Option<String> {
    let reasons: Vec<&str> = process.blockers.iter().map(blocker).collect();
    (!reasons.is_empty()).then(|| reasons.join("; "))
}

pub fn blocker(blocker: Blocker) -> &'static str {
    match blocker {
        Blocker::Capture => "it is capturing a graph",
        Blocker::Exported => "it has shared memory or events with another process",
        Blocker::Imported => "it has another process's memory or events open",
        Blocker::Managed => "it has managed memory",
        Blocker::HostMemory => "its container has too little host memory to take it; raise the memory limit",
        Blocker::OldDriver => {
            "the driver cannot checkpoint here (570 can, and 580 in a container), so the ladder ends at shrinking"
        }
        Blocker::CheckpointFailed => {
            "the driver or the sandbox refused a checkpoint, so the ladder ends at shrinking"
        }
        Blocker::Ungated => "some of its driver calls bypass gpuslice, so nothing would wake it",
        Blocker::InFlight => "it had work in flight when last asked",
        Blocker::Collectives => "it uses NCCL or RDMA",
    }
}

pub fn note(note: Note) -> &'static str {
    match note {
        Note::Estimated => {
            "is charged a conservative estimate: NVML lists host pids here, or gives no figure for a process"
        }
        Note::UnknownCall => {
            "called a driver function that could allocate and that gpuslice cannot check beforehand"
        }
        Note::CachesStuck => "did not empty its caches in time; it may be holding the GIL",
        Note::Executor => "is the engine's executor",
        Note::CannotSwap => {
            "cannot borrow up to the limit: its container has too little host memory to swap that out; raise the memory limit"
        }
    }
}
