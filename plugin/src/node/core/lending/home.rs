//! What a card's arbiter sees of the node, and what it does there.

use std::collections::BTreeSet;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use gpuslice_api::{Allowance, Bytes, CardUuid, Folder};
use gpuslice_lending::{Card, Home, Pod};
use nvml_wrapper::Nvml;

use super::telling::Teller;
use crate::complaint::Complaint;
use crate::node::core::store::Entry;
use crate::node::core::{Core, monitor};

pub struct OnNode {
    core: Arc<Core>,
    card: CardUuid,
    driver_dir: Option<PathBuf>,
    nvml: Option<Nvml>,
    /// The folders of the card's pods.
    folders: BTreeSet<PathBuf>,
    teller: Teller,
    complaint: Complaint,
}

impl OnNode {
    pub fn new(core: Arc<Core>, card: CardUuid, driver_dir: Option<PathBuf>) -> Self {
        let (nvml, folders, teller, complaint) = Default::default();
        Self { core, card, driver_dir, nvml, folders, teller, complaint }
    }

    fn read_card(&mut self) -> anyhow::Result<Card> {
        let nvml = self.nvml.take().map_or_else(|| monitor::start(self.driver_dir.as_deref()), Ok)?;
        let memory = nvml.device_by_uuid(self.card.to_string())?.memory_info()?;
        self.nvml = Some(nvml);
        let held_back = self.core.slicing.hold_back;
        let capacity = Bytes::new(memory.total) - Bytes::new(memory.reserved) - held_back;
        Ok(Card { capacity, free: Bytes::new(memory.free) })
    }
}

/// An ended pod's folder lingers, while a new pod may already have its slices.
fn current(entries: &[Entry], card: CardUuid) -> BTreeSet<PathBuf> {
    let (mut reused, mut folders) = (BTreeSet::new(), BTreeSet::new());
    for entry in entries.iter().rev().filter(|entry| entry.grant.index_of(card).is_some()) {
        if !entry.pairing.slices.iter().any(|id| reused.contains(id)) {
            folders.insert(entry.folder.clone());
        }
        reused.extend(&entry.pairing.slices);
    }
    folders
}

impl Home for OnNode {
    fn pods(&mut self, was_stirred: bool) -> Vec<Pod> {
        let store = self.core.store();
        if was_stirred {
            self.folders = current(store.entries(), self.card);
        }
        let entries = store.entries().iter().filter(|entry| self.folders.contains(&entry.folder));
        entries.map(|entry| Pod { folder: Folder::at(&entry.folder), grant: entry.grant.clone() }).collect()
    }

    fn card(&mut self) -> Option<Card> {
        let card = self.read_card();
        card.inspect_err(|error| self.complaint.raise(format!("lending nothing of {}: {error:#}", self.card)))
            .ok()
    }

    fn audited(&mut self, pod: &Pod) -> Bytes {
        let findings = self.core.findings.borrow();
        let own = findings
            .pods
            .iter()
            .filter(|found| found.entry.folder.as_os_str() == pod.folder.root().as_os_str());
        own.flat_map(|found| &found.shares)
            .filter(|share| share.uuid == self.card)
            .map(|share| share.audited)
            .sum()
    }

    fn allow(&mut self, pod: &Pod, card: usize, allowance: Allowance) -> io::Result<()> {
        let stored = self.core.store().allow(pod.folder.root(), card, allowance);
        stored.inspect_err(|error| self.complaint.raise(format!("cannot store an allowance: {error}")))
    }

    fn paused(&mut self, pod: &Pod, needed_by: Option<&Pod>) {
        self.teller.paused(&self.core, pod, needed_by);
    }

    fn evict(&mut self, pod: &Pod, needed_by: &Pod) {
        self.teller.evict(&self.core, pod, needed_by);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::node::core::store::tests::entry;

    #[test]
    fn a_pod_whose_slices_were_given_again_has_no_claim() {
        let entries = [entry("ended", "ab", ""), entry("old", "c", ""), entry("new", "bd", "")];
        assert_eq!(current(&entries, CardUuid([0; 16])), ["old", "new"].map(PathBuf::from).into());
        assert_eq!(current(&entries, CardUuid([1; 16])), BTreeSet::new());
    }
}
