//! Our two extended resources.

use gpuslice_api::names::{ACCESS_RESOURCE, SLICES_RESOURCE};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resource {
    Slices,
    Access,
}

impl Resource {
    pub const ALL: [Self; 2] = [Self::Slices, Self::Access];

    pub fn name(self) -> &'static str {
        match self {
            Self::Slices => SLICES_RESOURCE,
            Self::Access => ACCESS_RESOURCE,
        }
    }

    pub fn socket_name(self) -> &'static str {
        match self {
            Self::Slices => "gpuslice-slices.sock",
            Self::Access => "gpuslice-access.sock",
        }
    }
}
