//! Dividing the card. Memory goes first to what would cost the most to do without.

use std::cmp::Reverse;

use gpuslice_api::Bytes;

use crate::claim::Claim;

/// What a borrower gets beyond its request if nobody is using it, so that it need not ask for every small block.
const SLACK: Bytes = Bytes::mib(128);

/// What borrowers leave free when they grow. The driver takes memory with no warning, as when it loads a kernel.
pub const HEADROOM: Bytes = Bytes::mib(256);

/// What one pod should come to have.
#[derive(Clone, Copy, Debug, Default)]
pub struct Share {
    pub bytes: Bytes,
    /// It is busy, and what it needs must wait for its turn.
    pub is_left_out: bool,
    /// It needs more than any turn could give.
    pub is_denied: bool,
}

struct Division<'a> {
    claims: &'a [Claim],
    shares: Vec<Share>,
    left: Bytes,
}

/// The pods in the order in which their requests are served.
pub fn queue(claims: &[Claim]) -> Vec<usize> {
    let mut pods: Vec<usize> = (0..claims.len()).collect();
    pods.sort_by_key(|pod| (Reverse(claims[*pod].terms.priority), claims[*pod].history.ticket));
    pods
}

/// The pods in the order in which they keep what they hold.
fn retention_order(claims: &[Claim]) -> Vec<usize> {
    let mut pods = queue(claims);
    pods.sort_by_key(|pod| {
        let claim = &claims[*pod];
        Reverse((claim.is_busy, claim.terms.priority, (!claim.is_busy).then_some(claim.history.last_active)))
    });
    pods
}

pub fn divide(pool: Bytes, claims: &[Claim]) -> Vec<Share> {
    // Owners come first, even where strangers have left too little.
    let shares: Vec<Share> =
        claims.iter().map(|claim| Share { bytes: claim.own(), ..Share::default() }).collect();
    let left = pool - shares.iter().map(|share| share.bytes).sum();
    let (mut division, in_order) = (Division { claims, shares, left }, retention_order(claims));
    division.offer(&in_order, |claim| claim.fixed);
    division.admit_busy_borrowers(pool);
    if claims.iter().any(|claim| claim.is_busy) && claims.iter().any(|claim| claim.need > claim.memory) {
        division.left -= HEADROOM;
    }
    division.admit_lesser_needs();
    // Then what is lying on the card: what only a park would move, what is within budgets, and the rest.
    division.offer(&in_order, |claim| claim.slow.min(claim.memory));
    division.offer(&in_order, |claim| claim.used.min(claim.memory));
    division.offer(&in_order, |claim| claim.used);
    // Then room that nobody is using. Lenders keep what they have before any gets more, as each change is a write.
    let mut busy = in_order.clone();
    busy.retain(|pod| claims[*pod].is_busy && division.shares[*pod].bytes >= claims[*pod].need);
    division.offer(&busy, |claim| match claim.is_waiting && claim.borrows {
        true => claim.need + SLACK,
        false => claim.allowed.min(claim.need + SLACK),
    });
    division.offer(&in_order, |claim| claim.allowed.min(claim.memory));
    division.offer(&in_order, |claim| claim.memory);
    division.offer(&busy, |claim| claim.allowed);
    division.shares
}

impl Division<'_> {
    /// Gives each of these pods as much as there is, up to its `mark`.
    fn offer(&mut self, pods: &[usize], mark: impl Fn(&Claim) -> Bytes) {
        for pod in pods {
            let (claim, share) = (&self.claims[*pod], &mut self.shares[*pod]);
            let more = (mark(claim).min(claim.limit) - share.bytes).min(self.left);
            share.bytes += more;
            self.left -= more;
        }
    }

    /// One process that waits for a turn does not hold up the others of its pod.
    fn admit_lesser_needs(&mut self) {
        for pod in queue(self.claims) {
            if self.claims[pod].lesser_need - self.shares[pod].bytes <= self.left {
                self.offer(&[pod], |claim| claim.lesser_need);
            }
        }
    }

    /// A process can use none of its memory until it has all of it, so a borrower gets its whole need or waits.
    fn admit_busy_borrowers(&mut self, pool: Bytes) {
        let claims = self.claims;
        let for_lending = pool - claims.iter().map(|claim| claim.kept).sum();
        for pod in queue(claims).into_iter().filter(|pod| claims[*pod].is_busy) {
            let (claim, share) = (&claims[pod], &mut self.shares[pod]);
            let need = claim.need.min(claim.limit);
            let margin = if claim.grows && need > claim.memory { HEADROOM } else { Bytes::ZERO };
            if need <= share.bytes || need + margin - share.bytes <= self.left {
                self.offer(&[pod], |claim| need.max(claim.history.peak.min(claim.allowed)));
            } else {
                share.is_denied = need + margin > for_lending + claim.kept;
                share.is_left_out = !share.is_denied;
            }
        }
    }
}
