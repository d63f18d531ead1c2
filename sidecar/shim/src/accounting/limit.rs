//! The limit on each card. Allocations, wakes and queries all read it here, and it may fall or rise at any moment.

use std::ffi::CString;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::time::Duration;

use gpuslice_api::{Allowance, Bounds, Bytes, CardUuid, Folder, Grant, Standing};
use gpuslice_ledger::{LedgerError, MAX_GRANT_BYTES, now, read_grant};

use super::books::CardIndex;
use crate::os;

/// A word has a count of its changes above these bits.
const VALUE: u64 = (1 << 48) - 1;
/// The stamp of a grant that is missing, or that could not be looked into.
const NO_STAMP: u64 = 0;

/// What the grant says about one card, in the order in which a new one is stored: a lease before what it covers.
#[derive(Clone, Copy)]
enum Word {
    MaxPause,
    Memory,
    Limit,
    Until,
    Firm,
    Standing,
    Allowance,
}

const WORDS: usize = Word::Allowance as usize + 1;

fn words(grant: Option<&Grant>, uuid: CardUuid) -> [u64; WORDS] {
    let bounds = grant.and_then(|grant| Some(grant.bounds(grant.index_of(uuid)?))).unwrap_or_default();
    let (terms, allowance) = (grant.and_then(|grant| grant.terms).unwrap_or_default(), bounds.allowance);
    [
        terms.max_pause.as_millis() as u64,
        bounds.memory.get(),
        bounds.limit.get(),
        allowance.until.as_millis() as u64,
        allowance.firm.get(),
        allowance.standing as u64,
        allowance.bytes.min(bounds.limit).get(),
    ]
    .map(|value| value.min(VALUE))
}

/// The grant, in words that need no lock, which a fork could leave held.
pub struct Limits {
    folder: Folder,
    cards: Vec<(CardUuid, [AtomicU64; WORDS])>,
    /// The grant file's stamp, from before it was last read.
    stamp: AtomicU64,
    /// The ledger's count of new grants, from before that.
    heard: AtomicU32,
    /// Whether the limit was ever above the budget.
    could_borrow: AtomicBool,
}

impl Limits {
    pub fn open(folder: Folder) -> Result<Self, LedgerError> {
        let (stamp, grant) = (stamp_of(&folder).into(), read_grant(&folder)?);
        let cards =
            grant.cards().iter().map(|card| (card.uuid, words(Some(&grant), card.uuid).map(Into::into)));
        let could_borrow = can_borrow(&grant).into();
        Ok(Self { folder, cards: cards.collect(), stamp, heard: 0.into(), could_borrow })
    }

    pub fn uuids(&self) -> impl Iterator<Item = CardUuid> {
        self.cards.iter().map(|(uuid, _)| *uuid)
    }

    #[inline(always)]
    fn get(&self, card: CardIndex, word: Word) -> u64 {
        self.cards
            .get(card)
            .and_then(|(_, words)| words.get(word as usize))
            .map_or(0, |word| word.load(SeqCst) & VALUE)
    }

    /// What the pod's charges may grow to, with no question asked.
    #[inline]
    pub fn on(&self, card: CardIndex) -> Bytes {
        let allowance = self.get(card, Word::Allowance);
        if allowance <= self.get(card, Word::Firm) {
            Bytes::new(allowance)
        } else {
            self.bounds(card).allowed(now())
        }
    }

    /// The most that the pod may ever use, and the size of the card that its programs see.
    pub fn most(&self, card: CardIndex) -> Bytes {
        Bytes::new(self.get(card, Word::Limit))
    }

    #[inline(never)]
    pub fn bounds(&self, card: CardIndex) -> Bounds {
        let size = |word| Bytes::new(self.get(card, word));
        let allowance = Allowance {
            bytes: size(Word::Allowance),
            standing: Standing::ALL.get(self.get(card, Word::Standing) as usize).copied().unwrap_or_default(),
            firm: size(Word::Firm),
            until: Duration::from_millis(self.get(card, Word::Until)),
        };
        Bounds { memory: size(Word::Memory), limit: size(Word::Limit), allowance }
    }

    pub fn max_pause(&self) -> Duration {
        Duration::from_millis(self.get(0, Word::MaxPause))
    }

    /// Whether the pod may borrow, or once could.
    pub fn could_borrow(&self) -> bool {
        self.could_borrow.load(Relaxed)
    }

    /// Whether the grant was read after the ledger's `bell` came to this.
    #[inline(always)]
    pub fn has_heard(&self, bell: u32) -> bool {
        self.heard.load(SeqCst) == bell
    }

    /// Takes up a grant that the ledger's `bell` has announced.
    pub fn catch_up(&self, bell: u32) {
        if !self.has_heard(bell) {
            self.stamp.store(NO_STAMP, SeqCst);
            self.follow_grant();
            self.heard.store(bell, SeqCst);
        }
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
        let all = || self.cards.iter().flat_map(|(_, words)| words);
        let before: Vec<u64> = all().map(|word| word.load(SeqCst)).collect();
        let grant = match read_grant(&self.folder) {
            Ok(grant) => Some(grant),
            Err(LedgerError::Unreadable { cause, .. }) if is_shortage(&cause) => {
                self.read_with_no_descriptor()
            }
            Err(_) => return true,
        };
        self.could_borrow.fetch_or(grant.as_ref().is_some_and(can_borrow), Relaxed);
        let values = self.uuids().flat_map(|uuid| words(grant.as_ref(), uuid));
        let stored = all().zip(before).zip(values).all(|((word, before), value)| {
            word.compare_exchange(before, (before | VALUE).wrapping_add(1) | value, SeqCst, SeqCst).is_ok()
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

fn can_borrow(grant: &Grant) -> bool {
    grant.bounds(0).limit > grant.bounds(0).memory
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
