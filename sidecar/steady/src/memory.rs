//! What callers and the executor share. This layout is part of the version of the engine's frames.

use std::os::fd::RawFd;
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;
use std::{io, mem};

/// The most slots of one model.
pub const MAX_SLOTS: usize = 1024;
/// A futex has one bit for each of this many waiters.
const BITS: usize = 32;

/// The start of a slot, which only its caller and the executor map. Inputs and results follow it.
#[repr(C, align(64))]
pub struct Head {
    /// The caller counts its calls here. The executor reads nothing else of the caller's but `is_asleep` and the inputs.
    pub posted: AtomicU32,
    pub is_asleep: AtomicU32,
    _own_cache_line: [u32; 14],
    /// The last call that has its results.
    pub answered: AtomicU32,
    pub is_closed: AtomicU32,
}

/// One for each model. Only the executor can write to it.
#[repr(C)]
pub struct Board {
    /// The executor sees no call until a caller writes to its socket.
    pub is_asleep: AtomicU32,
    pub open_slots: AtomicU32,
    _own_cache_line: [u32; 14],
    /// Callers sleep on these, so that one system call wakes a whole batch.
    futexes: [AtomicU32; MAX_SLOTS / BITS],
}

/// Some of a model's slots, by their numbers.
#[derive(Default)]
pub struct Sleepers([u32; MAX_SLOTS / BITS]);

impl Sleepers {
    pub fn add(&mut self, number: usize) {
        self.0[number / BITS] |= 1 << (number % BITS);
    }
}

impl Board {
    pub fn wake(&self, sleepers: &mut Sleepers) {
        for (futex, bits) in self.futexes.iter().zip(&mut sleepers.0).filter(|(_, bits)| **bits != 0) {
            futex.fetch_add(1, SeqCst);
            let _ = call_futex(futex, libc::FUTEX_WAKE_BITSET, i32::MAX as u32, None, mem::take(bits));
        }
    }

    /// Sleeps until `is_due` holds or the time has passed. A signal is an error.
    pub fn sleep(&self, number: usize, time: Duration, is_due: impl Fn() -> bool) -> io::Result<()> {
        let (futex, deadline) = (&self.futexes[number / BITS], deadline(time));
        loop {
            let seen = futex.load(SeqCst);
            if is_due() {
                return Ok(());
            }
            match call_futex(futex, libc::FUTEX_WAIT_BITSET, seen, Some(&deadline), 1 << (number % BITS)) {
                Err(error) if error.kind() == io::ErrorKind::TimedOut => return Ok(()),
                Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(error),
                _ => {}
            }
        }
    }
}

fn deadline(after: Duration) -> libc::timespec {
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: It writes only to `now`.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut now) };
    let then = Duration::new(now.tv_sec as u64, now.tv_nsec as u32) + after;
    libc::timespec { tv_sec: then.as_secs() as i64, tv_nsec: then.subsec_nanos().into() }
}

fn call_futex(
    futex: &AtomicU32,
    operation: i32,
    value: u32,
    deadline: Option<&libc::timespec>,
    bits: u32,
) -> io::Result<()> {
    let deadline = deadline.map_or(ptr::null(), ptr::from_ref);
    // SAFETY: Both pointers come from references, and these operations write to neither.
    let result =
        unsafe { libc::syscall(libc::SYS_futex, futex.as_ptr(), operation, value, deadline, 0, bits) };
    checked(result as i32).map(drop)
}

pub fn checked(result: i32) -> io::Result<i32> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// A `T` and some more bytes, in a file that cannot shrink.
pub struct Mapping<T> {
    start: NonNull<T>,
    size: usize,
}

impl Mapping<Head> {
    pub fn slot(file: RawFd, size: usize) -> io::Result<Self> {
        Self::new(file, size, libc::PROT_READ | libc::PROT_WRITE)
    }

    /// The address of `size` bytes of its inputs and results.
    pub fn bytes(&self, offset: usize, size: usize) -> *mut u8 {
        assert!(offset + size <= self.size - size_of::<Head>());
        self.start.as_ptr().wrapping_add(1).cast::<u8>().wrapping_add(offset)
    }
}

impl Mapping<Board> {
    pub fn board(file: RawFd, is_writable: bool) -> io::Result<Self> {
        Self::new(file, 0, if is_writable { libc::PROT_READ | libc::PROT_WRITE } else { libc::PROT_READ })
    }
}

impl<T> Mapping<T> {
    /// A new file is given its size.
    fn new(file: RawFd, more: usize, protection: i32) -> io::Result<Self> {
        let size = size_of::<T>() + more;
        // SAFETY: These take no pointer, and the mapping replaces no other.
        let start = unsafe {
            checked(libc::ftruncate(file, size as i64))?;
            libc::mmap(ptr::null_mut(), size, protection, libc::MAP_SHARED, file, 0)
        };
        let start = NonNull::new(start.cast()).filter(|_| start != libc::MAP_FAILED);
        Ok(Self { start: start.ok_or_else(io::Error::last_os_error)?, size })
    }
}

impl<T> std::ops::Deref for Mapping<T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: It is mapped until the drop. In a head or a board, any bytes are valid, and all that is used is atomic.
        unsafe { self.start.as_ref() }
    }
}

impl<T> Drop for Mapping<T> {
    fn drop(&mut self) {
        // SAFETY: Nothing borrows it any more.
        unsafe { libc::munmap(self.start.as_ptr().cast(), self.size) };
    }
}

// SAFETY: A mapping belongs to no thread.
unsafe impl<T: Sync> Send for Mapping<T> {}
