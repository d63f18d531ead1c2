//! The names of the settings.

use crate::names::ANNOTATION_PREFIX;

/// The name of a setting: `gpuslice.io/NAME` on a pod, `--NAME` on the command line.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Key {
    Memory,
    MemoryLimit,
    Lend,
    MaxPause,
    Priority,
    ComputeWeight,
    Cards,
    Containers,
    CardModels,
    AvoidCardModels,
    Placement,
    Reclaim,
    Swap,
    IdleAfter,
    MaxWait,
    StepTimeout,
    Engine,
    Models,
    EngineMemory,
    EngineCpu,
    GrpcAddr,
}

impl Key {
    /// Every setting.
    pub const ALL: [Self; 21] = [
        Self::Memory,
        Self::MemoryLimit,
        Self::Lend,
        Self::MaxPause,
        Self::Priority,
        Self::ComputeWeight,
        Self::Cards,
        Self::Containers,
        Self::CardModels,
        Self::AvoidCardModels,
        Self::Placement,
        Self::Reclaim,
        Self::Swap,
        Self::IdleAfter,
        Self::MaxWait,
        Self::StepTimeout,
        Self::Engine,
        Self::Models,
        Self::EngineMemory,
        Self::EngineCpu,
        Self::GrpcAddr,
    ];

    /// The name, without a prefix.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Memory => "memory",
            Self::MemoryLimit => "memory-limit",
            Self::Lend => "lend",
            Self::MaxPause => "max-pause",
            Self::Priority => "priority",
            Self::ComputeWeight => "compute-weight",
            Self::Cards => "cards",
            Self::Containers => "containers",
            Self::CardModels => "card-models",
            Self::AvoidCardModels => "avoid-card-models",
            Self::Placement => "placement",
            Self::Reclaim => "reclaim",
            Self::Swap => "swap",
            Self::IdleAfter => "idle-after",
            Self::MaxWait => "max-wait",
            Self::StepTimeout => "step-timeout",
            Self::Engine => "engine",
            Self::Models => "models",
            Self::EngineMemory => "engine-memory",
            Self::EngineCpu => "engine-cpu",
            Self::GrpcAddr => "grpc-addr",
        }
    }

    /// The name of its annotation.
    pub fn annotation(self) -> String {
        format!("{ANNOTATION_PREFIX}{}", self.name())
    }

    /// The known name that is most like `name`. One that contains it, or that it contains, comes first.
    pub(crate) fn nearest(name: &str) -> Self {
        let name = name.to_ascii_lowercase();
        let likeness = |key: &Self| {
            let overlaps = name.contains(key.name()) || key.name().contains(&name);
            f64::from(u8::from(overlaps)) + strsim::jaro_winkler(&name, key.name())
        };
        Self::ALL.into_iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b))).unwrap_or(Self::Memory)
    }
}
