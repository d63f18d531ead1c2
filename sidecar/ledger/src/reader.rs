//! Reading ledgers from outside their pods. A pod may put anything in its ledger's place at any moment, so
//! no mapping is touched, which a truncation would turn into SIGBUS, and no link is followed.

use std::fs::{self, File, OpenOptions};
use std::io;
use std::mem::offset_of;
use std::ops::Range;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use gpuslice_api::MAX_CARDS;

use crate::layout::{Control, Layout, MAX_PROCESSES, Slot};
use crate::{Ledger, LedgerError, Summary, file, sys};

const WORD: usize = size_of::<u64>();
const PAGE_WORDS: usize = 512;

/// Room for a copy of one ledger. It is never freed, so make one and use it for all of them.
pub struct Reader {
    copy: Ledger,
    words: &'static [AtomicU64],
}

impl Default for Reader {
    fn default() -> Self {
        let (layout, words) = sys::blank();
        Self { copy: Ledger(layout, Box::leak(Box::default())), words }
    }
}

impl Reader {
    /// Reads the ledger of a pod that has `cards` cards. It copies only the slots that were ever used.
    pub fn read(&mut self, path: &Path, cards: usize) -> Result<Summary, LedgerError> {
        let unreadable = |cause| LedgerError::Unreadable { path: path.into(), cause };
        let file = open_plain(path, false).map_err(unreadable)?;
        file::check(&file, path)?;
        let columns = cards.min(MAX_CARDS) * MAX_PROCESSES * WORD;
        self.fill(&file, 0..offset_of!(Layout, charges) + columns).map_err(unreadable)?;
        let slots = offset_of!(Layout, slots);
        self.fill(&file, slots..slots + self.copy.slots_used() * size_of::<Slot>()).map_err(unreadable)?;
        Ok(self.copy.summary(cards))
    }

    fn fill(&mut self, file: &File, bytes: Range<usize>) -> io::Result<()> {
        let words = self.words.get(bytes.start / WORD..bytes.end / WORD).unwrap_or_default();
        let mut page = Vec::new();
        for (index, words) in words.chunks(PAGE_WORDS).enumerate() {
            page.resize(words.len(), [0; WORD]);
            file.read_exact_at(page.as_flattened_mut(), (bytes.start + index * PAGE_WORDS * WORD) as u64)?;
            words.iter().zip(&page).for_each(|(word, read)| word.store(u64::from_ne_bytes(*read), Relaxed));
        }
        Ok(())
    }
}

/// Tells a pod that its grant was replaced, and wakes its sidecar and the processes in `slots`. An allocation writes
/// its charge and then looks for this news. So after this call, it either shows in the ledger or sees the new grant.
pub fn announce_grant(path: &Path, slots: impl Iterator<Item = usize>) -> io::Result<()> {
    let of_pod = [offset_of!(Control, grant_bell), offset_of!(Control, bell)];
    let of_slot = |slot: usize| {
        let start = offset_of!(Layout, slots) + slot * size_of::<Slot>();
        [start + offset_of!(Slot, want_bell), start + offset_of!(Slot, bell)]
    };
    let bells =
        of_pod.map(|bell| offset_of!(Layout, control) + bell).into_iter().chain(slots.flat_map(of_slot));
    sys::ring_from_outside(&open_plain(path, true)?, bells)
}

/// It looks before opening, which is enough to stir a device, and again after, in case of a swap.
fn open_plain(path: &Path, write: bool) -> io::Result<File> {
    let plain =
        |kind: fs::Metadata| kind.is_file().then_some(()).ok_or(io::Error::other("it is not a plain file"));
    plain(fs::symlink_metadata(path)?)?;
    let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK | libc::O_NOCTTY;
    let file = OpenOptions::new().read(true).write(write).custom_flags(flags).open(path)?;
    plain(file.metadata()?).map(|()| file)
}
