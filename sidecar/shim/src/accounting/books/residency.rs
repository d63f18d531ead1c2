//! Where the process's memory is. This is the only record of it: the charge, the state in the ledger and the
//! lanes that are closed all follow from it.

use std::time::Duration;

use gpuslice_api::Bytes;
use gpuslice_ledger::State;

use super::account::CardIndex;
use crate::driver::cuda::Context;
use crate::driver::table::Lane;

/// A park or a swap that is undone this soon cost more than it gave.
const TOO_SOON: Duration = Duration::from_secs(2);
const TOO_SOON_AFTER_SWAP: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Place {
    /// On the cards, but for any stacks that were given back and any data that was swapped.
    #[default]
    Card,
    /// Data is on its way to host memory, or back.
    Swapping,
    Returning,
    Parking,
    Parked,
    Waking,
    /// The driver failed in the middle of a checkpoint. It keeps the memory, and would block every call.
    Lost,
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
    SwapBegan,
    SwappedOut(Bytes),
    SwapEnded(Duration),
    /// Other processes' memory was unmapped, for a park.
    ImportsUnmapped,
    ReturnBegan(Duration),
    SwappedIn(Bytes),
    /// It failed, or brought only a part back.
    ReturnStopped,
    ReturnEnded,
    ParkBegan,
    ParkFailed,
    Broke,
    ParkEnded(Duration),
    WakeBegan(Duration),
    WakeFailed,
    WakeEnded,
}

impl Event {
    /// The one place in which it can happen, and the place that it leads to.
    fn edge(self) -> (Place, Place) {
        match self {
            Self::Shrank(_) | Self::Unshrank(_) | Self::ImportsUnmapped => (Place::Card, Place::Card),
            Self::SwapBegan => (Place::Card, Place::Swapping),
            Self::SwappedOut(_) => (Place::Swapping, Place::Swapping),
            Self::SwapEnded(_) => (Place::Swapping, Place::Card),
            Self::ReturnBegan(_) => (Place::Card, Place::Returning),
            Self::SwappedIn(_) => (Place::Returning, Place::Returning),
            Self::ReturnStopped | Self::ReturnEnded => (Place::Returning, Place::Card),
            Self::ParkBegan => (Place::Card, Place::Parking),
            Self::ParkFailed => (Place::Parking, Place::Card),
            Self::Broke => (Place::Parking, Place::Lost),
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
    swapped: Bytes,
    imports_are_unmapped: bool,
    /// A wake before this time would undo the last step at once. It is taken by the wake.
    too_soon: Option<Duration>,
    /// How many parks or swaps in a row were undone at once.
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
            Event::SwappedOut(bytes) => self.swapped += bytes,
            Event::SwappedIn(bytes) => self.swapped -= bytes,
            Event::ImportsUnmapped => self.imports_are_unmapped = true,
            Event::ReturnEnded => self.imports_are_unmapped = false,
            Event::SwapEnded(now) => self.too_soon = Some(now + TOO_SOON_AFTER_SWAP),
            Event::ParkEnded(now) => self.too_soon = Some(now + TOO_SOON),
            Event::WakeBegan(now) | Event::ReturnBegan(now) => {
                if let Some(too_soon) = self.too_soon.take() {
                    self.restless = if now < too_soon { self.restless.saturating_add(1) } else { 0 };
                }
            }
            Event::SwapBegan | Event::ReturnStopped => {}
            Event::ParkBegan | Event::ParkFailed | Event::Broke | Event::WakeFailed | Event::WakeEnded => {}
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
            Place::Card | Place::Swapping | Place::Returning | Place::Parking | Place::Lost => true,
            Place::Parked | Place::Waking => false,
        }
    }

    /// What is in host memory by a swap. Only a pod with one card swaps.
    pub fn swapped(&self) -> Bytes {
        self.swapped
    }

    /// Whether some of the program's addresses have no memory behind them.
    pub fn is_swapped(&self) -> bool {
        !self.swapped.is_zero() || self.imports_are_unmapped
    }

