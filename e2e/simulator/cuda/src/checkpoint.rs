//! The checkpoint API, for the calling process. Only the account changes: the data is on the host anyway.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::sleep;
use std::time::Duration;

use simulator_cards::ffi::{In, Out};
use simulator_cards::{Card, State};

use crate::driver::{Driver, UNLOCKED, lock};
use crate::error::{Error, Result, require};
use crate::memory::region::Origin;
use crate::process::{Process, process};
use crate::work::clock::{is_past, now, sleep_until};

/// What left each card at the checkpoint. A restore uses it up, even one that fails.
type Saved = Option<Vec<(Card, u64)>>;

/// Held throughout each step, so that steps take turns.
static SAVED: Mutex<Saved> = Mutex::new(None);

impl Driver {
    /// Freeing managed memory only changes the error.
    fn allows_checkpoint(&self) -> Result {
        if self.regions.0.values().any(|region| matches!(region.origin, Origin::Managed { .. })) {
            return Err(Error::NotSupported);
        }
        if self.had_managed_memory { Err(Error::Unknown) } else { Ok(()) }
    }

    fn allows_restore(&self) -> Result {
        require(!self.regions.0.values().any(|region| matches!(region.origin, Origin::Ipc { .. })))?;
        let mapped = self.regions.0.values().map(|region| &region.block);
        let mut blocks = mapped.chain(self.vmm.handles.values().map(|(block, _)| block));
        if blocks.any(|block| block.borrow().imported) { Err(Error::NotSupported) } else { Ok(()) }
    }
}

fn supported() -> Result<&'static Process> {
    let process = process()?;
    if process.machine.settings.can_checkpoint() { Ok(process) } else { Err(Error::NotSupported) }
}

fn begin(pid: u32, from: State) -> Result<(&'static Process, MutexGuard<'static, Saved>)> {
    let process = supported()?;
    if pid != std::process::id() {
        return Err(Error::NotSupported);
    }
    let saved = SAVED.lock().unwrap_or_else(PoisonError::into_inner);
    if process.member.state() == from { Ok((process, saved)) } else { Err(Error::IllegalState) }
}

fn reopen(process: &Process) -> Result {
    let _driver = lock()?;
    process.member.set_state(State::Running);
    UNLOCKED.notify_all();
    Ok(())
}

fn lock_process(pid: u32, timeout_ms: u32) -> Result {
    let (process, _turn) = begin(pid, State::Running)?;
    let driver = lock()?;
    process.member.set_state(State::Locked);
    let done = driver.contexts.values().map(|context| context.timeline.all).max().unwrap_or(0);
    drop(driver);
    let deadline = if timeout_ms == 0 { u64::MAX } else { now() + u64::from(timeout_ms) * 1_000_000 };
    sleep_until(done.min(deadline));
    if is_past(done) { Ok(()) } else { reopen(process).and(Err(Error::NotReady)) }
}

fn checkpoint(pid: u32) -> Result {
    let (Process { machine, member, .. }, mut saved) = begin(pid, State::Locked)?;
    lock()?.allows_checkpoint()?;
    sleep(Duration::from_millis(machine.settings.checkpoint_ms));
    let saved = saved.insert(machine.cards().map(|card| (card, member.held(card))).collect());
    saved.iter().for_each(|&(card, bytes)| member.give_back(card, bytes));
    member.set_state(State::Checkpointed);
    Ok(())
}

fn restore(pid: u32) -> Result {
    let (Process { machine, member, .. }, mut turn) = begin(pid, State::Checkpointed)?;
    let saved = turn.take().ok_or(Error::OperatingSystem)?;
    lock()?.allows_restore()?;
    let taken = saved.iter().take_while(|&&(card, bytes)| member.take(card, bytes)).count();
    if taken < saved.len() {
        saved[..taken].iter().for_each(|&(card, bytes)| member.give_back(card, bytes));
        return Err(Error::OutOfMemory);
    }
    sleep(Duration::from_millis(machine.settings.restore_ms));
    member.set_state(State::Locked);
    Ok(())
}

entries! {
    12080 cuCheckpointProcessGetState(pid: u32, out: Out<u32>) {
        Ok(out.set(supported()?.machine.process(pid).ok_or(Error::NotInitialized)?.state as u32)?)
    }
    // The arguments' structure begins with the timeout.
    12080 cuCheckpointProcessLock(pid: u32, timeout_ms: In<u32>) {
        lock_process(pid, timeout_ms.get().unwrap_or(0))
    }
    12080 cuCheckpointProcessCheckpoint(pid: u32, _arguments: usize) { checkpoint(pid) }
    12080 cuCheckpointProcessRestore(pid: u32, _arguments: usize) { restore(pid) }
    12080 cuCheckpointProcessUnlock(pid: u32, _arguments: usize) {
        let (process, _turn) = begin(pid, State::Locked)?;
        reopen(process)
    }
}
