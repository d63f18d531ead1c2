//! The limit on each card. Allocations, wakes and queries all read it here, and it may fall or rise at any moment.

use std::ffi::CString;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use gpuslice_api::{Bytes, CardUuid, Folder, Grant};
use gpuslice_ledger::{LedgerError, MAX_GRANT_BYTES, read_grant};

use super::books::CardIndex;
use crate::os;

/// A limit's word has a count of its changes above these bits.
const BYTES: u64 = (1 << 48) - 1;
/// The stamp of a grant that is missing, or that could not be looked into.
const NO_STAMP: u64 = 0;

pub struct Limits {
    folder: Folder,
    cards: Vec<(CardUuid, AtomicU64)>,
    /// The grant file's stamp, from before it was last read.
    stamp: AtomicU64,
}

impl Limits {
    pub fn open(folder: Folder) -> Result<Self, LedgerError> {
        let (stamp, grant) = (stamp_of(&folder).into(), read_grant(&folder)?);
        let cards =
            grant.cards().iter().map(|card| (card.uuid, card.bytes.get().min(BYTES).into())).collect();
        Ok(Self { folder, cards, stamp })
    }

    pub fn uuids(&self) -> impl Iterator<Item = CardUuid> {
        self.cards.iter().map(|(uuid, _)| *uuid)
    }

    #[inline]
    pub fn on(&self, card: CardIndex) -> Bytes {
        Bytes::new(self.cards.get(card).map_or(0, |(_, word)| word.load(Relaxed) & BYTES))
    }

    /// Takes up a replaced grant. While it is missing or damaged, the last limits hold. While this process
    /// lacks the means to read it, they are zero.
    pub fn follow_grant(&self) {
        while !self.try_to_follow() {}
    }

    /// Fails if another thread changed a limit meanwhile, since that one may have read a later grant.
    fn try_to_follow(&self) -> bool {
        let stamp = stamp_of(&self.folder);
        if stamp == self.stamp.load(SeqCst) {
            return true;
        }
        let before: Vec<u64> = self.cards.iter().map(|(_, word)| word.load(SeqCst)).collect();
        let grant = match read_grant(&self.folder) {
            Ok(grant) => Some(grant),
            Err(LedgerError::Unreadable { cause, .. }) if is_shortage(&cause) => {
                self.read_with_no_descriptor()
            }
            Err(_) => return true,
        };
        let stored = self.cards.iter().zip(before).all(|((uuid, word), before)| {
            let granted = grant.iter().flat_map(Grant::cards).find(|card| card.uuid == *uuid);
            let after =
                (before | BYTES).wrapping_add(1) | granted.map_or(0, |card| card.bytes.get().min(BYTES));
            word.compare_exchange(before, after, SeqCst, SeqCst).is_ok()
        });
        self.stamp.store(if stored && grant.is_some() { stamp } else { NO_STAMP }, SeqCst);
        stored
    }

    /// A go-between has a copy of the table of descriptors, in which it can make room.
    fn read_with_no_descriptor(&self) -> Option<Grant> {
        let path = CString::new(self.folder.grant_file().into_os_string().into_vec()).ok()?;
        let (mut text, mut length) = (vec![0u8; MAX_GRANT_BYTES as usize], -1);
        // SAFETY: these are plain system calls, on a C string and on a buffer with its length.
        unsafe {
            os::in_a_go_between(&mut || {
                libc::syscall(libc::SYS_close, 0);
                let file = libc::syscall(libc::SYS_openat, libc::AT_FDCWD, path.as_ptr(), libc::O_NONBLOCK);
                length = libc::syscall(libc::SYS_read, file, text.as_mut_ptr(), text.len());
            });
        }
        Grant::decode(text.get(..usize::try_from(length).ok()?)?).ok()
    }
}

fn is_shortage(error: &std::io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM))
}

/// Changes when the grant file is replaced.
fn stamp_of(folder: &Folder) -> u64 {
    let stamp =
        |file: std::fs::Metadata| file.ino() ^ (file.ctime() as u64) << 32 ^ (file.ctime_nsec() as u64) << 2;
    folder.grant_file().metadata().map_or(NO_STAMP, stamp)
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicBool;

    use gpuslice_api::CardGrant;

    use super::*;

    #[test]
    fn a_slower_thread_never_puts_back_an_earlier_grant() {
        let root = tempfile::tempdir().unwrap();
        let folder = Folder::at(root.path());
        std::fs::create_dir(folder.grant_dir()).unwrap();
        let grant = |mib: u64| {
            let grant =
                Grant::new(vec![CardGrant { uuid: CardUuid([1; 16]), bytes: Bytes::mib(mib) }]).unwrap();
            // The old files stay, so that no two have the same number.
            let [draft, kept] = ["draft".into(), mib.to_string()].map(|name: String| root.path().join(name));
            std::fs::write(&kept, grant.encode()).and_then(|()| std::fs::hard_link(&kept, &draft)).unwrap();
            std::fs::rename(draft, folder.grant_file()).unwrap();
        };
        grant(2000);
        let (limits, done) = (Limits::open(folder.clone()).unwrap(), AtomicBool::new(false));
        let stale = std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| {
                    while !done.load(Relaxed) {
                        limits.follow_grant();
                    }
                });
            }
            let stale = (0..2000).rev().find(|mib| {
                grant(*mib);
                limits.follow_grant();
                (0..1000).any(|_| limits.on(0) != Bytes::mib(*mib))
            });
            done.store(true, Relaxed);
            stale
        });
        assert_eq!(stale, None);
    }
}
