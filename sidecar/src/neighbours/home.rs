//! What a card's arbiter sees of one user's runs, and what it does to them.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{fs, io};

use gpuslice_api::{Allowance, Bytes, CardUuid, Folder};
use gpuslice_ledger::read_grant;
use gpuslice_lending::{Card, Home, Pod};
use nvml_wrapper::Nvml;
use nvml_wrapper::enums::device::UsedGpuMemory;

use crate::{cards, mark, stage, verdicts};

/// How often the runs and the driver's list of processes are looked up, unless one has stirred the arbiter.
const SURVEY_EVERY: Duration = Duration::from_secs(1);

pub struct AmongRuns {
    card: CardUuid,
    is_in_office: fn() -> bool,
    nvml: Option<Nvml>,
    surveyed: Option<Instant>,
    /// Each run's processes that the driver lists, with what they hold.
    runs: BTreeMap<PathBuf, Vec<(u32, Bytes)>>,
}

impl AmongRuns {
    pub fn new(card: CardUuid, is_in_office: fn() -> bool) -> Self {
        Self { card, is_in_office, nvml: cards::nvml().ok(), surveyed: None, runs: BTreeMap::new() }
    }

    fn survey(&mut self) {
        let device = self.nvml.as_ref().and_then(|nvml| nvml.device_by_uuid(self.card.to_string()).ok());
        let listed = device.and_then(|device| device.running_compute_processes().ok()).unwrap_or_default();
        let marked = listed.into_iter().filter_map(|process| match process.used_gpu_memory {
            UsedGpuMemory::Used(bytes) => Some((mark::on(process.pid)?, (process.pid, Bytes::new(bytes)))),
            UsedGpuMemory::Unavailable => None,
        });
        let marked: Vec<_> = marked.collect();
        let with_processes = |run: super::Neighbour| {
            let own = marked.iter().filter(|(mark, _)| *mark == mark::of(&run.folder));
            (run.folder.root().to_owned(), own.map(|(_, process)| *process).collect())
        };
        self.runs = super::on(|card| card == self.card).into_iter().map(with_processes).collect();
        self.surveyed = Some(Instant::now());
    }

    fn processes(&self, run: &Pod) -> impl Iterator<Item = (u32, Bytes)> {
        self.runs.get(run.folder.root()).into_iter().flatten().copied()
    }
}

/// The descendants of a process that still run its program.
fn forks_of(pid: u32) -> Vec<u32> {
    let program = |pid: u32| fs::read_link(format!("/proc/{pid}/exe")).ok();
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let lists: Vec<String> =
        threads.flat_map(|thread| fs::read_to_string(thread.path().join("children"))).collect();
    let children = lists.iter().flat_map(|list| list.split_whitespace()).flat_map(str::parse::<u32>);
    let forks = children.filter(|child| program(*child) == program(pid));
    forks.flat_map(|fork| forks_of(fork).into_iter().chain([fork])).collect()
}

impl Home for AmongRuns {
    fn pods(&mut self, was_stirred: bool) -> Vec<Pod> {
        if was_stirred || self.surveyed.is_none_or(|last| last.elapsed() >= SURVEY_EVERY) {
            self.survey();
        }
        let folders = self.runs.keys().map(Folder::at).filter(|_| (self.is_in_office)());
        folders.filter_map(|folder| Some(Pod { grant: read_grant(&folder).ok()?, folder })).collect()
    }

    fn card(&mut self) -> Option<Card> {
        let nvml = self.nvml.take().or_else(|| cards::nvml().ok())?;
        let memory = nvml.device_by_uuid(self.card.to_string()).ok()?.memory_info().ok()?;
        self.nvml = Some(nvml);
        Some(Card {
            capacity: Bytes::new(memory.total) - Bytes::new(memory.reserved),
            free: Bytes::new(memory.free),
        })
    }

    fn audited(&mut self, run: &Pod) -> Bytes {
        self.processes(run).map(|(_, bytes)| bytes).sum()
    }

    fn allow(&mut self, run: &Pod, card: usize, allowance: Allowance) -> io::Result<()> {
        stage::amend(&run.folder, |grant| {
            grant.allow(card, allowance);
            Ok(())
        })
        .map_err(io::Error::other)
    }

    /// A program's terminal is its own, and `status` shows a pause.
    fn paused(&mut self, _: &Pod, _: Option<&Pod>) {}

    fn evict(&mut self, run: &Pod, needed_by: &Pod) {
        let why = format!(
            "is killed: it did not give back borrowed memory that the run in {} needs",
            needed_by.folder.root().display()
        );
        let processes = self.runs.get_mut(run.folder.root()).map(std::mem::take).unwrap_or_default();
        let holders = processes.into_iter().map(|(pid, _)| pid).filter(|pid| mark::is_on(*pid, &run.folder));
        // The driver keeps a process's memory while a child that it forked lives.
        for pid in holders.flat_map(|pid| forks_of(pid).into_iter().chain([pid])) {
            verdicts::kill(pid, &why);
        }
    }
}
