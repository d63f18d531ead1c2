//! What a container is given, and where. The node plugin and the webhook both mount from this table.

use std::path::{Path, PathBuf};

use gpuslice_api::Folder;

/// The variable from which NVIDIA's container runtime learns which cards to give a container.
pub const VISIBLE_DEVICES: &str = "NVIDIA_VISIBLE_DEVICES";
/// The value of [`VISIBLE_DEVICES`] that makes NVIDIA's runtime add nothing.
pub const NO_DEVICES: &str = "void";
/// The name of the native sidecar.
pub const SIDECAR: &str = "gpuslice";
/// The `gpuslice` binary, in our image and in every container that has the shim.
pub const BINARY: &str = gpuslice_api::Folder::PROGRAM_IN_POD;

/// One thing that is mounted in a container.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    Grant,
    Shared,
    Libraries,
    Preload,
    Binary,
    /// The folder with the Python package.
    Python,
}

impl Part {
    /// The pod's own files, which the sidecar gets too.
    pub const POD: [Self; 2] = [Self::Grant, Self::Shared];

    /// What a GPU container gets.
    pub const OF_APP: [Self; 6] =
        [Self::Grant, Self::Shared, Self::Libraries, Self::Preload, Self::Binary, Self::Python];
    /// What the sidecar gets. It must see the real NVML, and preloads the shim into its executor itself.
    pub const OF_SIDECAR: [Self; 5] =
        [Self::Grant, Self::Shared, Self::Libraries, Self::Binary, Self::Python];

    /// Its place in the folder that it is mounted from.
    pub fn under(self, root: &Path) -> PathBuf {
        let folder = Folder::at(root);
        match self {
            Self::Grant => folder.grant_dir(),
            Self::Shared => folder.shared_dir(),
            Self::Libraries => folder.library_dir(),
            Self::Preload => folder.preload_file(),
            Self::Binary => folder.staged_program(),
            Self::Python => folder.python_dir(),
        }
    }

    /// Its place in a container.
    pub fn in_container(self) -> PathBuf {
        match self {
            Self::Preload => "/etc/ld.so.preload".into(),
            Self::Binary => BINARY.into(),
            _ => self.under(Path::new(Folder::IN_POD)),
        }
    }

    pub fn is_read_only(self) -> bool {
        self != Self::Shared
    }
}
