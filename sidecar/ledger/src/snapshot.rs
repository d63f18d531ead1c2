//! The ledger as plain data, for the policy and for people.

use std::sync::atomic::Ordering::Acquire;
use std::time::Duration;

use gpuslice_api::Bytes;

use crate::heirs::Lock;
use crate::layout::Slot;
use crate::life::{Life, Phase};
use crate::{
    Arrival, Blocker, Flags, Holding, Kind, LADDER, Ledger, Note, Outcome, OwnSlot, Pending, Rule, State,
    Step, Undo, Want, account, now, orders, wants,
};

/// A process is called active for this long after a CUDA call, and idle after that.
pub const ACTIVE: Duration = Duration::from_secs(1);

/// The ledger at about one moment. Processes go on while it is read, so its parts may disagree slightly.
#[derive(Clone, Debug, Default)]
pub struct Snapshot {
    /// When it was taken.
    pub now: Duration,
    /// Every process that has a slot, the dead that are still charged among them.
    pub processes: Vec<Process>,
    /// The latest arrivals, in no order.
    pub arrivals: Vec<Arrival>,
}

/// One process. Its identity is its slot and generation.
#[derive(Clone, Debug, Default)]
pub struct Process {
    /// Its slot.
    pub slot: usize,
    /// Which of that slot's owners it is.
    pub generation: u32,
    /// Its pid, as its own container sees it.
    pub pid: u32,
    /// The start of its command line, with no control characters.
    pub command: String,
    /// Its state, or `None` once it has died.
    pub state: Option<State>,
    /// It has died, and a child that it forked keeps its memory on the card.
    pub inherited: bool,
    /// When it last used a card.
    pub last_active: Duration,
    /// How many parks in a row it undid at once.
    pub restless: u32,
    /// Why it cannot be parked.
    pub blockers: Flags<Blocker>,
    /// What its owner should know.
    pub notes: Flags<Note>,
    /// What it waits for.
    pub want: Option<Want>,
    /// The order that it has not answered.
    pub pending: Option<Pending>,
    /// How its last order ended.
    pub outcome: Option<Outcome>,
    /// When each step last ended, in the order of [`Step::ALL`]; zero for never.
    pub tried: [Duration; Step::ALL.len()],
    /// Its resident host memory.
    pub host_resident: Bytes,
    /// What it holds, by the card's index in the grant.
    pub cards: Vec<Holding>,
}

impl Process {
    /// What it holds on `card`.
    pub fn on(&self, card: usize) -> Holding {
        self.cards.get(card).copied().unwrap_or_default()
    }

    /// When it last ended `step`.
    pub fn tried(&self, step: Step) -> Duration {
        self.tried.get(step as usize).copied().unwrap_or_default()
    }

    /// Its charge on all cards together.
    pub fn total(&self) -> Bytes {
        self.cards.iter().map(|holding| holding.total).sum()
    }

    /// Whether it has died, and its memory is about to be free.
    pub fn is_leaving(&self) -> bool {
        self.state.is_none() && !self.inherited
    }

    /// Whether it can be given an order. A waiter holds its allocator's lock, and perhaps the GIL.
    pub fn takes_orders(&self) -> bool {
        matches!(self.state, Some(State::Running | State::Shrunk | State::Swapped)) && self.want.is_none()
    }

    /// The most that `steps` could take off `card`, leaving out what only a try can tell and what is blocked for long.
    pub fn movable(&self, card: usize, steps: &[Step]) -> Bytes {
        let rules =
            steps.iter().map(|step| step.rule()).filter(|rule| !rule.is_blocked_for_long(self.blockers));
        rules.map(|rule| rule.gain(&self.on(card))).sum::<Bytes>().min(self.on(card).total)
    }

    /// The most that the whole ladder could take off `card`.
    pub fn movable_by_any_step(&self, card: usize) -> Bytes {
        self.movable(card, &[Step::Shrink, Step::Swap, Step::Park])
    }

    /// What no step can take off `card`.
    pub fn fixed(&self, card: usize) -> Bytes {
        self.on(card).total - self.movable_by_any_step(card)
    }

    /// What it needs of `card` to go on: what it holds, and what it waits for or else has away.
    pub fn size(&self, card: usize) -> Bytes {
        let holding = self.on(card);
        holding.total + self.want.filter(|want| want.card == card).map_or(holding.away, |want| want.bytes)
    }

    /// Whether it has asked for anything but contexts, on any card.
    pub fn has_data(&self) -> bool {
        self.cards.iter().any(|holding| !holding.data().is_zero())
    }

    /// Whether its context on `card` [is stray](is_stray).
    pub fn is_stray_on(&self, card: usize) -> bool {
        let here = self.on(card);
        is_stray(here.of(Kind::Context), !here.data().is_zero(), || self.has_data())
    }
}

