//! Events for pods that are paused, and the eviction of those that will not give memory back.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use gpuslice_lending::Pod;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use crate::node::core::Core;
use crate::node::core::api::{Action, END_GRACE, Notice};
use crate::node::core::audit::process;

const PAUSED: Action = Action::Warn("GpuPaused");
const EVICTED: Action = Action::Warn("GpuLoanEviction");
/// The least time between two notices of one kind about one pod.
const QUIET: Duration = Duration::from_secs(60);
const KILL_EVERY: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Teller {
    told: BTreeMap<(PathBuf, Action), Instant>,
    killed: Option<Instant>,
}

impl Teller {
    pub fn paused(&mut self, core: &Core, pod: &Pod, needed_by: Option<&Pod>) {
        let cause = match needed_by {
            Some(other) => format!("{} needs the GPU memory that this pod had borrowed", name(core, other)),
            None => "its limit or the card no longer has room for the GPU memory that it had borrowed".into(),
        };
        let message = format!(
            "Paused, because {cause}. Its data waits in host memory, and it goes on when there is room. To have the \
             memory at all times, raise the annotation gpuslice.io/memory."
        );
        self.tell(core, pod, PAUSED, message);
    }

    pub fn evict(&mut self, core: &Core, pod: &Pod, needed_by: &Pod) {
        let message = format!(
            "Evicted, because {} needs GPU memory that this pod had borrowed and did not give back in time.",
            name(core, needed_by)
        );
        self.tell(core, pod, Action::End, message.clone());
        let is_due = self.tell(core, pod, EVICTED, message).elapsed() >= END_GRACE;
        if is_due && self.killed.is_none_or(|last| last.elapsed() >= KILL_EVERY) {
            self.killed = Some(Instant::now());
            kill_on_cards(core, pod.folder.root());
        }
    }

    /// Returns when the pod was last told of this kind of thing.
    fn tell(&mut self, core: &Core, pod: &Pod, action: Action, message: String) -> Instant {
        self.told.retain(|_, at| at.elapsed() < QUIET);
        *self.told.entry((pod.folder.root().into(), action)).or_insert_with(|| {
            let name = name(core, pod);
            if action != Action::End {
                tracing::warn!("{name}: {message}");
            }
            let store = core.store();
            let own = store.entries().iter().find(|entry| entry.folder == pod.folder.root());
            if let Some((api, owner)) =
                core.api.as_ref().zip(own.and_then(|entry| entry.pairing.owner.as_ref()))
            {
                api.send(Notice { pod: name, uid: owner.uid.clone(), action, message });
            }
            Instant::now()
        })
    }
}

fn name(core: &Core, pod: &Pod) -> String {
    let store = core.store();
    let own = store.entries().iter().find(|entry| entry.folder == pod.folder.root());
    own.and_then(|entry| entry.pod.clone()).unwrap_or_else(|| "a new pod".into())
}

/// Kills those of a pod's processes that the driver lists. Each is held by a descriptor before it is looked up, so
/// that the signal cannot reach another that has since got its pid.
fn kill_on_cards(core: &Core, folder: &Path) {
    let (cards, entries) = (core.cards.borrow().clone(), core.store().entries().to_vec());
    for pid in cards.iter().flat_map(|card| &card.processes).map(|listed| listed.pid) {
        let Some(target) = i32::try_from(pid).ok().and_then(Pid::from_raw) else { continue };
        let held = pidfd_open(target, PidfdFlags::empty());
        let found = process::Finder::default().find_all(Path::new("/proc"), [pid].into_iter(), &entries);
        let owner = found.get(&pid).and_then(|found| entries.get(found.entry?));
        if owner.is_some_and(|entry| entry.folder == folder)
            && let Err(error) = held.and_then(|held| pidfd_send_signal(held, Signal::KILL))
        {
            tracing::warn!("cannot kill process {pid}, which keeps borrowed memory: {error}");
        }
    }
}
