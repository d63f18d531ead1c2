//! Sharing plain memory with other processes: the importer's side.
//!
//! The driver cannot park a process that has another's memory mapped. So imports are unmapped before a park, and
//! fetched from their owners again after it.

use std::collections::hash_map::Entry;
use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use gpuslice_api::Bytes;
use gpuslice_ledger::now;
use rustc_hash::FxHashMap;

use super::exports::{CLOSE, Message, OPEN, Ticket, message, parse};
use super::plain::{self, add_range};
use super::table::{self, Range, Sharing};
use crate::accounting::{Accounting, Card};
use crate::driver::cuda::{Context, Location};
use crate::driver::mapping;
use crate::driver::status::{self, Failure, Result};
use crate::os::sockets::{self, Secret};
use crate::os::{self, Leaked, lock, uninherited};

struct Exporter {
    socket: UnixStream,
    /// The imports whose close it has yet to be told of, because it was not reading.
    closed: Vec<Secret>,
}

impl Exporter {
    fn connect(name: Secret) -> io::Result<Self> {
        let socket = uninherited::mark(UnixStream::connect_addr(&sockets::address(name)?)?);
        Ok(Self { socket, closed: Vec::new() })
    }

    fn tell(&mut self) {
        let is_told = |token: &mut Secret| sockets::send(&self.socket, &message(*token, CLOSE), &[]).is_ok();
        while self.closed.pop_if(is_told).is_some() {}
    }
}

type Exporters = FxHashMap<Secret, Exporter>;

/// Locked before the table, and for the whole of an open or a close.
static EXPORTERS: Leaked<Mutex<Exporters>> = Leaked::new();

fn exporters() -> MutexGuard<'static, Exporters> {
    lock(EXPORTERS.get_or_default())
}

pub fn after_fork() {
    EXPORTERS.forget();
}

/// Each import's address, owner and token.
fn all() -> Vec<(u64, Secret, Secret)> {
    let Some(table) = table::get().filter(|_| EXPORTERS.get().is_some()) else { return Vec::new() };
    let imported = |(address, range): (&u64, &Range)| match range.sharing {
        Sharing::Imported { exporter, token, .. } => Some((*address, exporter, token)),
        Sharing::Private | Sharing::Exported { .. } => None,
    };
    table.ranges.iter().filter_map(imported).collect()
}

pub fn any() -> bool {
    !all().is_empty()
}

/// Asks an owner for the pieces of an export. The inner error is the owner's answer.
fn fetch(
    exporters: &mut Exporters,
    exporter: Secret,
    token: Secret,
    patience: Duration,
) -> io::Result<Result<Vec<OwnedFd>>> {
    let Exporter { socket, closed } = match exporters.entry(exporter) {
        Entry::Occupied(known) => known.into_mut(),
        Entry::Vacant(new) => new.insert(Exporter::connect(exporter)?),
    };
    let (deadline, mut sent) = (now() + patience, Ok(()));
    // Closes may have filled the socket.
    os::within(patience, || {
        sent = sockets::send(socket, &message(token, OPEN), &[]);
        !sent.as_ref().is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
    });
    sent?;
    closed.retain(|other| *other != token);
    while now() < deadline {
        if sockets::watch([socket.as_raw_fd()].into_iter(), Some(deadline.saturating_sub(now()))) != [0] {
            let mut reply = Message::default();
            let (descriptors, (answered, code)) = (sockets::receive(socket, &mut reply)?, parse(reply));
            // An answer to a request that was given up may come first.
            if answered == token {
                return Ok(status::from_code(code).map(|()| descriptors));
            }
        }
    }
    Err(ErrorKind::TimedOut.into())
}

pub fn open(accounting: &Accounting, card: &Card, context: Context, ticket: Ticket) -> Result<u64> {
    let Ticket { exporter, token, bytes, .. } = ticket;
    if ticket.is_of_this_process() {
        return Err(Failure::INVALID_CONTEXT);
    }
    let mut exporters = exporters();
    for (address, range) in &mut table::open().ranges {
        if let Sharing::Imported { token: known, opened, .. } = &mut range.sharing
            && *known == token
        {
            *opened += 1;
            return Ok(*address);
        }
    }
    let fetched = fetch(&mut exporters, exporter, token, accounting.pod.ledger.pacing().max_wait).map_err(|error| {
        os::say(format_args!(
            "cannot open another process's card memory ({error}): it has ended, is stopped, or has a network \
             namespace of its own; in the last case, give that process swap: \"false\""
        ));
        Failure::INVALID_VALUE
    })?;
    let mut descriptors = fetched?.into_iter();
    let range = Range::new(Bytes::new(bytes), context, Sharing::Imported { exporter, token, opened: 1 });
    let import = |_| mapping::import(&descriptors.next().ok_or(Failure::OPERATING_SYSTEM)?);
    add_range(range, Location::on(card.device), None, import)
        .inspect_err(|_| say_closed(&mut exporters, exporter, token))
}

