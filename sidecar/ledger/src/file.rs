//! Making, checking and opening a pod's files.

use std::fs::{self, File, OpenOptions, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, SeqCst};

use gpuslice_api::{Bytes, Folder, Grant, GrantError};

use crate::layout::{self, HEADER_BYTES, Layout, MAGIC, MAX_PROCESSES, VERSION};
use crate::{account, sys};

/// A grant is far smaller. The rest of a larger file is not read, so it fails to parse.
pub const MAX_GRANT_BYTES: u64 = 64 << 10;

/// Why a pod's files cannot be used.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum LedgerError {
    #[error("cannot open {path}: {cause}")]
    Unreadable { path: PathBuf, cause: io::Error },
    #[error("cannot use the grant {path}: {cause}")]
    Grant { path: PathBuf, cause: GrantError },
    #[error("the ledger {path} is {length} bytes long, not {}: it is truncated or corrupt", size_of::<Layout>())]
    Length { path: PathBuf, length: u64 },
    #[error("the ledger {0} is corrupt")]
    Corrupt(PathBuf),
    #[error("the ledger {path} has format version {version}, and this build reads version {VERSION}")]
    Version { path: PathBuf, version: u32 },
    #[error("{MAX_PROCESSES} processes already share this budget, which is the limit")]
    Full,
    #[error("the kernel will not watch this process's slot in the ledger (set_robust_list: {0})")]
    Unwatched(io::Error),
}

/// Writes an empty ledger that any user may open. It appears whole, and never replaces another.
pub fn create(path: &Path) -> io::Result<()> {
    let draft = path.with_extension("new");
    let mut file = OpenOptions::new().read(true).write(true).create(true).truncate(true).open(&draft)?;
    let written = sys::allocate(&file)
        .and_then(|()| file.write_all(&layout::header()))
        .and_then(|()| file.set_permissions(Permissions::from_mode(0o666)))
        .and_then(|()| fs::hard_link(&draft, path));
    written.and(fs::remove_file(&draft))
}

/// Reads the grant in `folder`.
pub fn read_grant(folder: &Folder) -> Result<Grant, LedgerError> {
    let path = folder.grant_file();
    let mut text = Vec::new();
    match open(&path, false).and_then(|file| file.take(MAX_GRANT_BYTES).read_to_end(&mut text)) {
        Ok(_) => Grant::decode(&text).map_err(|cause| LedgerError::Grant { path, cause }),
        Err(cause) => Err(LedgerError::Unreadable { path, cause }),
    }
}

/// Rings the bell at `path`, which is a pipe. A ring that is lost only delays the answer.
pub fn ring_pipe(path: &Path) {
    // A pipe that its writer could read from raises no SIGPIPE.
    let _ = open(path, true).and_then(|mut pipe| pipe.write(b"!"));
}

/// Opens without blocking, which a pipe in the file's place would do forever.
fn open(path: &Path, write: bool) -> io::Result<File> {
    OpenOptions::new().read(true).write(write).custom_flags(libc::O_NONBLOCK).open(path)
}

/// Checks that a file which was just opened has this build's header and length.
pub(crate) fn check(file: &File, path: &Path) -> Result<(), LedgerError> {
    let unreadable = |cause| LedgerError::Unreadable { path: path.into(), cause };
    let mut header = Vec::new();
    file.take(HEADER_BYTES as u64).read_to_end(&mut header).map_err(unreadable)?;
    let version = header
        .strip_prefix(&MAGIC)
        .and_then(|rest| rest.first_chunk())
        .map(|bytes| u32::from_le_bytes(*bytes));
    if let Some(version) = version.filter(|version| *version > VERSION) {
        return Err(LedgerError::Version { path: path.into(), version });
    }
    let length = file.metadata().map_err(unreadable)?.len();
    if length != size_of::<Layout>() as u64 {
        return Err(LedgerError::Length { path: path.into(), length });
    }
    if header == layout::header() { Ok(()) } else { Err(LedgerError::Corrupt(path.into())) }
}

/// A pod's ledger. It stays mapped until the process ends.
#[derive(Clone, Copy)]
pub struct Ledger(pub(crate) &'static Layout, pub(crate) &'static Opened);

/// How this process has the ledger open.
#[derive(Default)]
pub(crate) struct Opened {
    pub path: PathBuf,
    /// What it does is left out of the peaks and the counters.
    pub unrecorded: AtomicBool,
}

impl Ledger {
    /// Checks and maps the ledger at `path`. No descriptor stays open.
    pub fn open(path: &Path) -> Result<Self, LedgerError> {
        let unreadable = |cause| LedgerError::Unreadable { path: path.into(), cause };
        let file = open(path, true).map_err(unreadable)?;
        check(&file, path)?;
        let opened = Opened { path: std::path::absolute(path).map_err(unreadable)?, ..Opened::default() };
        let ledger = Self(sys::map(&file).map_err(unreadable)?, Box::leak(opened.into()));
        if ledger.is_plausible() { Ok(ledger) } else { Err(LedgerError::Corrupt(path.into())) }
    }

    /// Whether every slot that was ever taken is among those that are summed.
    fn is_plausible(self) -> bool {
        let taken = self.0.lives.iter().rposition(|life| life.load(Acquire) != 0).map_or(0, |last| last + 1);
        (taken..=MAX_PROCESSES).contains(&(self.0.control.slots_used.load(SeqCst) as usize))
    }

    pub(crate) fn slots_used(self) -> usize {
        (self.0.control.slots_used.load(SeqCst) as usize).min(MAX_PROCESSES)
    }

    /// All that is charged on a card.
    pub fn used(self, card: usize) -> Bytes {
        let column = self.0.charges.get(card).and_then(|column| column.get(..self.slots_used()));
        column.map_or(Bytes::ZERO, account::total)
    }
}
