//! Removes the folders of pods that have ended. The kubelet has no call that says so.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Context;

use super::kubelet::Holder;
use super::owners;
use crate::node::core::store::Store;

/// How long a folder must have had no owner. One list may be older than the folder, or be made while a
/// restarted kubelet is still taking up its pods.
const GRACE: Duration = Duration::from_secs(10);

/// The folders that had no owner in the last list, and since when.
#[derive(Default)]
pub struct GarbageCollector(BTreeMap<PathBuf, Instant>);

impl GarbageCollector {
    pub fn run(&mut self, store: &mut Store, holders: &[Holder], now: Instant) -> anyhow::Result<()> {
        let unowned = owners::unowned(store.entries(), holders).into_iter();
        self.0 =
            unowned.map(|folder| (folder.clone(), self.0.get(&folder).copied().unwrap_or(now))).collect();
        let mut outcome = Ok(());
        for (folder, _) in self.0.iter().filter(|(_, since)| now - **since >= GRACE) {
            let removal = store.remove(folder).with_context(|| format!("cannot remove {}", folder.display()));
            outcome = outcome.and(removal.inspect(|()| tracing::info!("removed {}", folder.display())));
        }
        outcome
    }

    /// Starts every folder's grace again, after a time without lists.
    pub fn forget(&mut self) {
        self.0.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::node::core::store::tests::{create, open};

    /// Whether a folder survives each of these lists, half a grace apart, that do or do not have its pod.
    fn survives(listed: [bool; 4]) -> [bool; 4] {
        let root = tempfile::tempdir().unwrap();
        let mut store = open(&root);
        let folder = create(&mut store, 0);
        let slices = store.entries()[0].pairing.slices.clone();
        let holders = [Holder { pod: "p".into(), slices, ..Holder::default() }];
        let (mut collector, mut now) = (GarbageCollector::default(), Instant::now());
        listed.map(|listed| {
            now += GRACE / 2;
            collector.run(&mut store, &holders[..listed.into()], now).unwrap();
            folder.exists()
        })
    }

    #[test]
    fn a_folder_goes_once_its_pod_has_been_missing_for_the_whole_grace() {
        assert_eq!(survives([false; 4]), [true, true, false, false]);
        assert_eq!(survives([false, true, false, false]), [true; 4]);
    }
}