/// `None` if no import begins at `address`.
pub fn close(accounting: &Accounting, address: u64) -> Option<Result> {
    EXPORTERS.get()?;
    let mut table = table::get()?;
    let Sharing::Imported { exporter, token, opened } = &mut table.ranges.get_mut(&address)?.sharing else {
        return None;
    };
    let (exporter, token) = (*exporter, *token);
    *opened -= 1;
    if *opened > 0 {
        return Some(Ok(()));
    }
    let range = table.ranges.remove(&address)?;
    drop(table);
    let result = plain::retire(accounting, address, range, true).map(|_| ());
    say_closed(&mut exporters(), exporter, token);
    Some(result)
}

fn say_closed(exporters: &mut Exporters, exporter: Secret, token: Secret) {
    let open = all();
    if open.iter().all(|(_, other, _)| *other != exporter) {
        exporters.remove(&exporter);
    } else if let Some(owner) =
        exporters.get_mut(&exporter).filter(|_| open.iter().all(|(.., other)| *other != token))
    {
        owner.closed.push(token);
        owner.tell();
    }
}

/// Tells owners of the closes that their sockets had no room for.
pub fn catch_up() {
    if let Some(mut exporters) = EXPORTERS.get().and_then(|exporters| exporters.try_lock().ok()) {
        exporters.values_mut().for_each(Exporter::tell);
    }
}

/// Tells the owners of imports that ended with their context.
pub fn after_contexts_ended() {
    if EXPORTERS.get().is_some() {
        let (mut exporters, open) = (exporters(), all());
        exporters.retain(|exporter, _| open.iter().any(|(_, other, _)| other == exporter));
    }
}

/// The imports whose owners have ended. They could not be fetched again.
pub fn orphans() -> Vec<u64> {
    let Some(exporters) = EXPORTERS.get().and_then(|exporters| exporters.try_lock().ok()) else {
        return Vec::new();
    };
    let ended: Vec<_> = exporters
        .iter()
        .filter(|(_, owner)| sockets::has_hung_up(&owner.socket))
        .map(|(name, _)| name)
        .collect();
    all()
        .into_iter()
        .filter(|(_, exporter, _)| ended.contains(&exporter))
        .map(|(address, ..)| address)
        .collect()
}

/// Unmaps every import. The process has no call or work in flight.
pub fn unmap_all() -> Result {
    let imports = all();
    let mut table = table::open();
    let pieces: Vec<_> = imports
        .iter()
        .filter_map(|(address, ..)| table.ranges.get(address))
        .flat_map(|range| range.pieces.clone())
        .collect();
    pieces.into_iter().try_for_each(|id| table.change(id, table::Piece::leave).unwrap_or(Ok(())))
}

/// Maps them again. One whose owner has ended meanwhile is lost, and using it is an error that the driver reports.
pub fn map_all(patience: Duration) -> Result {
    for (address, exporter, token) in all() {
        let pieces = table::open().ranges.get(&address).map(|range| range.pieces.clone()).unwrap_or_default();
        let is_mapped = |id| table::open().pieces.get(id).is_none_or(|piece| piece.handle.is_some());
        if pieces.iter().all(is_mapped) {
            continue;
        }
        let descriptors = match fetch(&mut exporters(), exporter, token, patience) {
            Ok(answer) => answer?,
            Err(error) if matches!(error.kind(), ErrorKind::TimedOut | ErrorKind::WouldBlock) => {
                os::say(format_args!(
                    "this process stays off its card: one that shares memory with it does not answer"
                ));
                return Err(Failure::TIMEOUT);
            }
            Err(_) => {
                os::say(format_args!(
                    "the memory at {address:#x} is gone: the process that shared it has ended"
                ));
                let mut table = table::open();
                pieces.iter().filter_map(|id| table.remove(*id)).for_each(|mut piece| _ = piece.leave());
                continue;
            }
        };
        if descriptors.len() != pieces.len() {
            return Err(Failure::OPERATING_SYSTEM);
        }
        for (id, descriptor) in pieces.iter().zip(&descriptors).filter(|(id, _)| !is_mapped(id)) {
            let handle = mapping::import(descriptor)?;
            table::open().change(*id, |piece| piece.arrive(handle)).transpose()?;
        }
    }
    Ok(())
}
