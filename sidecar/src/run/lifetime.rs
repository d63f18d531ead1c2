//! Telling a run's sidecar when the run is over.

use std::time::{Duration, Instant};

use gpuslice_ledger::Stat;

use crate::pod::Pod;
use crate::runs::has_members;

/// How often the machine's processes are searched, while a command's children outlive it.
const SEARCH_EVERY: Duration = Duration::from_millis(500);

pub struct Lifetime {
    command: u32,
    next_search: Instant,
    found_nobody: bool,
}

impl Lifetime {
    pub fn of(command: u32) -> Self {
        Self { command, next_search: Instant::now(), found_nobody: false }
    }

    pub fn is_over(&mut self, pod: &Pod) -> bool {
        if Instant::now() < self.next_search || Stat::of(self.command).is_ok_and(|stat| !stat.zombie) {
            return false;
        }
        // A search can miss a process that forks and exits under it, so it takes two in a row.
        let found_nobody_before = std::mem::replace(&mut self.found_nobody, !has_members(pod));
        self.next_search = Instant::now() + if self.found_nobody { SEARCH_EVERY / 20 } else { SEARCH_EVERY };
        found_nobody_before && self.found_nobody
    }
}
