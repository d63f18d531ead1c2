//! The functions that Python calls. `gpuslice/_native.py` declares them.
//!
//! A caller or a server is used by one thread at a time, and not after it has been freed.

use std::os::fd::{FromRawFd, OwnedFd, RawFd};
use std::slice;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use crate::batch_layout::{BatchLayout, Leaf};
use crate::caller::{Caller, Outcome};
use crate::card::Card;
use crate::server::{Event, Server, Tally};
use crate::slots::{CallSlots, Terms};

/// In place of a kind: all of them.
const ANY: u64 = 0;

#[unsafe(no_mangle)]
extern "C" fn steady_caller_open(
    slot: RawFd,
    size: usize,
    board: RawFd,
    number: usize,
) -> Option<Box<Caller>> {
    Caller::open(slot, size, board, number).ok().map(Box::new)
}

#[unsafe(no_mangle)]
extern "C" fn steady_caller_free(_: Box<Caller>) {}

#[unsafe(no_mangle)]
extern "C" fn steady_caller_memory(caller: &Caller) -> *mut u8 {
    caller.slot.bytes(0, 0)
}

#[unsafe(no_mangle)]
extern "C" fn steady_caller_call(caller: &mut Caller, socket: RawFd) -> Outcome {
    caller.call(socket)
}

#[unsafe(no_mangle)]
extern "C" fn steady_caller_wait(caller: &Caller, socket: RawFd) -> Outcome {
    caller.wait(socket)
}

#[unsafe(no_mangle)]
extern "C" fn steady_server_open(board: RawFd, link: RawFd) -> Option<Box<Server>> {
    CallSlots::new(board, link).ok().map(Server::new).map(Box::new)
}

#[unsafe(no_mangle)]
extern "C" fn steady_server_free(_: Box<Server>) {}

/// Takes over the socket. Returns the slot's number, or -1.
#[unsafe(no_mangle)]
unsafe extern "C" fn steady_server_add(
    server: &mut Server,
    file: RawFd,
    socket: RawFd,
    terms: &Terms,
) -> isize {
    // SAFETY: Python has let go of it.
    let socket = unsafe { OwnedFd::from_raw_fd(socket) };
    server.slots.add(file, socket, *terms).map_or(-1, |number| number as isize)
}

#[unsafe(no_mangle)]
extern "C" fn steady_server_count(server: &Server, kind: u64) -> usize {
    server.slots.open().filter(|(_, terms)| kind == ANY || terms.kind == kind).count()
}

#[unsafe(no_mangle)]
extern "C" fn steady_server_close(server: &mut Server, kind: u64) {
    server.close(|terms| kind == ANY || terms.kind == kind);
}

#[unsafe(no_mangle)]
extern "C" fn steady_server_keep_only(server: &mut Server, share: u64) {
    server.close(|terms| terms.share != share);
}

#[unsafe(no_mangle)]
extern "C" fn steady_server_use_card(server: &mut Server, card: &Card) {
    server.card = Some(*card);
}

/// `leaves` has the inputs, and then the results.
#[unsafe(no_mangle)]
unsafe extern "C" fn steady_server_set_layout(
    server: &mut Server,
    kind: u64,
    count: usize,
    graph: usize,
    leaves: *const Leaf,
    inputs: usize,
    results: usize,
) {
    // SAFETY: Python passes that many.
    let (inputs, results) = unsafe { slice::from_raw_parts(leaves, inputs + results) }.split_at(inputs);
    server
        .layouts
        .insert((kind, count), BatchLayout { inputs: inputs.into(), results: results.into(), graph });
}

/// A batch that is gathered then goes unanswered, and its slots close.
#[unsafe(no_mangle)]
extern "C" fn steady_server_forget_layouts(server: &mut Server) {
    server.give_up();
    server.layouts.clear();
}

#[unsafe(no_mangle)]
extern "C" fn steady_server_serve(server: &mut Server, seconds: f64, doubt: &AtomicBool, event: &mut Event) {
    *event = server.serve(Duration::try_from_secs_f64(seconds).unwrap_or_default(), doubt);
}

#[unsafe(no_mangle)]
extern "C" fn steady_server_sleep(server: &mut Server) -> bool {
    server.sleep(None)
}

#[unsafe(no_mangle)]
extern "C" fn steady_server_has_calls(server: &mut Server) -> bool {
    server.has_calls()
}

/// Takes one, and returns whether there was one.
#[unsafe(no_mangle)]
extern "C" fn steady_server_tally(server: &mut Server, tally: &mut Tally) -> bool {
    server.tallies.pop_first().map(|(_, found)| *tally = found).is_some()
}
