//! Following who else is on the process's cards, which the node's side tells through a socket for each card.

use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use gpuslice_compute::{Board, MS, Micros, Place, Roster, now};

use super::{COMPUTE, Compute};
use crate::accounting::Accounting;
use crate::accounting::books::CardIndex;
use crate::driver::table::Lane;
use crate::gate::{self, Reason};
use crate::os::{lock, sockets};

/// How long the agent waits for an answer, and how soon it asks again after none.
const PATIENCE: Duration = Duration::from_millis(50);
const RETRY_AFTER: Micros = 500 * MS;

/// The agent's part, by the card's index.
#[derive(Default)]
pub struct Rosters(Vec<Link>);

#[derive(Default)]
struct Link {
    /// The socket's inode and time when it last answered.
    stamp: (u64, i64),
    answer: Option<(Arc<Board>, Roster)>,
    not_before: Micros,
}

impl Rosters {
    /// Gives the process a place on each card that it must share, and has its launches held only while it has any.
    pub fn follow(&mut self, accounting: &'static Accounting) {
        self.0.resize_with(accounting.pod.uuids().count(), Link::default);
        let mut is_shared = false;
        for (index, link) in self.0.iter_mut().enumerate() {
            let is_there = {
                let books = accounting.books();
                books.residency.is_on_card() && books.contexts_on(index).next().is_some()
            };
            let answer =
                is_there.then(|| link.follow(&accounting.pod.folder.compute_socket(index))).flatten();
            let place = answer
                .and_then(|(board, roster)| Place::take(board, roster, accounting.slot.index(), now()))
                .filter(|_| Compute::of(accounting).is_watched());
            if let Some(place) = &place {
                let lengths = place.lengths(now()).map(Duration::from_micros);
                accounting.pod.ledger.record_sharing(index, lengths);
                is_shared = true;
            }
            COMPUTE.get().inspect(|compute| compute.set_place(index, place));
        }
        if is_shared != gate::is_diverted() {
            gate::set(Reason::Compute, if is_shared { Lane::ACTIVE } else { &[] });
        }
    }
}

impl Compute {
    fn set_place(&self, index: CardIndex, place: Option<Place>) {
        let (Some(card), has_one) = (self.cards.get(index), place.is_some()) else { return };
        let before = std::mem::replace(&mut *lock(&card.place), place.map(Arc::new));
        // Work may be left from the last time that it had one.
        if has_one && before.is_none() {
            self.announce(card);
        }
    }
}

impl Link {
    /// The board and the roster, while the node's side keeps them.
    fn follow(&mut self, socket: &Path) -> Option<&(Arc<Board>, Roster)> {
        let Ok(found) = socket.metadata() else {
            *self = Self::default();
            return None;
        };
        let stamp = (found.ino(), found.mtime_nsec());
        if stamp != self.stamp && now() >= self.not_before {
            match ask(socket) {
                Some(answer) => (self.stamp, self.answer) = (stamp, Some(answer)),
                None => self.not_before = now() + RETRY_AFTER,
            }
        }
        self.answer.as_ref().filter(|(board, _)| board.is_kept(now()))
    }
}

fn ask(socket: &Path) -> Option<(Arc<Board>, Roster)> {
    let (host, mut message) = (sockets::connect_at_once(socket).ok()?, [0; Roster::BYTES]);
    sockets::watch([host.as_raw_fd()].into_iter(), Some(PATIENCE));
    let board = sockets::receive(&host, &mut message).ok()?.pop()?;
    Some((Arc::new(Board::map(board.as_fd())?), Roster::decode(&message)?))
}
