//! The caller's end of a slot. It serves one call at a time.

use std::io::{self, ErrorKind};
use std::os::fd::RawFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use crate::cores::{Cores, Wait};
use crate::memory::{Board, Head, MAX_SLOTS, Mapping, checked};

/// An answer that came within this time is worth spinning for the next time.
const SPIN: Duration = Duration::from_micros(400);
/// After this long, it looks whether the executor has died, and lets Python see to timeouts and signals.
const SLICE: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Outcome {
    Answered,
    Waiting,
    /// The slot takes no more calls, and this one has no results.
    Closed,
}

pub struct Caller {
    pub slot: Mapping<Head>,
    board: Mapping<Board>,
    number: usize,
    posted: u32,
    cores: Cores,
    is_quick: bool,
}

impl Caller {
    pub fn open(slot: RawFd, size: usize, board: RawFd, number: usize) -> io::Result<Self> {
        let (slot, board) = (Mapping::slot(slot, size)?, Mapping::board(board, false)?);
        let number = number % MAX_SLOTS;
        Ok(Self { slot, board, number, posted: 0, cores: Cores::find(), is_quick: true })
    }

    /// Makes a call of the inputs that are in the slot, and waits for a while.
    pub fn call(&mut self, socket: RawFd) -> Outcome {
        self.posted = self.posted.wrapping_add(1);
        self.slot.posted.store(self.posted, SeqCst);
        if self.board.is_asleep.load(SeqCst) != 0 && ring(socket).is_err() {
            return Outcome::Closed;
        }
        let began = Instant::now();
        let wait = self.cores.wait_among(self.board.open_slots.load(Relaxed) as usize);
        while self.is_quick && self.outcome() == Outcome::Waiting && began.elapsed() < SPIN {
            match wait {
                Wait::Spin => std::hint::spin_loop(),
                Wait::Yield => std::thread::yield_now(),
                Wait::Sleep => break,
            }
        }
        let outcome = self.wait(socket);
        self.is_quick = began.elapsed() < SPIN;
        outcome
    }

    pub fn wait(&self, socket: RawFd) -> Outcome {
        if self.outcome() != Outcome::Waiting {
            return self.outcome();
        }
        self.slot.is_asleep.store(1, SeqCst);
        let slept = self.board.sleep(self.number, SLICE, || self.outcome() != Outcome::Waiting);
        self.slot.is_asleep.store(0, Relaxed);
        let cannot_sleep = slept.is_err_and(|error| error.kind() != ErrorKind::Interrupted);
        match self.outcome() {
            Outcome::Waiting if cannot_sleep || ring(socket).is_err() => Outcome::Closed,
            outcome => outcome,
        }
    }

    fn outcome(&self) -> Outcome {
        if self.slot.answered.load(SeqCst) == self.posted {
            Outcome::Answered
        } else if self.slot.is_closed.load(SeqCst) != 0 {
            Outcome::Closed
        } else {
            Outcome::Waiting
        }
    }
}

/// Wakes the executor. It fails if that has died, or has read nothing for a long time.
fn ring(socket: RawFd) -> io::Result<i32> {
    // SAFETY: It reads one byte of the literal.
    checked(
        unsafe { libc::send(socket, c"".as_ptr().cast(), 1, libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL) } as i32
    )
}
