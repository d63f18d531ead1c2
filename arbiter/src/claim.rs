//! What one pod asks of the card in one round, with its report held to what could be true.

use std::time::Duration;

use gpuslice_api::{Allowance, Bytes, Standing, Terms};

use crate::Tenant;
use crate::history::History;

/// How far the driver's figure may be above an honest pod's.
const AUDIT_ERROR: Bytes = Bytes::mib(256);

#[derive(Clone, Debug)]
pub struct Claim {
    pub memory: Bytes,
    pub limit: Bytes,
    pub lends: bool,
    pub terms: Terms,
    /// The allowance that its grant has, and how much of that still holds.
    pub written: Allowance,
    pub allowed: Bytes,
    /// What it may be holding by the end of this round.
    pub held: Bytes,
    pub used: Bytes,
    /// The part of that which is surely on the card.
    pub settled: Bytes,
    /// What it uses, by its word or the driver's, whichever is more.
    pub found: Bytes,
    pub slow: Bytes,
    pub fixed: Bytes,
    /// The part of its budget that no borrower can count on ever getting.
    pub kept: Bytes,
    /// What it holds and asks for together.
    pub need: Bytes,
    /// Whether that is more than it had before it was moved.
    pub grows: bool,
    /// What would let one of its waiters go on, if the first cannot. It is zero if there is no other.
    pub lesser_need: Bytes,
    pub borrows: bool,
    /// Whether it asks for more than it is allowed.
    pub is_waiting: bool,
    pub is_busy: bool,
    /// It did not give back what it was asked to, so others are asked instead.
    pub is_stubborn: bool,
    pub has_small_work: bool,
    pub history: History,
}

impl Claim {
    pub fn new(
        now: Duration,
        capacity: Bytes,
        tenant: &Tenant,
        mut history: History,
        last_ticket: &mut u64,
    ) -> Self {
        let (bounds, report) = (tenant.bounds, tenant.report.unwrap_or_default());
        let (memory, written) = (bounds.memory, bounds.allowance);
        let limit = if tenant.report.is_some() { bounds.limit } else { memory };
        // What the driver takes past the limit by itself is no loan. It shows as room that the card has lost.
        let was_lowered = written.bytes > limit || written.standing == Standing::Paused;
        let used = report.used.min(if was_lowered { capacity } else { limit });
        let allowed = written.bytes.min(bounds.allowed(now));
        let reach = if report.borrows { limit } else { memory.max(allowed).min(limit) };
        let need = used.max((used + report.wanted).min(reach));
        let is_waiting = need > used.max(allowed);
        // Only a borrower is held to the driver's figure here. The audit deals with the others.
        let found =
            if bounds.limit > memory || was_lowered { used.max(tenant.audited - AUDIT_ERROR) } else { used };
        // A lender whose lease has ended is about to take its budget back without asking.
        let held = used.max(allowed).max(if now >= written.until { memory } else { Bytes::ZERO });

        let is_returning = report.is_moving && used <= allowed && written.standing == Standing::Served;
        let is_busy = history.note_activity(now, report.last_active, !report.wanted.is_zero(), is_returning);
        history
            .note_need(now, if is_busy && written.standing == Standing::Served { need } else { Bytes::ZERO });
        history.keep_ticket(is_busy && need.max(history.peak) > memory, last_ticket);
        let is_stubborn = history.note_repayment(now, used, found, report.is_moving);
        let lends = tenant.terms.lends() && tenant.report.is_some();
        Self {
            kept: if lends { report.fixed.min(used).min(memory) } else { memory },
            grows: need > used + report.away,
            lesser_need: if report.also_wanted.is_zero() { Bytes::ZERO } else { used + report.also_wanted },
            lends,
            terms: tenant.terms,
            settled: used.min(report.used - report.in_transit),
            slow: report.slow.min(used),
            fixed: if is_stubborn { used } else { report.fixed.min(used) },
            borrows: report.borrows,
            has_small_work: report.has_small_work,
            memory,
            limit,
            written,
            allowed,
            held,
            used,
            found,
            need,
            is_waiting,
            is_busy,
            is_stubborn,
            history,
        }
    }

    /// The part of its budget that it gets whoever else wants it.
    pub fn own(&self) -> Bytes {
        self.memory.min(match self.lends {
            false => self.memory,
            true if !self.is_busy => self.fixed,
            true if self.need <= self.memory => self.need.max(self.history.peak),
            true if self.has_small_work => self.memory,
            true => self.fixed,
        })
    }

    /// When it must have given back what it has borrowed and may not keep, if `owner` is to have its own.
    pub fn due_date(&self, owner: &Self, within: Duration, allowance: Bytes) -> Option<Duration> {
        let since = owner.history.short_since.filter(|_| self.found > self.memory.max(allowance))?;
        self.history.due_date(since, within)
    }

    /// Remembers how the round ended.
    pub fn conclude(&mut self, now: Duration, elapsed: Duration, is_left_out: bool, allowance: &Allowance) {
        let is_served = allowance.standing == Standing::Served && !is_left_out;
        self.history.note_turn(now, elapsed, is_served, allowance.bytes < self.need);
        self.history.note_debt(now, self.used, self.found, allowance.bytes);
    }
}
