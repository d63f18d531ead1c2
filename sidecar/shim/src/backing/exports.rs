//! Sharing plain memory with other processes: the owner's side.
//!
//! A legacy handle of ours is a [`Ticket`]. An importer shows it on the owner's socket, and gets a descriptor
//! for each piece. Neither side keeps those, as a model may have more allocations than a process may have
//! descriptors. The owner keeps the memory, and its charge, until every importer has closed it or ended.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Mutex;

use gpuslice_api::Bytes;
use rustc_hash::FxHashSet;

use super::table::{self, Sharing, Table};
use crate::driver::mapping;
use crate::driver::status::{self, Failure, Result};
use crate::os::sockets::{self, Secret};
use crate::os::{self, Leaked, lock, uninherited};

const MAGIC: [u8; 16] = *b"gpuslice ipc v1\0";

/// This process's socket, once it has one.
static NAME: Leaked<Mutex<Option<Secret>>> = Leaked::new();

/// A `CUipcMemHandle`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Ticket {
    magic: [u8; 16],
    pub(super) exporter: Secret,
    pub(super) token: Secret,
    pub(super) bytes: u64,
    spare: u64,
}

/// A token, and then a word: what the importer wants, or the result code of that.
pub(super) type Message = [u8; 20];
pub(super) const OPEN: u32 = 1;
pub(super) const CLOSE: u32 = 2;

pub(super) fn message(token: Secret, word: u32) -> Message {
    let mut bytes = token.into_iter().chain(word.to_le_bytes());
    std::array::from_fn(|_| bytes.next().unwrap_or(0))
}

pub(super) fn parse(message: Message) -> (Secret, u32) {
    let [token @ .., a, b, c, d] = message;
    (token, u32::from_le_bytes([a, b, c, d]))
}

impl Ticket {
    pub fn is_ours(&self) -> bool {
        self.magic == MAGIC
    }

    pub(super) fn is_of_this_process(&self) -> bool {
        NAME.get().is_some_and(|name| *lock(name) == Some(self.exporter))
    }
}

pub fn after_fork() {
    NAME.forget();
}

/// The ticket for the allocation around `address`, which stays on the card from now on.
pub fn export(address: u64) -> Result<Ticket> {
    let (exporter, fresh) = listen().and_then(|name| Ok((name, sockets::secret()?))).map_err(|error| {
        os::say(format_args!(
            "cannot share card memory with another process: {error}; set swap to \"false\""
        ));
        Failure::OPERATING_SYSTEM
    })?;
    let mut table = table::open();
    let (_, range) = table.range_around(address).ok_or(Failure::INVALID_VALUE)?;
    let token = match range.sharing {
        Sharing::Private => fresh,
        Sharing::Exported { token } => token,
        Sharing::Imported { .. } => return Err(Failure::INVALID_VALUE),
    };
    range.sharing = Sharing::Exported { token };
    let (bytes, pieces) = (range.bytes, range.pieces.clone());
    table.fix(&pieces);
    Ok(Ticket { magic: MAGIC, exporter, token, bytes: bytes.get(), spare: 0 })
}

/// What the program has freed, and this process keeps for its importers.
pub fn still_imported() -> Bytes {
    table::get()
        .map_or(Bytes::ZERO, |table| table.still_imported.iter().map(|(_, range)| range.reserved).sum())
}

fn listen() -> io::Result<Secret> {
    let mut own = lock(NAME.get_or_default());
    if let Some(name) = *own {
        return Ok(name);
    }
    let name = sockets::secret()?;
    let listener = uninherited::mark(UnixListener::bind_addr(&sockets::address(name)?)?);
    listener.set_nonblocking(true)?;
    os::spawn(c"gpuslice-share", move || serve(&listener))?;
    Ok(*own.insert(name))
}

struct Importer {
    socket: UnixStream,
    open: FxHashSet<Secret>,
}

fn serve(listener: &UnixListener) {
    let mut importers: Vec<Importer> = Vec::new();
    loop {
        let all = importers.iter().map(|importer| importer.socket.as_raw_fd()).chain([listener.as_raw_fd()]);
        let mut events = sockets::watch(all, None).into_iter();
        importers.retain_mut(|importer| events.next() == Some(0) || importer.attend());
        match (events.next(), listener.accept().map(|(socket, _)| uninherited::mark(socket))) {
            (_, Ok(socket)) => importers.push(Importer { socket, open: FxHashSet::default() }),
            // The program has closed our descriptor, or has left none to accept with.
            (Some(1..), Err(_)) => std::thread::sleep(std::time::Duration::from_millis(100)),
            _ => {}
        }
    }
}

impl Importer {
    /// Answers one request. Returns whether the importer is still there.
    fn attend(&mut self) -> bool {
        let mut request = Message::default();
        let is_there = sockets::receive(&self.socket, &mut request).is_ok();
        let ((token, wish), mut table) = (parse(request), table::open());
        if !is_there {
            self.open.drain().for_each(|token| table.drop_importer(token));
        } else if wish == OPEN {
            let descriptors = table.descriptors(token);
            if descriptors.is_ok() && self.open.insert(token) {
                *table.importers.entry(token).or_default() += 1;
            }
            let code = status::to_code(descriptors.as_ref().map(|_| ()).map_err(|failure| *failure));
            let _ = sockets::send(&self.socket, &message(token, code), &descriptors.unwrap_or_default());
        } else if wish == CLOSE && self.open.remove(&token) {
            table.drop_importer(token);
        }
        is_there
    }
}

impl Table {
    fn descriptors(&self, token: Secret) -> Result<Vec<OwnedFd>> {
        let kept = self.freed.iter().chain(&self.still_imported).map(|(_, range)| range);
        let mut ranges = self.ranges.values().chain(kept);
        let range = ranges
            .find(|range| range.sharing == Sharing::Exported { token })
            .ok_or(Failure::INVALID_VALUE)?;
        let handles = range.pieces.iter().map(|id| self.pieces.get(id).and_then(|piece| piece.handle));
        handles.map(|handle| mapping::export(handle.ok_or(Failure::INVALID_VALUE)?)).collect()
    }

    fn drop_importer(&mut self, token: Secret) {
        let left = self.importers.remove(&token).unwrap_or(1) - 1;
        if left > 0 {
            self.importers.insert(token, left);
        } else if let Some(at) =
            self.still_imported.iter().position(|(_, range)| range.sharing == Sharing::Exported { token })
        {
            let (address, range) = self.still_imported.swap_remove(at);
            self.dispose(address, &range);
        }
    }
}
