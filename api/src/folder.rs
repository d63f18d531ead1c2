//! Where a pod's or a run's files are.

use std::path::{Path, PathBuf};

use crate::names::SHIM_FILE;

/// The folder that holds one pod's grant and ledger, and the files that gpuslice brings into the pod.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Folder(PathBuf);

impl Folder {
    /// Where a container sees its pod's folder.
    pub const IN_POD: &str = "/run/gpuslice";

    /// Where a container finds the `gpuslice` program.
    pub const PROGRAM_IN_POD: &str = "/usr/local/bin/gpuslice";

    /// The folder at `root`.
    pub fn at(root: impl Into<PathBuf>) -> Self {
        Self(root.into())
    }

    /// The folder that applies to this process. A pod's always wins, so that no variable can lift
    /// its limit; otherwise it is the one that `gpuslice run` named.
    pub fn choose(named: Option<PathBuf>, exists: impl Fn(&Path) -> bool) -> Option<Self> {
        let pod = Self::at(Self::IN_POD);
        if exists(&pod.grant_dir()) {
            return Some(pod);
        }
        named.filter(|root| !root.as_os_str().is_empty()).map(Self)
    }

    /// The folder itself.
    pub fn root(&self) -> &Path {
        &self.0
    }

    /// The read-only part. A folder is mounted, not the file, so that a rename can replace the grant.
    pub fn grant_dir(&self) -> PathBuf {
        self.0.join("grant")
    }

    /// The grant.
    pub fn grant_file(&self) -> PathBuf {
        self.grant_dir().join("grant.json")
    }

    /// The pipe through which the pod calls the arbiter of one card. It is in the part that the pod cannot change.
    pub fn bell(&self, card: usize) -> PathBuf {
        self.grant_dir().join(format!("bell-{card}"))
    }

    /// The socket that tells who else computes on the card with this index. It is there only while that matters.
    pub fn compute_socket(&self, card: usize) -> PathBuf {
        self.grant_dir().join(format!("compute-{card}.sock"))
    }

    /// The part that all of the pod's processes may write.
    pub fn shared_dir(&self) -> PathBuf {
        self.0.join("shared")
    }

    /// The `gpuslice` program, as the folder's processes find it.
    pub fn program(&self) -> PathBuf {
        if self.0 == Path::new(Self::IN_POD) { Self::PROGRAM_IN_POD.into() } else { self.0.join("gpuslice") }
    }

    /// The copy of the program that is mounted at [`PROGRAM_IN_POD`](Self::PROGRAM_IN_POD).
    pub fn staged_program(&self) -> PathBuf {
        self.0.join("bin/gpuslice")
    }

    /// The folder that holds the shim.
    pub fn library_dir(&self) -> PathBuf {
        self.0.join("lib")
    }

    /// The shim.
    pub fn shim_file(&self) -> PathBuf {
        self.library_dir().join(SHIM_FILE)
    }

    /// The file that is mounted at `/etc/ld.so.preload`.
    pub fn preload_file(&self) -> PathBuf {
        self.0.join("ld.so.preload")
    }

    /// The text of that file.
    pub fn preload_line() -> String {
        format!("{}\n", Self::at(Self::IN_POD).shim_file().display())
    }

    /// The folder that holds the Python package.
    pub fn python_dir(&self) -> PathBuf {
        self.0.join("python")
    }

    /// The engine's socket.
    pub fn engine_socket(&self) -> PathBuf {
        self.shared_dir().join("engine.sock")
    }

    /// The ledger.
    pub fn ledger_file(&self) -> PathBuf {
        self.shared_dir().join("ledger")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pods_grant_wins_over_the_variable() {
        let named = || Some(PathBuf::from("/elsewhere"));
        assert_eq!(Folder::choose(named(), |_| true), Some(Folder::at("/run/gpuslice")));
        assert_eq!(Folder::choose(named(), |_| false), Some(Folder::at("/elsewhere")));
        assert_eq!(Folder::choose(Some(PathBuf::new()), |_| false), None);
    }
}
