//! Taking pieces off the card and bringing them back. The process has no call or work in flight meanwhile.
//!
//! A piece leaves only once its copy is whole, and its copy goes only once it is back. So a failure loses nothing.

use std::sync::{Arc, Mutex};

use gpuslice_api::Bytes;
use gpuslice_ledger::Kind;

pub use super::ring::Pace;
use super::ring::{self, Direction, Ring, STREAMS, Span};
use super::stash::Stash;
use super::table::{self, Piece, PieceId};
use crate::accounting::{Accounting, Card};
use crate::driver::cuda::Context;
use crate::driver::status::{Failure, Result};
use crate::os::{self, Leaked, lock};

/// Making one takes as long as copying a GiB, so it is kept between swaps.
static RING: Leaked<Mutex<Option<Ring>>> = Leaked::new();

/// Pieces that move together.
pub struct Batch(Vec<(PieceId, Bytes, Kind)>);

pub fn after_fork() {
    RING.forget();
}

pub fn drop_ring() {
    RING.get().and_then(|ring| lock(ring).take());
}

/// There may be room for a better one next time.
pub fn drop_ring_if_slow() {
    RING.get().and_then(|ring| lock(ring).take_if(|ring| !ring.has_own_streams()));
}

/// The driver has ended `context`, and freed all that was made in it.
pub fn forget_ring_of(context: Context) {
    std::mem::forget(RING.get().and_then(|ring| lock(ring).take_if(|ring| ring.context == context)));
}

pub fn has_unused_ring() -> bool {
    RING.get().is_some_and(|ring| ring.try_lock().is_ok_and(|ring| ring.is_some()))
}

/// Makes a ring for copying `all`, unless there is one that will do.
pub fn make_ring(accounting: &Accounting, card: &Card, context: Context, all: Bytes) -> Result {
    let (mut ring, threads) = (lock(RING.get_or_default()), ring::threads_for(all));
    if all.is_zero() || ring.as_ref().is_some_and(|ring| ring.threads() >= threads) {
        return Ok(());
    }
    *ring = None;
    // The context keeps what the streams take, so the process must still fit once all of it is back.
    let whole = {
        let mut books = accounting.books();
        books.holding(card.index).away + books.accounts.on(card.index, |account| account.resident())
    };
    let fits = whole + STREAMS <= accounting.pod.limits.most(card.index);
    let room = fits.then(|| accounting.take_room(card, STREAMS, Bytes::ZERO)).flatten();
    let made = Ring::new(context, threads, room.is_some());
    if let Some(room) = room {
        room.commit(|books| books.accounts.on(card.index, |account| account.presume(STREAMS)));
    }
    accounting.measure(card);
    made.map(|made| *ring = Some(made))
}

fn copy(direction: Direction, pace: Pace, spans: &[Span]) -> Result {
    let mut ring = lock(RING.get_or_default());
    let ring = ring.as_mut().ok_or(Failure::ILLEGAL_STATE)?;
    // SAFETY: only the one thread that moves the process's memory uses its stashes.
    unsafe { ring.copy(direction, pace, spans) }
}

impl Batch {
    /// The pieces that are `chosen`, which is asked about the oldest first.
    fn of(mut chosen: impl FnMut(&Piece) -> bool) -> Option<Self> {
        let table = table::get()?;
        let pieces = table.pieces.iter().filter(|(_, piece)| chosen(piece));
        let pieces = pieces.filter_map(|(id, piece)| Some((*id, piece.bytes, piece.movable?.1)));
        Some(Self(pieces.collect())).filter(|batch| !batch.0.is_empty())
    }

    /// Enough to make up `bytes`.
    pub fn to_go_out(mut bytes: Bytes) -> Option<Self> {
        Self::of(|piece| (!bytes.is_zero() && piece.can_move()).then(|| bytes -= piece.bytes).is_some())
    }

    pub fn to_come_in() -> Option<Self> {
        Self::of(|piece| piece.copy.is_some())
    }

    /// As many as fit in `room`, but never all: the last piece to come in opens the gate.
    pub fn to_come_early(mut room: Bytes) -> Option<Self> {
        let mut one_stays = false;
        Self::of(|piece| {
            let can_come = piece.copy.is_some() && std::mem::replace(&mut one_stays, true);
            (can_come && piece.bytes <= room).then(|| room -= piece.bytes).is_some()
        })
    }

    pub fn bytes(&self) -> Bytes {
        self.0.iter().map(|(_, bytes, _)| *bytes).sum()
    }

    /// `left` is told of each piece as soon as it has.
    pub fn go_out(&self, mut left: impl FnMut(Kind, Bytes)) -> Result {
        let span = |(id, bytes, _): &(PieceId, Bytes, Kind)| {
            let window =
                table::open().pieces.get(id).and_then(Piece::window).ok_or(Failure::INVALID_VALUE)?;
            Ok((window, Arc::new(Stash::new(bytes.get() as usize).ok_or(Failure::OUT_OF_MEMORY)?)))
        };
        let spans = self.0.iter().map(span).collect::<Result<Vec<Span>>>()?;
        copy(Direction::ToHost, Pace::Full, &spans)?;
        for ((id, bytes, kind), (_, stash)) in self.0.iter().zip(spans) {
            table::open()
                .change(*id, |piece| piece.leave().map(|()| piece.copy = Some(stash)))
                .transpose()?;
            left(*kind, *bytes);
        }
        Ok(())
    }

    /// All of them come in, or none.
    pub fn come_in(&self, pace: Pace, mut came: impl FnMut(Kind, Bytes)) -> Result {
        let make = |piece: &mut Piece| {
            let (recipe, _) = piece.movable.ok_or(Failure::INVALID_VALUE)?;
            piece.arrive(recipe.create(piece.bytes)?)?;
            piece.window().zip(piece.copy.clone()).ok_or(Failure::INVALID_VALUE)
        };
        let spans: Result<Vec<Span>> = self
            .0
            .iter()
            .map(|(id, ..)| table::open().change(*id, make).unwrap_or(Err(Failure::INVALID_VALUE)))
            .collect();
        let copied = spans.and_then(|spans| copy(Direction::ToCard, pace, &spans));
        let mut spent = Vec::new();
        for (id, bytes, kind) in &self.0 {
            if copied.is_ok() {
                spent.push(table::open().change(*id, |piece| piece.copy.take()));
                came(*kind, *bytes);
            } else {
                table::open().change(*id, Piece::leave);
            }
        }
        // Giving pages back takes a fifth as long as filling them.
        os::cgroup::release_meanwhile(spent);
        copied
    }
}
