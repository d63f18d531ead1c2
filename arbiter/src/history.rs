//! What the arbiter remembers of one pod: how busy it is, its place in the queue, and what it owes.

use std::time::Duration;

use gpuslice_api::Bytes;

/// How long a pod must leave the card alone to count as idle. It doubles each time that the pod, having been
/// moved for that, comes back and cuts another's turn short.
const IDLE_AFTER: Duration = Duration::from_millis(200);
const MOST_RESTLESS: u32 = 8;
/// After this long without work, that starts afresh.
const CALM: Duration = Duration::from_secs(120);
/// How long a busy pod keeps room that it has freed, so that a loop of allocating and freeing moves nobody.
const PEAK_LASTS: Duration = Duration::from_secs(2);
/// A turn lasts this many times as long as the pod waited for others to leave, within these bounds.
const TURN_PER_WAIT: u32 = 12;
const SHORTEST_TURN: Duration = Duration::from_secs(2);
const LONGEST_TURN: Duration = Duration::from_secs(60);
/// How long a pod's word that it is still coming back puts off its turn.
const LONGEST_RETURN: Duration = Duration::from_secs(30);
/// How long a pod may give back nothing before others are asked instead. It doubles each time, as kernels may be long.
const STUBBORN_AFTER: Duration = Duration::from_secs(3);
const MOST_STRIKES: u32 = 3;
/// How long it is then left alone, unless an owner cannot do without.
const STUBBORN_FOR: Duration = Duration::from_secs(10);
/// The slowest that a pod is expected to leave.
const EACH_SECOND: Bytes = Bytes::mib(1024);

#[derive(Clone, Debug, Default)]
pub struct History {
    pub last_active: Duration,
    was_busy: bool,
    is_returning: bool,
    was_moved_while_idle: bool,
    restless: u32,
    /// The most that it has lately needed, and when.
    pub peak: Bytes,
    peak_at: Duration,
    /// Its place among the busy borrowers.
    pub ticket: Option<u64>,
    /// When its turn began or went on, and how much of it it had had before then.
    turn_began: Option<Duration>,
    had: Duration,
    waited: Duration,
    /// How long it waited before its last turn.
    pub last_waited: Duration,
    debt: Option<Debt>,
    strikes: u32,
    stubborn_until: Duration,
    /// Since when it has lacked a part of its own budget.
    pub short_since: Option<Duration>,
    /// Since when no borrower has been the cause of that.
    pub cleared: Option<Duration>,
}

#[derive(Clone, Copy, Debug)]
struct Debt {
    since: Duration,
    /// What the pod held then, and what it was to get down to.
    from: Bytes,
    to: Bytes,
    /// The least that it has held since, and when it last showed that it is trying.
    least: Bytes,
    tried: Duration,
}

impl History {
    /// Returns whether the pod is busy.
    pub fn note_activity(
        &mut self,
        now: Duration,
        reported: Duration,
        asks: bool,
        is_returning: bool,
    ) -> bool {
        if now >= self.last_active + CALM {
            self.restless = 0;
        }
        let latest = if asks || (is_returning && self.was_busy) { now } else { reported.min(now) };
        (self.last_active, self.is_returning) = (self.last_active.max(latest), is_returning);
        self.was_busy = now < self.last_active + IDLE_AFTER * (1 << self.restless);
        self.was_busy
    }

    pub fn note_interrupting(&mut self) {
        if std::mem::take(&mut self.was_moved_while_idle) {
            self.restless = (self.restless + 1).min(MOST_RESTLESS);
        }
    }

    /// A `need` of zero forgets the peak.
    pub fn note_need(&mut self, now: Duration, need: Bytes) {
        if need >= self.peak || need.is_zero() || now >= self.peak_at + PEAK_LASTS {
            (self.peak, self.peak_at) = (need, now);
        }
    }

    pub fn keep_ticket(&mut self, is_contending: bool, last_ticket: &mut u64) {
        self.ticket = is_contending.then(|| self.ticket.unwrap_or_else(|| next(last_ticket)));
    }

