//! The driver's entry points, as `functions.txt` declares them.

use std::ffi::CStr;

use crate::driver::status::Failure;

/// The number of a stub: a line of the table, or past [`KNOWN`] a spare.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Function(u16);

/// One of the driver's two libraries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    Cuda,
    Nvml,
}

/// Calls are counted and stopped by what they need. `functions.txt` describes each lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    Work,
    Launch,
    Light,
    Query,
}

impl Lane {
    pub const ALL: &[Self] = &[Self::Work, Self::Launch, Self::Light, Self::Query];
    /// The lanes whose calls are activity.
    pub const ACTIVE: &[Self] = &[Self::Work, Self::Launch, Self::Light];
    /// The lanes whose calls may run a kernel.
    pub const NEEDING_STACKS: &[Self] = &[Self::Work, Self::Launch];
}

/// It holds an offset and not a pointer, so that loading the library relocates nothing here.
struct Row {
    name: u16,
    lane: Option<Lane>,
    stack: u8,
    since: u16,
}

include!(concat!(env!("OUT_DIR"), "/table.rs"));

impl Family {
    /// The library that a function of this name would be in. Other libraries use such names too.
    pub fn of_name(name: &[u8]) -> Option<Self> {
        match name {
            [b'c', b'u', b'A'..=b'Z', ..] => Some(Self::Cuda),
            [b'n', b'v', b'm', b'l', b'A'..=b'Z', ..] => Some(Self::Nvml),
            _ => None,
        }
    }

    /// A failure of CUDA's, as this library would report it.
    pub fn translate(self, failure: Failure) -> Failure {
        if self == Self::Nvml { failure.for_nvml() } else { failure }
    }
}

impl Row {
    fn name(&self) -> &'static CStr {
        NAMES
            .get(self.name.into()..)
            .and_then(|rest| CStr::from_bytes_until_nul(rest).ok())
            .unwrap_or_default()
    }
}

impl Function {
    pub fn at(index: usize) -> Self {
        Self(index as u16)
    }

    pub fn known() -> impl Iterator<Item = Self> {
        (0..KNOWN).map(Self::at)
    }

    pub fn named(name: &CStr) -> Option<Self> {
        ROWS.binary_search_by(|row| row.name().cmp(name)).ok().map(Self::at)
    }

    /// The functions whose names begin with `prefix`, among them all of its versions.
    pub fn starting_with(prefix: &CStr) -> impl Iterator<Item = Self> {
        let first = ROWS.partition_point(|row| row.name() < prefix);
        (first..KNOWN)
            .map(Self::at)
            .take_while(|function| function.name().to_bytes().starts_with(prefix.to_bytes()))
    }

    pub fn index(self) -> usize {
        self.0.into()
    }

    fn row(self) -> Option<&'static Row> {
        ROWS.get(self.index())
    }

    /// Empty for a spare.
    pub fn name(self) -> &'static CStr {
        self.row().map(Row::name).unwrap_or_default()
    }

    pub fn family(self) -> Family {
        Family::of_name(self.name().to_bytes()).unwrap_or(Family::Cuda)
    }

    /// `None` if its hook passes the gate by itself.
    pub fn lane(self) -> Option<Lane> {
        self.row().map_or(Some(Lane::Work), |row| row.lane)
    }

    pub fn stack_words(self) -> usize {
        self.row().map_or(0, |row| row.stack.into())
    }

    /// A CUDA version for which `cuGetProcAddress` gives this variant. Only hooked functions have one.
    pub fn since(self) -> Option<u16> {
        self.row().map(|row| row.since).filter(|since| *since > 0)
    }

    /// Whether the null stream means the calling thread's own stream.
    pub fn is_per_thread(self) -> bool {
        matches!(
            self.name().to_bytes(),
            [.., b'_', b'p', b't', b's', b'z'] | [.., b'_', b'p', b't', b'd', b's']
        )
    }

    /// The name that `cuGetProcAddress` knows it by.
    pub fn base_name(self) -> &'static [u8] {
        self.name().to_bytes().split(|byte| *byte == b'_').next().unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_function_is_found_by_its_own_name_and_no_other() {
        assert!(Function::known().all(|function| Function::named(function.name()) == Some(function)));
        assert_eq!(Function::named(c"cuMemAlloc_v2"), Some(Function::cuMemAlloc_v2));
        assert_eq!(Function::named(c"cuMemAlloc_v"), None);
    }

    #[test]
    fn names_that_merely_begin_with_cu_belong_to_no_driver() {
        for name in ["curl_easy_init", "cudaMalloc", "cublasCreate_v2", "cuserid", "cu", "nvmlx"] {
            assert_eq!(Family::of_name(name.as_bytes()), None);
        }
    }
}
