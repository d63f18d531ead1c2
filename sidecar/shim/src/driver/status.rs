//! The result codes of CUDA and NVML. The shim returns no code of its own.

use std::num::NonZeroU32;

/// A failure, as the driver numbers it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Failure(NonZeroU32);

pub type Result<T = ()> = std::result::Result<T, Failure>;

impl Failure {
    pub const INVALID_VALUE: Self = Self::new(1);
    pub const OUT_OF_MEMORY: Self = Self::new(2);
    pub const NOT_INITIALIZED: Self = Self::new(3);
    pub const DEINITIALIZED: Self = Self::new(4);
    pub const INVALID_DEVICE: Self = Self::new(101);
    pub const INVALID_CONTEXT: Self = Self::new(201);
    pub const OPERATING_SYSTEM: Self = Self::new(304);
    pub const ILLEGAL_STATE: Self = Self::new(401);
    pub const NOT_FOUND: Self = Self::new(500);
    pub const NOT_READY: Self = Self::new(600);
    pub const CONTEXT_IS_DESTROYED: Self = Self::new(709);
    pub const NOT_PERMITTED: Self = Self::new(800);
    pub const TIMEOUT: Self = Self::new(909);
    pub const NVML_UNINITIALIZED: Self = Self::new(1);
    pub const NVML_INSUFFICIENT_SIZE: Self = Self::new(7);

    const fn new(code: u32) -> Self {
        match NonZeroU32::new(code) {
            Some(code) => Self(code),
            None => Self(NonZeroU32::MAX),
        }
    }

    /// NVML's nearest code to this one of CUDA's.
    pub fn for_nvml(self) -> Self {
        Self::new(match self {
            Self::NOT_INITIALIZED => 1,
            Self::NOT_FOUND => 13,
            Self::OPERATING_SYSTEM => 17,
            Self::OUT_OF_MEMORY => 20,
            _ => 999,
        })
    }

    pub fn code(self) -> u32 {
        self.0.get()
    }
}

pub fn from_code(code: u32) -> Result {
    NonZeroU32::new(code).map_or(Ok(()), |code| Err(Failure(code)))
}

pub fn to_code(result: Result) -> u32 {
    result.err().map_or(0, Failure::code)
}
