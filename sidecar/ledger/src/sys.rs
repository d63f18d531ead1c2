//! The system calls behind the ledger: its mapping, the clock, futexes and the robust list.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::ptr::{self, NonNull};
use std::slice;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicU64, fence};
use std::time::Duration;

use crate::layout::Layout;

/// The time on the clock that the ledger uses, which all containers of a node share.
pub fn now() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is valid to write.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
    Duration::from_secs(time.tv_sec as u64) + Duration::from_micros(time.tv_nsec as u64 / 1000)
}

/// Gives the file its blocks now. A full tmpfs would otherwise be a SIGBUS in someone's process later.
pub fn allocate(file: &File) -> io::Result<()> {
    // SAFETY: the descriptor is open for as long as `file` is borrowed.
    match unsafe { libc::posix_fallocate(file.as_raw_fd(), 0, size_of::<Layout>() as libc::off_t) } {
        0 => Ok(()),
        code => Err(io::Error::from_raw_os_error(code)),
    }
}

/// Maps a file that has the layout's length, for the rest of the process's life: the kernel writes to
/// it when the agent thread ends, so it is never unmapped.
pub fn map(file: &File) -> io::Result<&'static Layout> {
    let access = libc::PROT_READ | libc::PROT_WRITE;
    // SAFETY: a new mapping at an address of the kernel's choice overlaps nothing.
    let address = unsafe {
        libc::mmap(ptr::null_mut(), size_of::<Layout>(), access, libc::MAP_SHARED, file.as_raw_fd(), 0)
    };
    let layout = NonNull::new(address.cast::<Layout>()).filter(|_| address != libc::MAP_FAILED);
    // SAFETY: the mapping is page-aligned, long enough and never removed, and `Layout` is all atomics,
    // for which any bytes are valid and which others may write at any time.
    layout.map(|layout| unsafe { layout.as_ref() }).ok_or_else(io::Error::last_os_error)
}

/// Applies a locking command to one byte of a file, and returns the type of lock in the answer.
fn on_byte(file: &File, byte: usize, command: i32, kind: i32) -> io::Result<i32> {
    let mut lock = libc::flock { l_type: kind as i16, l_whence: 0, l_start: byte as i64, l_len: 1, l_pid: 0 };
    // SAFETY: the descriptor is open, and the record outlives the call.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) } {
        0 => Ok(lock.l_type.into()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Locks a byte for as long as this address space, or a fork of it, lasts. The lock belongs to the open
/// file, which a mapping keeps open.
pub fn lock_until_exec(file: &File, byte: usize) -> io::Result<()> {
    on_byte(file, byte, libc::F_OFD_SETLK, libc::F_RDLCK)?;
    // SAFETY: a new mapping at an address of the kernel's choice overlaps nothing, and this one is never used.
    match unsafe { libc::mmap(ptr::null_mut(), 1, libc::PROT_NONE, libc::MAP_SHARED, file.as_raw_fd(), 0) } {
        libc::MAP_FAILED => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}

/// Whether anyone has a byte locked.
pub fn is_locked(file: &File, byte: usize) -> io::Result<bool> {
    on_byte(file, byte, libc::F_OFD_GETLK, libc::F_WRLCK).map(|kind| kind != libc::F_UNLCK)
}

/// A zeroed layout in this process's own memory, never freed, and the same memory as words. Its pages
/// take no room until they are written.
pub fn blank() -> (&'static Layout, &'static [AtomicU64]) {
    // SAFETY: `Layout` is all atomic integers, for which zero is valid.
    let layout: &Layout = Box::leak(unsafe { Box::new_zeroed().assume_init() });
    // SAFETY: `Layout` is whole aligned words of atomics, with no padding. Its one owner never writes
    // through one view while it reads through the other.
    (layout, unsafe { slice::from_raw_parts(ptr::from_ref(layout).cast(), size_of::<Layout>() / 8) })
}

/// Wakes everyone who waits on `bell`, and anyone who is about to.
pub fn ring(bell: &AtomicU32) {
    bell.fetch_add(1, SeqCst);
    // SAFETY: the kernel only uses the address as a key.
    unsafe { libc::syscall(libc::SYS_futex, bell.as_ptr(), libc::FUTEX_WAKE, i32::MAX) };
}

/// Rings the bells at these offsets of a ledger that is not to be trusted. Only the kernel touches the mapping, so
/// a truncation is an error and no signal.
pub fn ring_from_outside(file: &File, offsets: impl Iterator<Item = usize>) -> io::Result<()> {
    let (length, access) = (size_of::<Layout>(), libc::PROT_READ | libc::PROT_WRITE);
    let add_one = libc::FUTEX_OP(libc::FUTEX_OP_ADD, 1, libc::FUTEX_OP_CMP_EQ, 0);
    // SAFETY: a new mapping at an address of the kernel's choice overlaps nothing. The addresses that the kernel is
    // given lie inside it, and nothing else knows of it when it is removed.
    unsafe {
        let start = libc::mmap(ptr::null_mut(), length, access, libc::MAP_SHARED, file.as_raw_fd(), 0);
        if start == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        for bell in offsets.filter(|offset| *offset < length).map(|offset| start.byte_add(offset)) {
            libc::syscall(libc::SYS_futex, bell, libc::FUTEX_WAKE_OP, i32::MAX, 0usize, bell, add_one);
        }
        libc::munmap(start, length);
    }
    fence(SeqCst);
    Ok(())
}

/// Sleeps until `bell` no longer reads `heard`, for `timeout` at most. It may return early.
pub fn listen(bell: &AtomicU32, heard: u32, timeout: Duration) {
    let timeout = libc::timespec { tv_sec: timeout.as_secs() as i64, tv_nsec: timeout.subsec_nanos().into() };
    // SAFETY: both pointers are valid for the call, and the kernel writes through neither.
    unsafe { libc::syscall(libc::SYS_futex, bell.as_ptr(), libc::FUTEX_WAIT, heard, &raw const timeout) };
}

/// The kernel's `robust_list_head`, and the list's one entry.
#[repr(C)]
struct RobustList {
    first: usize,
    futex_offset: isize,
    pending: usize,
    entry_next: usize,
}

/// Asks the kernel to mark the low half of `word` when this thread ends, if it then holds the thread's
/// id, which is returned. This is the mechanism of a robust mutex, without glibc's list pointers in
/// memory that other processes can damage. It replaces the thread's own robust list.
pub fn watch(word: &'static AtomicU64) -> io::Result<u32> {
    let list = Box::leak(Box::new(RobustList { first: 0, futex_offset: 0, pending: 0, entry_next: 0 }));
    list.first = &raw const list.entry_next as usize;
    list.entry_next = &raw const *list as usize;
    list.futex_offset = (word.as_ptr() as usize).wrapping_sub(list.first) as isize;
    // SAFETY: the list and the word live forever, and the head is the three words that the kernel expects.
    match unsafe { libc::syscall(libc::SYS_set_robust_list, &raw const *list, 3 * size_of::<usize>()) } {
        // SAFETY: gettid takes no arguments.
        0 => Ok(unsafe { libc::syscall(libc::SYS_gettid) } as u32),
        _ => Err(io::Error::last_os_error()),
    }
}
