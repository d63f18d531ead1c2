//! Forked children, which keep their parent's memory on the card until the last of them exits or calls `exec`.
//!
//! A member locks its slot's byte of the state file, through an open file that only a mapping refers to.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::SeqCst;
use std::{mem, ptr};

use crate::layout::{Layout, Slot};

/// The state file that this process has open.
pub(crate) static FILE: OnceLock<PathBuf> = OnceLock::new();
/// This process's own slot, and its pid, by which a child knows that the slot is not its own.
static OWN: OnceLock<(&Slot, u32)> = OnceLock::new();

/// Opens the state file and applies a locking command to one byte. Gives the file and the answer's lock type.
fn on_byte(slot: usize, command: i32, kind: i32) -> Option<(File, i32)> {
    let file = File::open(FILE.get()?).ok()?;
    // SAFETY: all zeroes is a valid `flock`, which outlives the call.
    unsafe {
        let mut lock = libc::flock { l_type: kind as i16, l_start: slot as i64, l_len: 1, ..mem::zeroed() };
        (libc::fcntl(file.as_raw_fd(), command, &raw mut lock) == 0).then_some((file, lock.l_type.into()))
    }
}

pub(crate) fn watch(layout: &'static Layout, slot: usize) {
    extern "C" fn before_fork() {
        if let Some((slot, _)) = OWN.get().filter(|(_, pid)| *pid == std::process::id()) {
            slot.forked.store(slot.serial.load(SeqCst) + 1, SeqCst);
        }
    }
    let Some((file, _)) = on_byte(slot, libc::F_OFD_SETLK, libc::F_RDLCK) else { return };
    OWN.get_or_init(|| (&layout.slots[slot], std::process::id()));
    // SAFETY: a fresh mapping that cannot be touched disturbs nothing, and the library is never unloaded.
    unsafe {
        libc::mmap(ptr::null_mut(), 1, libc::PROT_NONE, libc::MAP_SHARED, file.as_raw_fd(), 0);
        libc::pthread_atfork(Some(before_fork), None, None);
    }
}

/// Whether the dead owner of a slot has left any.
pub(crate) fn remain(layout: &Layout, slot: usize) -> bool {
    let forked = &layout.slots[slot].forked;
    let owner = forked.load(SeqCst);
    if owner == 0 {
        return false;
    }
    let remain =
        on_byte(slot, libc::F_OFD_GETLK, libc::F_WRLCK).is_none_or(|(_, kind)| kind != libc::F_UNLCK);
    if !remain {
        let _ = forked.compare_exchange(owner, 0, SeqCst, SeqCst);
    }
    remain
}
