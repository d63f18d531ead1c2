//! Sockets that a forked child closes, because their peers must see them hang up when this process does so.

use std::fs::File;
use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::os::unix::fs::MetadataExt;
use std::sync::Mutex;

use super::{Leaked, keeping_errno, lock};

/// A device and an inode. A descriptor's number alone may since have gone to one of the program's files.
type Identity = (u64, u64);

static SOCKETS: Leaked<Mutex<Vec<(RawFd, Identity)>>> = Leaked::new();

fn identity(descriptor: RawFd) -> Option<Identity> {
    // SAFETY: the file is only asked about and never closed, and a number that is not open gives an error.
    let file = ManuallyDrop::new(unsafe { File::from_raw_fd(descriptor) });
    file.metadata().ok().map(|found| (found.dev(), found.ino()))
}

fn is_still_open(&(descriptor, known): &(RawFd, Identity)) -> bool {
    identity(descriptor) == Some(known)
}

pub fn mark<S: AsRawFd>(socket: S) -> S {
    let (descriptor, mut sockets) = (socket.as_raw_fd(), lock(SOCKETS.get_or_default()));
    sockets.retain(is_still_open);
    sockets.extend(identity(descriptor).map(|known| (descriptor, known)));
    socket
}

/// A child that was forked while another thread was marking one keeps them all.
pub fn after_fork() {
    if let Some(sockets) = SOCKETS.get().and_then(|sockets| sockets.try_lock().ok()) {
        keeping_errno(|| {
            for (descriptor, _) in sockets.iter().filter(|entry| is_still_open(entry)) {
                // SAFETY: it is ours, and the child forgets all that owned it.
                unsafe { libc::close(*descriptor) };
            }
        });
    }
    SOCKETS.forget();
}
