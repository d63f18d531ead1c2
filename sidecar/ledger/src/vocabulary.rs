//! The closed sets that the ledger stores as numbers. The numbers are part of its format.

use std::marker::PhantomData;

/// Declares a set whose members are numbered from 0 in the order given. Only ever append.
macro_rules! numbered {
    ($(#[$doc:meta])* $set:ident { $($(#[$member_doc:meta])* $member:ident = $name:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum $set { $($(#[$member_doc])* $member,)* }

        impl $set {
            /// Every member, in the order of their numbers.
            pub const ALL: [Self; [$($name),*].len()] = [$(Self::$member),*];

            /// The name in `status` and in metrics.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$member => $name,)* }
            }

            /// The member with this number, if this build knows one.
            pub fn from_number(number: u64) -> Option<Self> {
                Self::ALL.get(usize::try_from(number).ok()?).copied()
            }
        }
    };
}

numbered! {
    /// What memory was taken for.
    Kind {
        /// Contexts, and all that the driver takes by itself: modules, kernel stacks, streams.
        Context = "context",
        /// Plain and pitched allocations, and arrays.
        Allocated = "allocated",
        /// Managed memory, in full, wherever its pages are.
        Managed = "managed",
        /// Memory from `cuMemCreate`.
        Mapped = "mapped",
        /// What stream-ordered pools have reserved.
        Pools = "pools",
        /// What graphs with allocation nodes have reserved.
        Graphs = "graphs",
    }
}

numbered! {
    /// How much of itself a process has on its cards.
    State {
        /// All of it.
        Running = "running",
        /// All but its contexts' stack reservations.
        Shrunk = "shrunk",
        /// It is on its way to host memory.
        Parking = "parking",
        /// None of it.
        Parked = "parked",
        /// It is on its way back.
        Waking = "waking",
        /// Its data is on its way to host memory, or back.
        Swapping = "swapping",
        /// Its contexts, and perhaps some of its data.
        Swapped = "swapped",
    }
}

numbered! {
    /// Something that a process can be ordered to do.
    Step {
        /// Empty the frameworks' caches and the driver's pools.
        Caches = "caches",
        /// Give back the contexts' stack reservations.
        Shrink = "shrink",
        /// Move to host memory.
        Park = "park",
        /// Give free host memory back to the kernel.
        Trim = "trim",
        /// Move the engine's idle models to host memory.
        Models = "models",
        /// Move data to host memory, and leave the contexts.
        Swap = "swap",
    }
}

numbered! {
    /// How an order ended.
    Outcome {
        /// It was carried out, whatever that freed.
        Done = "done",
        /// The process was not idle.
        Busy = "busy",
        /// A [`Blocker`] forbids it.
        Blocked = "blocked",
        /// The driver or the framework refused, or took too long.
        Failed = "failed",
    }
}

numbered! {
    /// Why a process cannot be parked.
    Blocker {
        /// It is capturing a graph.
        Capture = "graph-capture",
        /// It has offered memory or events to another process.
        Exported = "exported-memory",
        /// It has another process's memory or events open.
        Imported = "imported-memory",
        /// It has managed memory.
        Managed = "managed-memory",
        /// Its container has too little host memory to take it.
        HostMemory = "host-memory",
        /// The driver has no checkpoint API.
        OldDriver = "no-checkpoint-api",
        /// The driver or the sandbox refused a checkpoint.
        CheckpointFailed = "checkpoint-failed",
        /// It can reach the driver without passing the gate, so nothing would wake it.
        Ungated = "ungated-calls",
        /// When last asked, it had a call or queued work in flight.
        InFlight = "work-in-flight",
        /// It uses NCCL or RDMA, whose peers would wait for it or write to memory that has moved.
        Collectives = "nccl-or-rdma",
    }
}

numbered! {
    /// Something about a process's account that its owner should know.
    Note {
        /// NVML gives no figure for this process, so the driver's own memory is an estimate.
        Estimated = "estimated",
        /// It called a driver function that could allocate and that the shim cannot charge beforehand.
        UnknownCall = "unknown-call",
        /// Its last order to empty caches did not finish in time.
        CachesStuck = "caches-stuck",
        /// It is the engine's executor, which can be ordered to move its models.
        Executor = "executor",
        /// Its container has too little host memory for all that the pod may borrow.
        CannotSwap = "cannot-swap",
    }
}

/// A member of a set that is stored as bits.
pub trait Flag: Copy + 'static {
    /// Every member, lowest bit first.
    const MEMBERS: &'static [Self];
    /// This member's bit.
    fn bit(self) -> u32;
}

impl Flag for Blocker {
    const MEMBERS: &'static [Self] = &Self::ALL;
    fn bit(self) -> u32 {
        1 << self as u32
    }
}

impl Flag for Note {
    const MEMBERS: &'static [Self] = &Self::ALL;
    fn bit(self) -> u32 {
        1 << self as u32
    }
}

/// Some members of a set.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Flags<F>(u32, PhantomData<F>);

impl<F: Flag> Flags<F> {
    pub(crate) fn from_bits(bits: u32) -> Self {
        Self(bits, PhantomData)
    }

    /// Whether `flag` is among them.
    pub fn has(self, flag: F) -> bool {
        self.0 & flag.bit() != 0
    }

    /// These, less `flag`.
    pub fn without(self, flag: F) -> Self {
        Self::from_bits(self.0 & !flag.bit())
    }

    /// Whether there are none, counting those that only a newer build knows.
    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    /// The members that this build knows.
    pub fn iter(self) -> impl Iterator<Item = F> {
        F::MEMBERS.iter().copied().filter(move |flag| self.has(*flag))
    }
}

impl<F: Flag> FromIterator<F> for Flags<F> {
    fn from_iter<I: IntoIterator<Item = F>>(flags: I) -> Self {
        Self::from_bits(flags.into_iter().fold(0, |bits, flag| bits | flag.bit()))
    }
}

impl<F: Flag> Default for Flags<F> {
    fn default() -> Self {
        Self::from_bits(0)
    }
}
