//! The pod or run that a command is about.

use std::path::{Path, PathBuf};

use anyhow::Result;
use gpuslice_api::names::FOLDER_VARIABLE;
use gpuslice_api::{Bounds, Folder, Grant};
use gpuslice_ledger::{Ledger, Snapshot, Summary, read_grant};

#[derive(Clone)]
pub struct Pod {
    pub folder: Folder,
    pub grant: Grant,
    pub ledger: Ledger,
}

/// The folder of the pod or run that this process is in.
pub fn own_folder() -> Option<Folder> {
    Folder::choose(std::env::var_os(FOLDER_VARIABLE).map(PathBuf::from), Path::exists)
}

impl Pod {
    pub fn open(folder: Folder) -> Result<Self> {
        Ok(Self { grant: read_grant(&folder)?, ledger: Ledger::open(&folder.ledger_file())?, folder })
    }

    /// Takes up a replaced grant. While it is missing or damaged, the last one holds.
    pub fn follow_grant(&mut self) {
        if let Ok(grant) = read_grant(&self.folder) {
            self.grant = grant;
        }
    }

    /// By the card's index.
    pub fn bounds(&self) -> Vec<Bounds> {
        (0..self.grant.cards().len()).map(|card| self.grant.bounds(card)).collect()
    }

    /// The ledger now, less the dead whose time has come.
    pub fn snapshot(&self) -> Snapshot {
        self.ledger.reap();
        self.ledger.snapshot(self.grant.cards().len())
    }

    /// The same, with its sums and counters.
    pub fn summary(&self) -> Summary {
        self.ledger.reap();
        self.ledger.summary(self.grant.cards().len())
    }
}
