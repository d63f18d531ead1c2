//! Removes the folders of pods that have ended. The kubelet has no call that says so.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, ensure};

use super::Node;
use super::owners::{self, Holder};
use super::store::Store;
use crate::complaint::Complaint;

const PERIOD: Duration = Duration::from_secs(10);

/// Sweeps for ever. `own_pod` is the pod that the plugin runs in.
pub async fn keep(node: &Node, own_pod: Option<&str>) {
    let mut suspects = BTreeSet::new();
    let mut complaint = Complaint::default();
    loop {
        tokio::time::sleep(PERIOD).await;
        if node.store().entries().is_empty() {
            continue;
        }
        let holders = node.kubelet.holders().await;
        match holders.and_then(|holders| sweep(&mut node.store(), &holders, own_pod, &mut suspects)) {
            Ok(()) => complaint.clear(),
            Err(error) => complaint.raise(format!("ended pods' folders stay for now: {error:#}")),
        }
    }
}

/// A folder goes when two lists in a row show no owner: one list may be older than the folder.
fn sweep(
    store: &mut Store,
    holders: &[Holder],
    own_pod: Option<&str>,
    suspects: &mut BTreeSet<PathBuf>,
) -> anyhow::Result<()> {
    // A restarted kubelet lists nothing from the API server until it has reached it, while the pods run on.
    let informed = holders.iter().any(|holder| own_pod.is_none_or(|own| holder.pod == own));
    ensure!(informed, "the kubelet has not yet learned which pods it runs");
    let earlier = std::mem::replace(suspects, owners::unowned(store.entries(), holders));
    let mut outcome = Ok(());
    for folder in suspects.intersection(&earlier) {
        let removal = store.remove(folder).with_context(|| format!("cannot remove {}", folder.display()));
        outcome = outcome.and(removal.inspect(|()| tracing::info!("removed {}", folder.display())));
    }
    outcome
}

#[cfg(test)]
mod tests {
    use gpuslice_api::Grant;

    use super::*;
    use crate::node::pairing::Ids;

    /// Whether a folder that nobody holds survives each of these lists of pods.
    fn survives(lists: [&str; 3]) -> [bool; 3] {
        let root = tempfile::tempdir().unwrap();
        let mut store = Store::open(root.path()).unwrap();
        let folder = store.create(&Grant::new(Vec::new()).unwrap(), ["a".into()].into()).unwrap();
        let mut suspects = BTreeSet::new();
        lists.map(|pod| {
            let holders = [Holder { pod: pod.into(), slices: Ids::new(), tokens: Ids::new() }];
            let swept = sweep(&mut store, &holders, Some("plugin"), &mut suspects);
            assert_eq!(swept.is_ok(), pod == "plugin");
            folder.exists()
        })
    }

    #[test]
    fn a_folder_goes_at_the_second_list_without_its_pod() {
        assert_eq!(survives(["plugin"; 3]), [true, false, false]);
    }

    #[test]
    fn a_kubelet_that_knows_only_its_static_pods_costs_no_folder() {
        assert_eq!(survives(["etcd"; 3]), [true; 3]);
    }
}
