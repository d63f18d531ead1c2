//! The ladder, as one table. The sidecar's policy, `gpuslice reclaim` and the shim all read it.
//!
//! A new step is a member of [`Step`], a row here, and a module in the shim's `residency` that carries it out.

use std::time::Duration;

use gpuslice_api::{Bytes, Reclaim};

use crate::{Blocker, Flags, Holding, Note, Step};

/// The steps that free card memory, cheapest first.
pub const LADDER: [Step; 5] = [Step::Caches, Step::Shrink, Step::Models, Step::Swap, Step::Park];

/// One row of the table.
#[derive(Clone, Copy, Debug)]
pub struct Rule {
    /// What the step gives back.
    pub frees: Frees,
    /// The least setting of `reclaim` that allows it.
    pub needs: Reclaim,
    /// Only a process with this note can take it.
    pub only_for: Option<Note>,
    /// What forbids it.
    pub blocked_by: &'static [Blocker],
    /// How idle the process must be, when someone waits for the memory.
    pub idle: Idle,
    /// How soon it is tried again. With `None` it is tried once for each shortage.
    pub retry_after: Option<Duration>,
    /// It copies data to the host, and so takes as long as there is to copy.
    pub copies: bool,
    /// How the process gets the memory back.
    pub undone_by: Undo,
}

/// What a step gives back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Frees {
    /// Some of the program's data. Only taking the step tells how much.
    SomeData,
    /// The contexts' stacks.
    Stacks,
    /// The data that is kept so that it can move, or as much of that as is needed.
    Swappable,
    /// All that the process has on its cards.
    Everything,
    /// Host memory alone.
    HostMemory,
}

/// How long a process must have gone without using a card.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Idle {
    /// Not at all.
    No,
    /// This long, except for a stray context.
    UnlessStray(Duration),
    /// This long, and longer each time that it undoes the step at once.
    AtLeast(Duration),
}

/// How a step is undone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Undo {
    /// The program allocates again, as it needs to.
    Allocating,
    /// The gate stays closed, and the next call that needs the memory waits for room and brings it back.
    Waking,
}

/// How long a process must be idle to be shrunk or swapped.
pub const SHRINK_IDLE: Duration = Duration::from_millis(100);
/// How long it must be idle to be parked.
pub const PARK_IDLE: Duration = Duration::from_millis(250);

impl Step {
    /// This step's row.
    pub const fn rule(self) -> Rule {
        match self {
            Self::Caches => Rule {
                frees: Frees::SomeData,
                needs: Reclaim::Caches,
                only_for: None,
                blocked_by: &[Blocker::Capture],
                idle: Idle::No,
                retry_after: None,
                copies: false,
                undone_by: Undo::Allocating,
            },
            Self::Shrink => Rule {
                frees: Frees::Stacks,
                needs: Reclaim::Processes,
                only_for: None,
                blocked_by: &[Blocker::Capture, Blocker::InFlight],
                idle: Idle::UnlessStray(SHRINK_IDLE),
                retry_after: Some(Duration::from_millis(100)),
                copies: false,
                undone_by: Undo::Waking,
            },
            Self::Models => Rule {
                frees: Frees::SomeData,
                needs: Reclaim::Processes,
                only_for: Some(Note::Executor),
                blocked_by: &[Blocker::Capture],
                idle: Idle::No,
                retry_after: None,
                copies: true,
                undone_by: Undo::Allocating,
            },
            Self::Swap => Rule {
                frees: Frees::Swappable,
                needs: Reclaim::Processes,
                only_for: None,
                blocked_by: &[
                    Blocker::Capture,
                    Blocker::InFlight,
                    Blocker::HostMemory,
                    Blocker::Ungated,
                    Blocker::Collectives,
                ],
                idle: Idle::AtLeast(SHRINK_IDLE),
                retry_after: Some(Duration::ZERO),
                copies: true,
                undone_by: Undo::Waking,
            },
            Self::Park => Rule {
                frees: Frees::Everything,
                needs: Reclaim::Processes,
                only_for: None,
                blocked_by: &Blocker::ALL,
                idle: Idle::AtLeast(PARK_IDLE),
                retry_after: Some(Duration::from_millis(500)),
                copies: true,
                undone_by: Undo::Waking,
            },
            Self::Trim => Rule {
                frees: Frees::HostMemory,
                needs: Reclaim::Caches,
                only_for: None,
                blocked_by: &[],
                idle: Idle::No,
                retry_after: None,
                copies: false,
                undone_by: Undo::Allocating,
            },
        }
    }
}

impl Rule {
    /// Whether a process with these `notes` can take the step at all.
    pub fn is_for(&self, notes: Flags<Note>) -> bool {
        self.only_for.is_none_or(|note| notes.has(note))
    }

    /// Whether it takes data that the program still has, and so is sure to free all that it offers.
    pub fn evicts(&self) -> bool {
        self.copies && self.undone_by == Undo::Waking
    }

    /// The most that the step could free of `holding`.
    pub fn gain(&self, holding: &Holding) -> Bytes {
        match self.frees {
            Frees::SomeData => holding.data(),
            Frees::Stacks => holding.shrinkable,
            Frees::Swappable => holding.swappable,
            Frees::Everything => holding.total,
            Frees::HostMemory => Bytes::ZERO,
        }
    }

    /// Whether one of `blockers` forbids the step.
    pub fn is_blocked(&self, blockers: Flags<Blocker>) -> bool {
        self.blocked_by.iter().any(|blocker| blockers.has(*blocker))
    }

    /// Whether one forbids it that will not soon pass by itself.
    pub fn is_blocked_for_long(&self, blockers: Flags<Blocker>) -> bool {
        self.is_blocked(blockers.without(Blocker::InFlight).without(Blocker::Capture))
    }
}
