//! From shares to allowances. An allowance falls at once. It rises only into room that has been seen to be free.

use std::time::Duration;

use gpuslice_api::{Allowance, Bytes, Standing};

use crate::claim::Claim;
use crate::shares::{HEADROOM, Share, queue};

/// How long an idle borrower's own ladder gets, before its processes are told to leave by themselves.
const LADDER_TIME: Duration = Duration::from_secs(1);
/// How long an owner waits for room that nobody admits to holding. A borrower may be dying, or the audit may find one.
const SUSPICION: Duration = Duration::from_secs(5);

/// `visible` is what pods could hold together just now, and `pool` what was divided.
pub fn towards(
    shares: &[Share],
    claims: &mut [Claim],
    (visible, pool): (Bytes, Bytes),
    (now, until): (Duration, Duration),
) -> Vec<Allowance> {
    let mut amounts = within_room(shares, claims, visible);
    honour_budgets(&mut amounts, claims, now);
    let firm = firm_parts(&amounts, claims, pool);
    let allowance = |pod: usize| {
        let (claim, bytes, firm) = (&claims[pod], amounts[pod], firm[pod]);
        let until = if (claim.memory..=firm).contains(&bytes) { Duration::ZERO } else { until };
        Allowance { bytes, firm, until, standing: standing(now, claim, &shares[pod]) }
    };
    (0..claims.len()).map(allowance).collect()
}

fn within_room(shares: &[Share], claims: &[Claim], visible: Bytes) -> Vec<Bytes> {
    let kept = |(claim, share): (&Claim, &Share)| share.bytes.min(claim.allowed.max(claim.used));
    let mut amounts: Vec<Bytes> = claims.iter().zip(shares).map(kept).collect();
    let mut room = visible - claims.iter().map(|claim| claim.held).sum();
    let marks: [fn(&Claim) -> Bytes; 3] = [Claim::own, |claim| claim.need, |claim| claim.limit];
    let queue = queue(claims);
    for mark in marks {
        for pod in queue.iter().copied() {
            let more = (mark(&claims[pod]).min(shares[pod].bytes) - amounts[pod]).min(room);
            amounts[pod] += more;
            room -= more;
        }
    }
    amounts
}

/// Once no borrower is in the way, an owner has its budget even if strangers are. The driver then has the last word.
fn honour_budgets(amounts: &mut [Bytes], claims: &mut [Claim], now: Duration) {
    let could_borrow = |claim: &Claim| claim.terms.memory_limit.is_some();
    let is_clear = claims.iter().all(|claim| claim.held.max(claim.found) <= claim.memory);
    let is_plain =
        claims.iter().zip(&*amounts).all(|(claim, amount)| !could_borrow(claim) && claim.used <= *amount);
    for (claim, amount) in claims.iter_mut().zip(amounts) {
        let since = (*amount < claim.own()).then(|| claim.history.short_since.unwrap_or(now));
        let cleared = since.filter(|_| is_clear).map(|_| claim.history.cleared.unwrap_or(now));
        if cleared.is_some_and(|cleared| is_plain || now >= cleared + SUSPICION) {
            *amount = claim.own();
        }
        (claim.history.short_since, claim.history.cleared) = (since, cleared);
    }
}

/// Memory that no pod is promised needs no lease. It too changes hands in two rounds.
fn firm_parts(amounts: &[Bytes], claims: &[Claim], pool: Bytes) -> Vec<Bytes> {
    let spare = pool - HEADROOM - claims.iter().map(|claim| claim.memory).sum();
    let had = |claim: &Claim| claim.written.firm - claim.memory;
    let (mut left, mut unheld) = (spare, spare - claims.iter().map(had).sum());
    let firm = |(claim, amount): (&Claim, &Bytes)| {
        let part = (*amount - claim.memory).min(had(claim) + unheld).min(left);
        unheld -= part - had(claim);
        left -= part;
        claim.memory + part
    };
    claims.iter().zip(amounts).map(firm).collect()
}

fn standing(now: Duration, claim: &Claim, share: &Share) -> Standing {
    let is_slow = claim.used > claim.memory && claim.history.has_owed_for(now, LADDER_TIME);
    if claim.used > share.bytes {
        let must_pause = claim.is_busy || is_slow || claim.used > claim.limit;
        if must_pause { Standing::Paused } else { Standing::Queued }
    } else if share.is_denied {
        Standing::Denied
    } else if claim.need > share.bytes {
        Standing::Queued
    } else {
        Standing::Served
    }
}