/// Whether a process has a `context` on a card that it does not seem to need: its data is on other cards.
/// The sidecar judges that from the ledger, and the process from its own books.
#[inline(always)]
pub fn is_stray(context: Bytes, has_data_here: bool, has_data_anywhere: impl FnOnce() -> bool) -> bool {
    !context.is_zero() && !has_data_here && has_data_anywhere()
}

impl Snapshot {
    /// All that is charged on `card`.
    pub fn used(&self, card: usize) -> Bytes {
        self.processes.iter().map(|process| process.on(card).total).sum()
    }
}

impl OwnSlot {
    /// What the ladder could be counted on to take from the other processes on `card`, if this one asked now.
    pub fn reclaimable(self, card: usize) -> Bytes {
        let (ledger, now, setting) = (self.ledger, now(), self.ledger.pacing().reclaim);
        let is_idle = |(index, life, slot): &(usize, Life, &Slot)| {
            *index != self.index()
                && life.phase() == Phase::Alive
                && now.saturating_sub(slot.last_active.get()) >= ACTIVE
        };
        let offer = |(index, _, slot): (usize, Life, &Slot)| {
            let holding = Holding {
                total: ledger.0.charges.get(card)?.get(index).map(account::charge)?,
                shrinkable: slot.cards.get(card)?.shrinkable.get(),
                swappable: slot.cards.get(card)?.swappable.get(),
                ..Holding::default()
            };
            let blockers = Flags::from_bits(slot.blockers.load(Acquire));
            // What a program allocates again by itself is of no known size.
            let sure = |rule: &Rule| {
                rule.undone_by == Undo::Waking && setting >= rule.needs && !rule.is_blocked(blockers)
            };
            LADDER.map(Step::rule).into_iter().filter(sure).map(|rule| rule.gain(&holding)).max()
        };
        if ledger.sidecar_is_expected() {
            ledger.owned_slots().filter(is_idle).filter_map(offer).sum()
        } else {
            Bytes::ZERO
        }
    }
}

impl Ledger {
    /// The slots whose owners have introduced themselves, with their numbers and lives.
    fn owned_slots(self) -> impl Iterator<Item = (usize, Life, &'static Slot)> {
        let slots = self.0.lives.iter().zip(&self.0.slots).take(self.slots_used()).enumerate();
        slots.map(|(index, (word, slot))| (index, Life::read(word), slot)).filter(|(_, life, slot)| {
            matches!(life.phase(), Phase::Alive | Phase::Dead)
                && slot.generation.load(Acquire) == life.generation()
        })
    }

    pub(crate) fn live_slots(self) -> impl Iterator<Item = &'static Slot> {
        self.owned_slots().filter(|(_, life, _)| life.phase() == Phase::Alive).map(|(_, _, slot)| slot)
    }

    /// Reads the ledger of a pod that has `cards` cards.
    pub fn snapshot(self, cards: usize) -> Snapshot {
        let now = now();
        let processes =
            self.owned_slots().map(|(index, life, slot)| self.process(index, life, slot, cards, now));
        Snapshot { now, processes: processes.collect(), arrivals: self.arrivals() }
    }

    fn process(self, index: usize, life: Life, slot: &Slot, cards: usize, now: Duration) -> Process {
        let alive = life.phase() == Phase::Alive;
        // An agent changes its charges and then replies. Reading in the other order never shows a step
        // as finished without what it freed.
        let pending = orders::pending(slot).filter(|_| alive);
        let tried =
            Step::ALL.map(|step| slot.tried.get(step as usize).map(|time| time.get()).unwrap_or_default());
        let state = State::from_number(slot.state.load(Acquire).into()).unwrap_or(State::Running);
        let holdings = slot.cards.iter().zip(&self.0.charges).take(cards).map(|(cell, column)| Holding {
            total: column.get(index).map(account::charge).unwrap_or_default(),
            kinds: Kind::ALL
                .map(|kind| cell.kinds.get(kind as usize).map(|size| size.get()).unwrap_or_default()),
            shrinkable: cell.shrinkable.get(),
            swappable: cell.swappable.get(),
            away: cell.away.get(),
            swapped: cell.swapped.get(),
        });
        let command: Vec<u8> =
            slot.command.iter().flat_map(|word| word.load(Acquire).to_le_bytes()).collect();
        Process {
            slot: index,
            generation: life.generation(),
            pid: slot.pid.load(Acquire),
            command: String::from_utf8_lossy(&command).replace(char::is_control, " ").trim().into(),
            state: alive.then_some(state),
            inherited: Lock::of(slot, life.generation()) == Some(Lock::Inherited),
            last_active: slot.last_active.get(),
            restless: slot.restless.load(Acquire),
            blockers: Flags::from_bits(slot.blockers.load(Acquire)),
            notes: Flags::from_bits(slot.notes.load(Acquire)),
            pending,
            outcome: Outcome::from_number(slot.reply.load(Acquire) & 0xff),
            tried,
            host_resident: slot.host_resident.get(),
            cards: holdings.collect(),
            want: wants::want_of(slot, now).filter(|_| alive),
        }
    }
}
