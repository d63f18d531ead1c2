//! Where the process's memory is. This is the only record of it: the charge, the state in the ledger and the
//! lanes that are closed all follow from it.

use std::time::Duration;

use gpuslice_api::Bytes;
use gpuslice_ledger::State;

use super::account::CardIndex;
use crate::driver::cuda::Context;
use crate::driver::table::Lane;

/// A park that is undone this soon cost more than it gave.
const TOO_SOON: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Place {
    /// On the cards, but for any stacks that were given back.
    #[default]
    Card,
    Parking,
    Parked,
    Waking,
}

/// A context's stacks, which were given back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stacks {
    pub context: Context,
    pub card: CardIndex,
    /// The stack limit to put back, and what that takes.
    pub limit: Bytes,
    pub bytes: Bytes,
}

#[derive(Clone, Copy, Debug)]
pub enum Event {
    Shrank(Stacks),
    /// A context has its stacks again, or has ended.
    Unshrank(Context),
    ParkBegan,
    ParkFailed,
    ParkEnded(Duration),
    WakeBegan(Duration),
    WakeFailed,
    WakeEnded,
}

impl Event {
    /// The one place in which it can happen, and the place that it leads to.
    fn edge(self) -> (Place, Place) {
        match self {
            Self::Shrank(_) | Self::Unshrank(_) => (Place::Card, Place::Card),
            Self::ParkBegan => (Place::Card, Place::Parking),
            Self::ParkFailed => (Place::Parking, Place::Card),
            Self::ParkEnded(_) => (Place::Parking, Place::Parked),
            Self::WakeBegan(_) => (Place::Parked, Place::Waking),
            Self::WakeFailed => (Place::Waking, Place::Parked),
            Self::WakeEnded => (Place::Waking, Place::Card),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Residency {
    place: Place,
    shrunk: Vec<Stacks>,
    parked_at: Duration,
    /// How many parks in a row were undone at once.
    restless: u32,
}

impl Residency {
    /// Returns false, and changes nothing, if the event cannot happen here.
    pub fn apply(&mut self, event: Event) -> bool {
        let (from, to) = event.edge();
        if self.place != from {
            return false;
        }
        self.place = to;
        match event {
            Event::Shrank(stacks) if self.is_shrunk(stacks.context) => return false,
            Event::Shrank(stacks) => self.shrunk.push(stacks),
            Event::Unshrank(context) => self.shrunk.retain(|stacks| stacks.context != context),
            Event::ParkEnded(now) => self.parked_at = now,
            Event::WakeBegan(now) if now < self.parked_at + TOO_SOON => {
                self.restless = self.restless.saturating_add(1)
            }
            Event::WakeBegan(_) => self.restless = 0,
            Event::ParkBegan | Event::ParkFailed | Event::WakeFailed | Event::WakeEnded => {}
        }
        true
    }

    pub fn place(&self) -> Place {
        self.place
    }

    pub fn restless(&self) -> u32 {
        self.restless
    }

    /// Whether the memory is charged. A wake reserves its room apart, until it has ended.
    #[inline(always)]
    pub fn is_on_card(&self) -> bool {
        match self.place {
            Place::Card | Place::Parking => true,
            Place::Parked | Place::Waking => false,
        }
    }

    pub fn is_shrunk(&self, context: Context) -> bool {
        self.shrunk.iter().any(|stacks| stacks.context == context)
    }

    pub fn shrunk_on(&self, card: CardIndex) -> impl Iterator<Item = Stacks> {
        self.shrunk.iter().filter(move |stacks| stacks.card == card).copied()
    }

    /// What the ledger says of a process that has this many `contexts`.
    pub fn state(&self, contexts: usize) -> State {
        match self.place {
            Place::Card if contexts > 0 && self.shrunk.len() == contexts => State::Shrunk,
            Place::Card => State::Running,
            Place::Parking => State::Parking,
            Place::Parked => State::Parked,
            Place::Waking => State::Waking,
        }
    }

    /// The lanes whose calls need memory that is not on the card.
    pub fn closed_lanes(&self) -> &'static [Lane] {
        match self.place {
            Place::Card if self.shrunk.is_empty() => &[],
            Place::Card => Lane::NEEDING_STACKS,
            Place::Parking | Place::Parked | Place::Waking => Lane::ALL,
        }
    }
}
