//! The named pipes that wake the arbiter. Each pod has its own, so that one which never stops ringing can be ignored.

use std::collections::BTreeMap;
use std::fs::{File, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use gpuslice_ledger::now;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{CWD, Mode, OFlags, mkfifoat, open};
use rustix::io::Errno;

/// A ring that changes nothing uses up this much of a pod's credit, which grows back in real time.
const VAIN_RING: Duration = Duration::from_millis(10);
const CREDIT: Duration = Duration::from_millis(200);

/// The arbiter's end of a pipe.
pub struct Bell {
    pipe: File,
    spent_until: Duration,
}

impl Bell {
    /// Opens the pipe at `path`, or makes it with this mode. Anything else in its place is an error.
    pub fn hang(path: &Path, mode: u32) -> io::Result<Self> {
        mkfifoat(CWD, path, Mode::from_raw_mode(mode))
            .or_else(|error| (error == Errno::EXIST).then_some(()).ok_or(error))?;
        // With a writer of our own, it never reads as closed.
        let flags = OFlags::RDWR | OFlags::NONBLOCK | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let pipe = File::from(open(path, flags, Mode::empty())?);
        let found = pipe.metadata()?;
        if !found.file_type().is_fifo() || found.uid() != rustix::process::geteuid().as_raw() {
            return Err(io::Error::other("it is not a pipe of this user's"));
        }
        pipe.set_permissions(Permissions::from_mode(mode))?;
        Ok(Self { pipe, spent_until: Duration::ZERO })
    }

    /// Waits until nobody else has this pipe locked, and returns whether it is still the one at `path`.
    pub fn lock(&self, path: &Path) -> io::Result<bool> {
        self.pipe.lock()?;
        let inode = self.pipe.metadata()?.ino();
        Ok(path.symlink_metadata().is_ok_and(|found| found.ino() == inode))
    }

    pub(crate) fn note_vain_ring(&mut self) {
        self.spent_until = self.spent_until.max(now()) + VAIN_RING;
    }

    fn muted_for(&self, now: Duration) -> Option<Duration> {
        self.spent_until.checked_sub(now + CREDIT)
    }
}

/// Waits for any of the bells, for `patience` at most, and returns those that were rung.
pub fn listen(bells: &mut BTreeMap<PathBuf, Bell>, patience: Option<Duration>) -> Vec<PathBuf> {
    let deadline = patience.map(|patience| now() + patience);
    loop {
        let now = now();
        let heard: Vec<_> = bells.iter().filter(|(_, bell)| bell.muted_for(now).is_none()).collect();
        let mut pipes: Vec<PollFd> =
            heard.iter().map(|(_, bell)| PollFd::new(&bell.pipe, PollFlags::IN)).collect();
        let left = deadline.map(|deadline| deadline.saturating_sub(now));
        let timeout = bells.values().filter_map(|bell| bell.muted_for(now)).chain(left).min();
        let _ = poll(&mut pipes, timeout.and_then(|timeout| timeout.try_into().ok()).as_ref());
        let rung = heard.iter().zip(&pipes).filter(|(_, pipe)| !pipe.revents().is_empty());
        let drain = |((path, bell), _): (&(&PathBuf, &Bell), _)| {
            let _ = (&bell.pipe).read(&mut [0; 4096]);
            (*path).clone()
        };
        let rung: Vec<PathBuf> = rung.map(drain).collect();
        if !rung.is_empty() || timeout == left {
            return rung;
        }
    }
}
