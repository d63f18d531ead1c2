//! The extender's picture of the cluster, as the webhooks share it to judge a placed pod's new limit.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use gpuslice_api::Bytes;

use super::card::Need;
use super::cluster::Cluster;

#[derive(Clone)]
pub struct Placed(Arc<Mutex<Cluster>>);

/// Why a pod's card cannot take a higher limit.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Overreach {
    #[error("{0} is more than the pod's card offers")]
    Size(Bytes),
    #[error(
        "the limits on the pod's card would add up to more than the chart's scheduler.maxLimitRatio allows; \
         write at most {}", .0.quantity()
    )]
    Limits(Bytes),
}

impl Placed {
    pub(super) fn of(cluster: Cluster) -> Self {
        Self(Arc::new(Mutex::new(cluster)))
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, Cluster> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A pod whose card is not known passes.
    pub fn check_limit(&self, node: &str, uid: &str, limit: Bytes) -> Result<(), Overreach> {
        let cluster = self.lock();
        for card in cluster.node(node).into_iter().flat_map(|node| node.rooms.cards()) {
            let own = card.held.iter().find(|share| share.tenant.id.uid == uid);
            let Some(share) = own.filter(|share| limit > share.limit) else { continue };
            if !card.is_large_enough(Need { slices: share.slices, cards: 1, limit: Some(limit) }) {
                return Err(Overreach::Size(limit));
            }
            let excess = card.excess(limit - share.limit);
            if !excess.is_zero() {
                return Err(Overreach::Limits((limit - excess).max(share.limit)));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::super::fixtures::{SLICE, borrowing, bounded_cluster, node, running};
    use super::*;

    #[test]
    fn a_limit_may_be_raised_as_far_as_its_own_card_and_the_bound_allow() {
        let pods = [borrowing(running("p", 4, "a", &[0]), 10), borrowing(running("q", 4, "a", &[0]), 20)];
        let check = |ratio, slices| {
            let placed = Placed::of(bounded_cluster(ratio, &[node("a", &[30, 90])], &pods));
            placed.check_limit("a", "p", SLICE.times(slices))
        };
        assert_eq!([check(None, 30), check(None, 31)], [Ok(()), Err(Overreach::Size(SLICE.times(31)))]);
        assert_eq!(
            [check(Some(1.5), 25), check(Some(1.5), 26)],
            [Ok(()), Err(Overreach::Limits(SLICE.times(25)))]
        );
        assert_eq!(check(Some(0.5), 8), Ok(()));
    }
}