    pub fn has_imports_mapped(&self) -> bool {
        !self.imports_are_unmapped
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
            Place::Card if self.is_swapped() => State::Swapped,
            Place::Swapping | Place::Returning => State::Swapping,
            Place::Card if contexts > 0 && self.shrunk.len() == contexts => State::Shrunk,
            Place::Card | Place::Lost => State::Running,
            Place::Parking => State::Parking,
            Place::Parked => State::Parked,
            Place::Waking => State::Waking,
        }
    }

    /// The lanes whose calls need memory that is not on the card.
    pub fn closed_lanes(&self) -> &'static [Lane] {
        match self.place {
            Place::Card if self.is_swapped() => Lane::ACTIVE,
            Place::Swapping | Place::Returning => Lane::ACTIVE,
            Place::Card if self.shrunk.is_empty() => &[],
            Place::Card => Lane::NEEDING_STACKS,
            Place::Parking | Place::Parked | Place::Waking | Place::Lost => Lane::ALL,
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn any_event() -> impl Strategy<Value = Event> {
        let stacks = |context| Stacks {
            context: Context(context),
            card: 0,
            limit: Bytes::new(1),
            bytes: Bytes::new(1),
        };
        let at = Duration::from_secs(1);
        let mut events =
            vec![Event::ParkBegan, Event::ParkFailed, Event::ParkEnded(at), Event::WakeBegan(at)];
        events.extend([
            Event::SwapBegan,
            Event::SwappedOut(Bytes::new(1)),
            Event::SwapEnded(at),
            Event::ImportsUnmapped,
        ]);
        events.extend([
            Event::ReturnBegan(at),
            Event::SwappedIn(Bytes::new(1)),
            Event::ReturnStopped,
            Event::ReturnEnded,
        ]);
        events.extend([Event::WakeFailed, Event::WakeEnded, Event::Broke]);
        events.extend(
            (0..2).flat_map(|context| [Event::Shrank(stacks(context)), Event::Unshrank(Context(context))]),
        );
        prop::sample::select(events)
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        /// The model is the driver: whether it has locked the process, has its memory, and has each stack.
        #[test]
        fn no_call_passes_that_would_block_or_crash_and_all_on_the_card_is_charged(
            events in prop::collection::vec(any_event(), 0..200),
        ) {
            let (mut residency, mut locked, mut on_card, mut stacks) = (Residency::default(), false, true, [true; 2]);
            let (mut swapped, mut copying, mut unmapped) = (0u32, false, false);
            for event in events {
                let before = residency.clone();
                if !residency.apply(event) {
                    prop_assert_eq!(&residency, &before);
                    continue;
                }
                match event {
                    Event::Shrank(Stacks { context, .. }) | Event::Unshrank(context) => {
                        prop_assert!(!locked);
                        stacks[context.0] = matches!(event, Event::Unshrank(_));
                    }
                    Event::SwapBegan | Event::ReturnBegan(_) => prop_assert!(!locked && !std::mem::replace(&mut copying, true)),
                    Event::SwappedOut(_) => swapped += 1,
                    Event::SwappedIn(_) => swapped = swapped.saturating_sub(1),
                    Event::ImportsUnmapped => unmapped = true,
                    Event::SwapEnded(_) | Event::ReturnStopped => copying = false,
                    Event::ReturnEnded => (copying, unmapped) = (false, false),
                    Event::ParkBegan => prop_assert!(!copying && !std::mem::replace(&mut locked, true)),
                    Event::ParkEnded(_) => prop_assert!(locked && std::mem::take(&mut on_card)),
                    Event::ParkFailed => locked = false,
                    Event::WakeEnded => (locked, on_card) = (false, true),
                    Event::WakeBegan(_) | Event::WakeFailed | Event::Broke => prop_assert!(locked),
                }
                let lacks_data = copying || unmapped || swapped > 0;
                let needs_closing = |lane| locked || (Lane::ACTIVE.contains(lane) && lacks_data) || (Lane::NEEDING_STACKS.contains(lane) && stacks != [true; 2]);
                prop_assert!(Lane::ALL.iter().all(|lane| residency.closed_lanes().contains(lane) == needs_closing(lane)));
                prop_assert_eq!(residency.is_on_card(), on_card);
                prop_assert_eq!(residency.state(2) == State::Shrunk, !locked && !lacks_data && stacks == [false; 2]);
            }
        }
    }
}