    /// Its turn begins when it first has all that it needs, and its memory has come back. One that is cut short goes
    /// on later, or an owner that keeps coming back would keep it from ever ending.
    pub fn note_turn(&mut self, now: Duration, elapsed: Duration, is_served: bool, is_short: bool) {
        let had = self.had_by(now);
        if self.ticket.is_none() || !is_served {
            (self.turn_began, self.waited) = (None, Duration::ZERO);
            self.had = if self.ticket.is_some() { had } else { Duration::ZERO };
        } else if self.is_returning && self.waited < LONGEST_RETURN {
            (self.turn_began, self.had, self.waited) =
                (None, had, self.waited + elapsed.min(crate::WATCHFUL));
        } else if !is_short {
            self.turn_began.get_or_insert(now);
            self.last_waited = self.waited;
        } else {
            self.waited += elapsed.min(crate::WATCHFUL);
        }
    }

    fn had_by(&self, now: Duration) -> Duration {
        self.had + self.turn_began.map_or(Duration::ZERO, |began| now.saturating_sub(began))
    }

    /// Equals get equal turns, so the `slowest` switch among the waiters counts too. Their `patience` shortens a
    /// turn, but not to less than the switch took.
    pub fn is_turn_over(&self, now: Duration, slowest: Duration, patience: Duration) -> bool {
        let length = (self.waited.max(slowest) * TURN_PER_WAIT).clamp(SHORTEST_TURN, LONGEST_TURN);
        let length = length.min(patience.max(2 * self.waited).max(SHORTEST_TURN / 4));
        self.had_by(now) >= length
    }

    pub fn is_in_mid_turn(&self, now: Duration) -> bool {
        self.turn_began.is_some() && !self.is_turn_over(now, Duration::ZERO, LONGEST_TURN)
    }

    /// If it still fits from the back of the queue, that is its next turn.
    pub fn requeue(&mut self, now: Duration, last_ticket: &mut u64) {
        (self.ticket, self.turn_began, self.had) = (Some(next(last_ticket)), Some(now), Duration::ZERO);
    }

    /// Follows a debt, with what the pod says that it has `used` and what it was `found` with. Returns whether it
    /// is stubborn.
    pub fn note_repayment(&mut self, now: Duration, used: Bytes, found: Bytes, is_moving: bool) -> bool {
        let Some(debt) = &mut self.debt else { return false };
        if found <= debt.to {
            (self.debt, self.strikes, self.stubborn_until) = Default::default();
            return false;
        }
        if used < debt.least || is_moving || used <= debt.to {
            (debt.least, debt.tried) = (used, now);
        }
        if now >= debt.tried.max(self.stubborn_until) + STUBBORN_AFTER * (1 << self.strikes) {
            (self.strikes, self.stubborn_until) = ((self.strikes + 1).min(MOST_STRIKES), now + STUBBORN_FOR);
        }
        now < self.stubborn_until
    }

    /// A stubborn pod's debt stands while it is left alone, so that its time runs on.
    pub fn note_debt(&mut self, now: Duration, used: Bytes, found: Bytes, allowance: Bytes) {
        if found > allowance {
            let fresh = Debt { since: now, from: found, to: allowance, least: used, tried: now };
            let debt = self.debt.get_or_insert(fresh);
            debt.from = debt.from.max(found);
            if used <= allowance && now >= self.stubborn_until {
                (debt.least, debt.tried) = (used, now);
            }
            self.was_moved_while_idle |= used > allowance && !self.was_busy;
        } else if now >= self.stubborn_until {
            self.debt = None;
        }
    }

    pub fn has_owed_for(&self, now: Duration, time: Duration) -> bool {
        self.debt.is_some_and(|debt| now >= debt.since + time)
    }

    /// When it must have paid an owner that has `waited_since`. It gets a second more for each GiB that it held,
    /// as a park moves all of that.
    pub fn due_date(&self, waited_since: Duration, within: Duration) -> Option<Duration> {
        let due = |debt: Debt| {
            debt.since.max(waited_since) + within + Duration::from_secs(debt.from.units(EACH_SECOND))
        };
        self.debt.map(due)
    }
}

fn next(last_ticket: &mut u64) -> u64 {
    *last_ticket += 1;
    *last_ticket
}
