//! The executor's ends of a model's call slots. Each has a socket, on which its caller rings and which ends with it.

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use crate::memory::{Board, Head, MAX_SLOTS, Mapping, Sleepers, checked};

/// In an event: the model's link to the sidecar. Every other number is a slot's.
const LINK: u64 = u64::MAX;

/// What the executor gave a slot for. None of it is read from the slot.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Terms {
    /// Calls of one kind can share a batch.
    pub kind: u64,
    pub share: u64,
    /// The most calls in such a batch.
    pub most: usize,
    /// The bytes of its inputs and results.
    pub size: usize,
}

pub struct CallSlot {
    pub memory: Mapping<Head>,
    pub terms: Terms,
    socket: OwnedFd,
    /// The last call that was noticed. The next one is not, until this has been answered.
    noticed: u32,
    is_busy: bool,
}

pub struct CallSlots {
    board: Mapping<Board>,
    poll: OwnedFd,
    slots: Vec<Option<CallSlot>>,
    sleepers: Sleepers,
}

impl CallSlots {
    pub fn new(board: RawFd, link: RawFd) -> io::Result<Self> {
        // SAFETY: The descriptor is new, so nothing else owns it.
        let poll = unsafe { OwnedFd::from_raw_fd(checked(libc::epoll_create1(libc::EPOLL_CLOEXEC))?) };
        let board = Mapping::board(board, true)?;
        let slots = Self { board, poll, slots: Vec::new(), sleepers: Sleepers::default() };
        slots.control(libc::EPOLL_CTL_ADD, link, LINK)?;
        Ok(slots)
    }

    fn control(&self, operation: i32, socket: RawFd, token: u64) -> io::Result<i32> {
        let mut event = libc::epoll_event { events: (libc::EPOLLIN | libc::EPOLLRDHUP) as u32, u64: token };
        // SAFETY: The event outlives the call.
        checked(unsafe { libc::epoll_ctl(self.poll.as_raw_fd(), operation, socket, &mut event) })
    }

    /// Returns its number.
    pub fn add(&mut self, file: RawFd, socket: OwnedFd, terms: Terms) -> io::Result<usize> {
        let number = self.slots.iter().position(Option::is_none).unwrap_or(self.slots.len());
        if number == MAX_SLOTS {
            return Err(io::ErrorKind::QuotaExceeded.into());
        }
        let memory = Mapping::slot(file, terms.size)?;
        self.control(libc::EPOLL_CTL_ADD, socket.as_raw_fd(), number as u64)?;
        self.slots.resize_with(self.slots.len().max(number + 1), || None);
        self.slots[number] = Some(CallSlot { memory, terms, socket, noticed: 0, is_busy: false });
        self.board.open_slots.fetch_add(1, Relaxed);
        Ok(number)
    }

    pub fn get(&self, number: usize) -> Option<&CallSlot> {
        self.slots.get(number)?.as_ref()
    }

    pub fn open(&self) -> impl Iterator<Item = (usize, Terms)> {
        self.slots.iter().enumerate().filter_map(|(number, slot)| Some((number, slot.as_ref()?.terms)))
    }

    /// Tells of each call that is new.
    pub fn notice(&mut self, mut found: impl FnMut(usize, Terms)) {
        for (number, slot) in self.slots.iter_mut().enumerate() {
            let Some(slot) = slot.as_mut().filter(|slot| !slot.is_busy) else { continue };
            let posted = slot.memory.posted.load(SeqCst);
            if posted != slot.noticed {
                (slot.noticed, slot.is_busy) = (posted, true);
                found(number, slot.terms);
            }
        }
    }

    /// Its results are in place. A caller that sleeps goes on at the next [`Self::wake`].
    pub fn answer(&mut self, number: usize) {
        let Some(Some(slot)) = self.slots.get_mut(number) else { return };
        slot.is_busy = false;
        slot.memory.answered.store(slot.noticed, SeqCst);
        if slot.memory.is_asleep.load(SeqCst) != 0 {
            self.sleepers.add(number);
        }
    }

    pub fn close(&mut self, number: usize) {
        let Some(slot) = self.slots.get_mut(number).and_then(Option::take) else { return };
        slot.memory.is_closed.store(1, SeqCst);
        // A forked child may keep the socket open, and so its events coming.
        let _ = self.control(libc::EPOLL_CTL_DEL, slot.socket.as_raw_fd(), 0);
        self.board.open_slots.fetch_sub(1, Relaxed);
        self.sleepers.add(number);
    }

    pub fn wake(&mut self) {
        self.board.wake(&mut self.sleepers);
    }

    /// While this is set, callers ring.
    pub fn set_asleep(&self, is_asleep: bool) {
        self.board.is_asleep.store(is_asleep.into(), SeqCst);
    }

    /// Waits for a caller or the link, and returns whether the link has a frame. It closes the slots that are `gone`.
    pub fn listen(&mut self, time: Option<Duration>, mut gone: impl FnMut(usize)) -> bool {
        let mut events = [libc::epoll_event { events: 0, u64: 0 }; 64];
        let timeout = time.map_or(-1, |time| time.as_micros().div_ceil(1000) as i32);
        // SAFETY: It writes no more events than there is room for.
        let count = unsafe {
            libc::epoll_wait(self.poll.as_raw_fd(), events.as_mut_ptr(), events.len() as i32, timeout)
        };
        let mut has_frame = false;
        for event in &events[..count.max(0) as usize] {
            let number = event.u64 as usize;
            if event.u64 == LINK {
                has_frame = true;
            } else if event.events != libc::EPOLLIN as u32 {
                self.close(number);
                gone(number);
            } else if let Some(slot) = self.get(number) {
                // SAFETY: It is given no room to write to, and drops the message.
                unsafe { libc::recv(slot.socket.as_raw_fd(), std::ptr::null_mut(), 0, libc::MSG_DONTWAIT) };
            }
        }
        has_frame
    }
}

impl Drop for CallSlots {
    fn drop(&mut self) {
        (0..self.slots.len()).for_each(|number| self.close(number));
        self.wake();
    }
}
