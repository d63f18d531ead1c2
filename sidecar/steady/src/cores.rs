//! How much a process may spin. In a container with a CPU limit, spinning spends time that its work needs.

/// With fewer cores than this, nobody spins.
const FEWEST: usize = 4;

#[derive(Clone, Copy)]
pub struct Cores {
    /// Those that this process may keep busy.
    allowed: usize,
    /// Those that it may run on.
    present: usize,
}

/// How a caller waits for an answer that is about to come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    Spin,
    /// It stays awake, and gives its core to any process that wants it.
    Yield,
    Sleep,
}

impl Cores {
    pub fn find() -> Self {
        // SAFETY: Zeros are an empty set, and the call writes no more than its size.
        let present = unsafe {
            let mut set: libc::cpu_set_t = std::mem::zeroed();
            libc::sched_getaffinity(0, size_of_val(&set), &mut set);
            libc::CPU_COUNT(&set) as usize
        };
        Self { allowed: std::thread::available_parallelism().map_or(0, usize::from), present }
    }

    pub fn can_spare_one(self) -> bool {
        self.allowed >= FEWEST
    }

    pub fn wait_among(self, callers: usize) -> Wait {
        if !self.can_spare_one() {
            Wait::Sleep
        } else if 2 * callers <= self.allowed {
            Wait::Spin
        } else if self.allowed == self.present {
            Wait::Yield
        } else {
            Wait::Sleep
        }
    }
}

#[test]
fn callers_stay_awake_only_within_their_cpu_limit() {
    for (allowed, present, callers, wait) in [
        (2, 2, 1, Wait::Sleep),
        (2, 64, 1, Wait::Sleep),
        (8, 64, 4, Wait::Spin),
        (8, 64, 5, Wait::Sleep),
        (16, 16, 8, Wait::Spin),
        (16, 16, 40, Wait::Yield),
    ] {
        assert_eq!(Cores { allowed, present }.wait_among(callers), wait);
    }
}
