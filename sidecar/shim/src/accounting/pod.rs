//! The grant and the ledger of the pod, or the run, that this process is in.

use std::fmt;
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use gpuslice_api::names::FOLDER_VARIABLE;
use gpuslice_api::{Bytes, CardUuid, Folder};
use gpuslice_ledger::{Ledger, LedgerError, ring_pipe};

use super::books::CardIndex;
use super::limit::Limits;
use crate::driver::status::Failure;
use crate::exec;
use crate::os::{self, Leaked};

static POD: Leaked<Pod> = Leaked::new();

pub struct Pod {
    pub folder: Folder,
    pub ledger: Ledger,
    pub limits: Limits,
}

/// Why this process cannot be held to a budget, and so may not use a card.
pub enum Unusable {
    NoFolder,
    Files(LedgerError),
    NoThread(std::io::Error),
}

impl fmt::Display for Unusable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoFolder => write!(
                f,
                "there is no grant in {} and {FOLDER_VARIABLE} is not set; start the program with `gpuslice run`",
                Folder::IN_POD
            ),
            Self::Files(error @ LedgerError::Full) => write!(f, "{error}; use fewer"),
            Self::Files(error) => write!(f, "{error}; start the pod or the run again"),
            Self::NoThread(error) => {
                write!(f, "cannot start a thread: {error}; raise the limit on processes")
            }
        }
    }
}

impl Unusable {
    /// Tells the user, once, and gives the error for the driver call.
    pub fn report(self) -> Failure {
        static TOLD: AtomicBool = AtomicBool::new(false);
        if !TOLD.swap(true, Relaxed) {
            os::say(format_args!("this process gets no GPU: {self}"));
        }
        Failure::OPERATING_SYSTEM
    }
}

/// Opens the pod's files the first time. A forked child keeps them.
pub fn open() -> Result<&'static Pod, Unusable> {
    if let Some(pod) = POD.get() {
        return Ok(pod);
    }
    let folder = Folder::choose(exec::run_folder(), Path::exists).ok_or(Unusable::NoFolder)?;
    let limits = Limits::open(folder.clone()).map_err(Unusable::Files)?;
    let ledger = Ledger::open(&folder.ledger_file()).map_err(Unusable::Files)?;
    Ok(POD.set(Pod { folder, ledger, limits }))
}

impl Pod {
    pub fn uuids(&self) -> impl Iterator<Item = CardUuid> {
        self.limits.uuids()
    }

    pub fn index_of(&self, uuid: CardUuid) -> Option<CardIndex> {
        self.uuids().position(|granted| granted == uuid)
    }

    pub fn ring_arbiter(&self, card: CardIndex) {
        ring_pipe(&self.folder.bell(card));
    }

    /// The limit on a card and what is left of it, now.
    pub fn limit_and_free(&self, card: CardIndex) -> (Bytes, Bytes) {
        self.limits.follow_grant();
        self.ledger.reap();
        let limit = self.limits.most(card);
        (limit, limit - self.ledger.used(card))
    }
}
