//! The node's side: it makes a card's board, and hands it to each pod together with the roster.
//!
//! Each pod has a socket in its grant's folder, which it cannot change. Whoever connects gets one message and
//! the board's descriptor; nothing is read. The socket is replaced when the roster changes, which is how the
//! pod's processes know to ask again, and removed when the card's pods no longer contend.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use gpuslice_api::{CardUuid, Folder, Grant};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, ftruncate, memfd_create};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};

use crate::board::{Board, ROWS};
use crate::now;
use crate::roster::{Member, Roster};

/// How often the pods are looked at.
const TICK: Duration = Duration::from_millis(200);
/// A pod gets this many answers before the host rests, so that none can keep it busy.
const ANSWERS: usize = 32;
const REST: Duration = Duration::from_millis(5);

/// A pod or a run.
pub struct Guest {
    /// Its folder, as the host sees it.
    pub folder: Folder,
    /// Its cards and terms. One with no terms runs a build that takes no part.
    pub grant: Grant,
}

/// The boards of the cards whose pods contend.
#[derive(Default)]
pub struct Host {
    cards: BTreeMap<CardUuid, Card>,
}

struct Card {
    file: OwnedFd,
    board: Board,
    /// Each pod's row and socket, by the socket's path.
    rows: BTreeMap<PathBuf, usize>,
    sockets: BTreeMap<PathBuf, Socket>,
}

struct Socket {
    listener: UnixListener,
    path: PathBuf,
    inode: u64,
    message: Vec<u8>,
}

impl Host {
    /// Brings the rosters of the `chosen` cards up to date, and answers the pods for a fifth of a second. It must
    /// be called again at once, unless it [is idle](Self::is_idle). A pod that fails is left to the driver's time
    /// slices, and its error is returned.
    pub fn round(&mut self, guests: &[Guest], mut chosen: impl FnMut(CardUuid) -> bool) -> io::Result<()> {
        let mut cards: BTreeMap<CardUuid, Vec<(PathBuf, Member)>> = BTreeMap::new();
        for Guest { folder, grant } in guests {
            let Some(terms) = grant.terms else { continue };
            let member = Member { row: 0, priority: terms.priority, weight: terms.compute_weight };
            for (index, card) in grant.cards().iter().enumerate() {
                cards.entry(card.uuid).or_default().push((folder.compute_socket(index), member));
            }
        }
        cards.retain(|uuid, pods| {
            pods.windows(2).any(|pair| matches!(pair, [one, next] if one.1.contends_with(&next.1)))
                && chosen(*uuid)
        });
        self.cards.retain(|uuid, _| cards.contains_key(uuid));
        let outcomes = Vec::from_iter(cards.into_iter().map(|(uuid, pods)| {
            let card = self.cards.remove(&uuid).map_or_else(Card::new, Ok)?;
            self.cards.entry(uuid).or_insert(card).update(pods)
        }));
        let end = Instant::now() + TICK;
        while let Some(left) = end.checked_duration_since(Instant::now()) {
            self.answer(left);
        }
        outcomes.into_iter().collect()
    }

    /// Whether no card's pods contend. The next round can then wait until the pods or their terms change.
    pub fn is_idle(&self) -> bool {
        self.cards.is_empty()
    }

    fn answer(&self, limit: Duration) {
        let all = || self.cards.values().flat_map(|card| card.sockets.values().map(move |each| (card, each)));
        let mut watched =
            Vec::from_iter(all().map(|(_, socket)| PollFd::new(&socket.listener, PollFlags::IN)));
        if poll(&mut watched, limit.try_into().ok().as_ref()) != Ok(0) {
            for ((card, socket), _) in all().zip(&watched).filter(|(_, state)| !state.revents().is_empty()) {
                // A process that gets no answer asks again.
                let askers = socket.listener.incoming().map_while(Result::ok).take(ANSWERS);
                askers.for_each(|asker| drop(socket.answer(&asker, &card.file)));
            }
            std::thread::sleep(REST);
        }
    }
}

impl Card {
    fn new() -> io::Result<Self> {
        let file = memfd_create("gpuslice-compute", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        ftruncate(&file, Board::BYTES as u64)?;
        fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        let board = Board::map(file.as_fd()).ok_or_else(io::Error::last_os_error)?;
        Ok(Self { file, board, rows: BTreeMap::new(), sockets: BTreeMap::new() })
    }

    fn update(&mut self, mut pods: Vec<(PathBuf, Member)>) -> io::Result<()> {
        self.board.beat(now());
        self.rows.retain(|path, _| pods.iter().any(|(known, _)| known == path));
        pods.retain_mut(|(path, member)| {
            let free = || (0..ROWS).find(|row| self.rows.values().all(|taken| taken != row));
            let Some(row) = self.rows.get(path).copied().or_else(free) else { return false };
            member.row = *self.rows.entry(path.clone()).or_insert(row);
            true
        });
        self.sockets.retain(|path, _| self.rows.contains_key(path));
        let mut outcome = Ok(());
        for (path, own) in &pods {
            let others = pods.iter().map(|(_, other)| *other).filter(|other| other != own).collect();
            let message = Roster { own: *own, others }.encode();
            if !self.sockets.get(path).is_some_and(|socket| socket.message == message && socket.is_in_place())
            {
                let bound = Socket::bind(path.clone(), message);
                outcome = outcome.and(bound.map(|socket| drop(self.sockets.insert(path.clone(), socket))));
            }
        }
        outcome
    }
}

impl Socket {
    fn bind(path: PathBuf, message: Vec<u8>) -> io::Result<Self> {
        // A socket's address is at most 107 bytes, and the folder's path may be longer.
        let folder = File::open(path.parent().ok_or(io::ErrorKind::InvalidInput)?)?;
        let draft = format!("/proc/self/fd/{}/compute-{}.new", folder.as_raw_fd(), std::process::id());
        let _ = fs::remove_file(&draft);
        let listener = UnixListener::bind(&draft)?;
        listener.set_nonblocking(true)?;
        fs::set_permissions(&draft, Permissions::from_mode(0o666))?;
        let inode = fs::metadata(&draft)?.ino();
        fs::rename(&draft, &path).map(|()| Self { listener, path, inode, message })
    }

    /// Another host may have put its own there.
    fn is_in_place(&self) -> bool {
        self.path.metadata().is_ok_and(|found| found.ino() == self.inode)
    }

    fn answer(&self, asker: &UnixStream, board: &OwnedFd) -> io::Result<()> {
        let (mut room, board) = ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], [board.as_fd()]);
        let mut rights = SendAncillaryBuffer::new(&mut room);
        rights.push(SendAncillaryMessage::ScmRights(&board));
        sendmsg(
            asker,
            &[IoSlice::new(&self.message)],
            &mut rights,
            SendFlags::DONTWAIT | SendFlags::NOSIGNAL,
        )?;
        Ok(())
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        if self.is_in_place() {
            let _ = fs::remove_file(&self.path);
        }
    }
}
