//! How much host memory the process has, and giving the free part of its heap back.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use gpuslice_api::Bytes;
use gpuslice_ledger::now;

/// Trimming should take a twentieth of the time at most.
const REST_FACTOR: u32 = 20;
const LEAST_REST: Duration = Duration::from_millis(250);

/// A time before which something is not done again, in microseconds.
pub struct Rest(AtomicU64);

impl Rest {
    pub const fn new() -> Self {
        Self(AtomicU64::new(0))
    }

    pub fn is_over(&self) -> bool {
        now().as_micros() as u64 >= self.0.load(Relaxed)
    }

    pub fn begin(&self, length: Duration) {
        self.0.store((now() + length).as_micros() as u64, Relaxed);
    }
}

pub static TRIM_REST: Rest = Rest::new();

pub fn resident() -> Bytes {
    size_in_statm(1)
}

/// The private memory that the process could fill with no further call.
pub fn writable() -> Bytes {
    size_in_statm(5)
}

fn size_in_statm(field: usize) -> Bytes {
    let statm = std::fs::read_to_string("/proc/self/statm").unwrap_or_default();
    pages(statm.split(' ').nth(field).and_then(|count| count.parse().ok()).unwrap_or(0))
}

/// Whether `ulimit -v` is set.
pub fn addresses_are_limited() -> bool {
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: libc::RLIM_INFINITY };
    // SAFETY: the record outlives the call.
    unsafe { libc::getrlimit(libc::RLIMIT_AS, &mut limit) };
    limit.rlim_cur != libc::RLIM_INFINITY
}

fn pages(count: u64) -> Bytes {
    // SAFETY: sysconf takes only an integer.
    Bytes::new(unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as u64).times(count)
}

/// What the kernel tells of this process's memory for the price of one call, with no file opened.
pub struct Usage {
    /// Resident memory has never been more. It outlasts an exec, so it may be a larger program's.
    pub peak: Bytes,
    /// Rises whenever resident memory does. Page faults show that below the peak, and the peak shows huge pages.
    pub growth: Bytes,
}

impl Usage {
    pub fn now() -> Self {
        // SAFETY: zeros are a valid record, and it outlives the call.
        let usage = unsafe {
            let mut usage: libc::rusage = std::mem::zeroed();
            libc::getrusage(libc::RUSAGE_SELF, &mut usage);
            usage
        };
        let peak = Bytes::new(1024).times(usage.ru_maxrss as u64);
        Self { peak, growth: peak + pages(usage.ru_minflt as u64) }
    }
}

/// Gives glibc's free pages to the kernel. If the program has its own allocator there are few.
pub fn trim() {
    let began = now();
    // SAFETY: it takes only an integer, and no lock of the allocator's is held here.
    unsafe { libc::malloc_trim(0) };
    TRIM_REST.begin((now().saturating_sub(began) * REST_FACTOR).max(LEAST_REST));
}
