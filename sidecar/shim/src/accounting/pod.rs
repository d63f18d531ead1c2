//! The grant and the ledger of the pod, or the run, that this process is in.

use std::fmt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use gpuslice_api::names::FOLDER_VARIABLE;
use gpuslice_api::{Bytes, CardUuid, Folder};
use gpuslice_ledger::{Ledger, LedgerError, read_grant};

use super::books::CardIndex;
use crate::driver::status::Failure;
use crate::exec;
use crate::os::{self, Leaked};

static POD: Leaked<Pod> = Leaked::new();

pub struct Pod {
    pub folder: Folder,
    pub ledger: Ledger,
    /// Each card, with its budget as the grant last gave it.
    cards: Vec<(CardUuid, AtomicU64)>,
    /// Changes when the grant file is replaced.
    grant_stamp: AtomicU64,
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
    let grant_stamp = grant_stamp(&folder).into();
    let grant = read_grant(&folder).map_err(Unusable::Files)?;
    let ledger = Ledger::open(&folder.ledger_file()).map_err(Unusable::Files)?;
    let cards = grant.cards().iter().map(|card| (card.uuid, card.bytes.get().into())).collect();
    Ok(POD.set(Pod { folder, ledger, cards, grant_stamp }))
}

fn grant_stamp(folder: &Folder) -> u64 {
    let stamp =
        |file: std::fs::Metadata| file.ino() ^ (file.ctime() as u64) << 32 ^ (file.ctime_nsec() as u64) << 2;
    folder.grant_file().metadata().map_or(0, stamp)
}

impl Pod {
    pub fn uuids(&self) -> impl Iterator<Item = CardUuid> {
        self.cards.iter().map(|(uuid, _)| *uuid)
    }

    pub fn index_of(&self, uuid: CardUuid) -> Option<CardIndex> {
        self.uuids().position(|granted| granted == uuid)
    }

    #[inline]
    pub fn budget(&self, card: CardIndex) -> Bytes {
        Bytes::new(self.cards.get(card).map_or(0, |(_, budget)| budget.load(Relaxed)))
    }

    /// Takes up a replaced grant. While it is missing or damaged, the last budgets hold.
    pub fn follow_grant(&self) {
        let stamp = grant_stamp(&self.folder);
        if stamp != self.grant_stamp.load(Relaxed)
            && let Ok(grant) = read_grant(&self.folder)
        {
            for (uuid, budget) in &self.cards {
                let granted = grant.cards().iter().find(|card| card.uuid == *uuid);
                budget.store(granted.map_or(0, |card| card.bytes.get()), Relaxed);
            }
            self.grant_stamp.store(stamp, Relaxed);
        }
    }

    /// The budget on a card and what is left of it, now.
    pub fn budget_and_free(&self, card: CardIndex) -> (Bytes, Bytes) {
        self.follow_grant();
        self.ledger.reap();
        (self.budget(card), self.budget(card) - self.ledger.used(card))
    }
}
