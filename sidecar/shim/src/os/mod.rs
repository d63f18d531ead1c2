//! Being a guest in another program's process: its errno, signals, standard error and forks.

mod allocator;
pub mod arch;
pub mod caller;
pub mod cgroup;
pub mod duty;
pub mod heap;
pub mod loader;
pub mod pages;
pub mod sockets;
pub mod uninherited;
#[cfg(panic = "abort")]
mod unwinder;

use std::ffi::c_void;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{fmt, io, mem, ptr};

use gpuslice_ledger::now;

/// The driver and Python both run on our threads. Only the pages that they touch cost memory.
const THREAD_STACK: usize = 8 << 20;
const GO_BETWEEN_STACK: usize = 256 << 10;

/// Runs `work` and leaves `errno` as it was.
pub fn keeping_errno<T>(work: impl FnOnce() -> T) -> T {
    // SAFETY: the location is this thread's own, and valid while the thread lives.
    unsafe {
        let errno = libc::__errno_location();
        let before = *errno;
        let result = work();
        *errno = before;
        result
    }
}

/// Runs `work` with every signal blocked in this thread.
pub fn without_signals<T>(work: impl FnOnce() -> T) -> T {
    // SAFETY: zeros are a valid signal set, and both sets outlive the calls.
    unsafe {
        let [mut all, mut before]: [libc::sigset_t; 2] = mem::zeroed();
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        let result = work();
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, ptr::null_mut());
        result
    }
}

/// Writes one line to standard error, in one write and with no lock. A closed pipe raises no SIGPIPE.
pub fn say(message: fmt::Arguments) {
    let line = format!("gpuslice: {message}\n");
    // SAFETY: the buffer, the set and the timeout outlive the calls that read them.
    without_signals(|| unsafe {
        let failed = libc::write(libc::STDERR_FILENO, line.as_ptr().cast(), line.len()) < 0;
        if failed && io::Error::last_os_error().kind() == io::ErrorKind::BrokenPipe {
            let mut pipe: libc::sigset_t = mem::zeroed();
            libc::sigaddset(&mut pipe, libc::SIGPIPE);
            libc::sigtimedwait(&pipe, ptr::null_mut(), &libc::timespec { tv_sec: 0, tv_nsec: 0 });
        }
    });
}

/// Starts a detached thread that takes none of the program's signals. The standard library's threads
/// need the loader's lock to start, which a caller in a library's constructor holds while it waits for us.
pub fn spawn<F: FnOnce() + Send + 'static>(name: &'static std::ffi::CStr, work: F) -> io::Result<()> {
    extern "C" fn run<F: FnOnce()>(job: *mut c_void) -> *mut c_void {
        // SAFETY: `spawn` made this box for this thread alone, and the name is a short C string.
        let work = unsafe {
            let (name, work) = *Box::from_raw(job.cast::<(&std::ffi::CStr, F)>());
            libc::prctl(libc::PR_SET_NAME, name.as_ptr());
            work
        };
        work();
        ptr::null_mut()
    }
    let job = Box::into_raw(Box::new((name, work)));
    // SAFETY: the attributes are initialised before use, and the box goes to the thread or is freed here.
    without_signals(|| unsafe {
        let (mut attributes, mut thread) = mem::zeroed();
        libc::pthread_attr_init(&mut attributes);
        libc::pthread_attr_setstacksize(&mut attributes, THREAD_STACK);
        libc::pthread_attr_setdetachstate(&mut attributes, libc::PTHREAD_CREATE_DETACHED);
        let code = libc::pthread_create(&mut thread, &attributes, run::<F>, job.cast());
        libc::pthread_attr_destroy(&mut attributes);
        if code == 0 {
            return Ok(());
        }
        drop(Box::from_raw(job));
        Err(io::Error::from_raw_os_error(code))
    })
}

/// Runs `work` in a short-lived process that shares this one's memory, while the calling thread is suspended.
/// The program gets no SIGCHLD and no child to wait for. If no process can be started, `work` is not run.
///
/// # Safety
/// `work` may do only what a child of `vfork` may.
pub unsafe fn in_a_go_between(mut work: &mut dyn FnMut()) {
    extern "C" fn run(work: *mut c_void) -> libc::c_int {
        // SAFETY: this is the pointer that was passed below, whose owner is suspended.
        unsafe { (*work.cast::<&mut dyn FnMut()>())() };
        0
    }
    let mut stack = vec![0u128; GO_BETWEEN_STACK / size_of::<u128>()];
    // SAFETY: this thread is suspended until the go-between has ended, so its stack and work outlive it.
    without_signals(|| unsafe {
        let flags = libc::CLONE_VM | libc::CLONE_VFORK;
        let pid = libc::clone(run, stack.as_mut_ptr_range().end.cast(), flags, (&raw mut work).cast());
        if pid > 0 {
            libc::waitpid(pid, ptr::null_mut(), libc::__WCLONE);
        }
    });
}

/// Takes a lock. Nothing unwinds here, so none is ever poisoned.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Looks at `condition` every millisecond until it holds, for `limit` at most. Returns whether it did.
pub fn within(limit: Duration, mut condition: impl FnMut() -> bool) -> bool {
    let deadline = now() + limit;
    while !condition() {
        if now() >= deadline {
            return false;
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    true
}

/// A value that is set once, with no lock, and that a forked child can do without: its locks may be
/// held by threads that the child does not have.
pub struct Leaked<T>(AtomicPtr<T>);

impl<T: Sync> Leaked<T> {
    pub const fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()))
    }

    pub fn get(&self) -> Option<&'static T> {
        // SAFETY: the pointer is null, or came from a box that is never freed.
        unsafe { self.0.load(Acquire).as_ref() }
    }

    /// Stores `value` unless another thread was first, and returns what is stored.
    pub fn set(&self, value: T) -> &'static T {
        let own = Box::into_raw(Box::new(value));
        let stored = self.0.compare_exchange(ptr::null_mut(), own, AcqRel, Acquire).err().unwrap_or(own);
        // SAFETY: either pointer came from a box that is never freed.
        unsafe { &*stored }
    }

    pub fn get_or_default(&self) -> &'static T
    where
        T: Default,
    {
        self.get().unwrap_or_else(|| self.set(T::default()))
    }

    pub fn forget(&self) {
        self.0.store(ptr::null_mut(), Release);
    }
}
