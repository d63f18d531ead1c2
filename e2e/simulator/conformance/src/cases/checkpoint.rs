//! The checkpoint API, called by a process on itself.

use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::sharing;
use crate::call::*;
use crate::gpu::{self, MIB, Meter};
use crate::peer::{Peer, listen, reply};

cases! {
    Together: a_checkpoint_empties_the_card_and_keeps_the_data, steps_out_of_order_are_refused,
        a_lock_blocks_cuda_calls, a_lock_blocks_nvml_calls, a_checkpoint_blocks_cuda_calls,
        a_checkpoint_blocks_nvml_calls, a_call_blocked_by_the_lock_survives_a_checkpoint,
        a_lock_waits_for_queued_work, an_open_import_ruins_the_restore, a_closed_import_does_no_harm,
        managed_memory_prevents_a_checkpoint, an_exported_handle_does_no_harm,
        an_imported_handle_ruins_the_restore;
    Alone: a_restore_without_room_fails_for_good;
    Peer: watch_a_process, export_memory, import_and_park, fill_the_card;
}

const RUNNING: u64 = 0;
const LOCKED: u64 = 1;
const CHECKPOINTED: u64 = 2;

fn state() -> u64 {
    get!(cuCheckpointProcessGetState(std::process::id(); out))
}

/// Takes one step, and returns its code and the state that it left.
fn step_within(name: &str, timeout_ms: u64) -> (u32, u64) {
    let arguments = [timeout_ms, 0, 0, 0, 0, 0, 0, 0];
    (
        call(&format!("cuCheckpointProcess{name}"), &[std::process::id().into(), (&arguments).word()]) as u32,
        state(),
    )
}

fn step(name: &str) -> (u32, u64) {
    step_within(name, 0)
}

#[track_caller]
pub fn park() {
    same!([step("Lock"), step("Checkpoint")], [(0, LOCKED), (0, CHECKPOINTED)]);
}

#[track_caller]
pub fn wake() {
    same!([step("Restore"), step("Unlock")], [(0, LOCKED), (0, RUNNING)]);
}

/// After one failed restore, the process stays checkpointed whatever is tried.
#[track_caller]
fn is_lost() {
    same!(["Restore", "Unlock"].map(step), [(OPERATING_SYSTEM, CHECKPOINTED), (ILLEGAL_STATE, CHECKPOINTED)]);
}

/// Ends the process without the exit handlers, which would call a driver that no longer answers.
fn leave() -> ! {
    // SAFETY: `_exit` takes no pointers, and all output has been written.
    unsafe { libc::_exit(crate::check::failed().into()) }
}

/// Starts a call on a thread of its own, and checks that it has not returned a little later.
#[track_caller]
fn blocked(call: impl FnOnce() -> u32 + Send + 'static) -> JoinHandle<u32> {
    let thread = thread::spawn(call);
    thread::sleep(Duration::from_millis(150));
    same!(thread.is_finished(), false);
    thread
}

fn watch_a_process() {
    ok!(cuInit(0));
    let meter = Meter::new();
    for _ in 0..2 {
        reply(&[meter.of(listen()[0] as u32).unwrap_or(0) as u64]);
    }
}

fn a_checkpoint_empties_the_card_and_keeps_the_data() {
    let (mut watcher, pid) = (Peer::start("watch_a_process", &[]), [std::process::id().into()]);
    let context = gpu::start();
    let address = gpu::allocate(64 * MIB);
    gpu::fill(address, 7, 1);
    same!(watcher.ask(&pid), [582]);
    park();
    same!(watcher.ask(&pid), [0]);
    same!(get!(cuCtxGetCurrent(out)), context);
    same!((get!(cuCtxGetDevice(out)), get!(cuCtxGetDevice_v2(out, context))), (0, 0));
    same!(get!(cuDevicePrimaryCtxGetState(0, &mut 0; out)), 1);
    ok!(cuDeviceGetCount(&mut 0));
    wake();
    same!((gpu::words(address), Meter::new().own()), ([7], Some(582)));
    watcher.finish();
}

fn steps_out_of_order_are_refused() {
    gpu::start();
    same!(["Checkpoint", "Restore", "Unlock"].map(step), [(ILLEGAL_STATE, RUNNING); 3]);
    same!(["Lock", "Lock", "Unlock"].map(step), [(0, LOCKED), (ILLEGAL_STATE, LOCKED), (0, RUNNING)]);
}

fn blocked_allocation(context: u64) -> JoinHandle<u32> {
    blocked(move || code!(cuCtxSetCurrent(context)) + code!(cuMemAlloc_v2(&mut 0u64, 2 * MIB)))
}

fn a_lock_blocks_cuda_calls() {
    let context = gpu::start();
    same!(step("Lock"), (0, LOCKED));
    let call = blocked_allocation(context);
    same!((step("Unlock"), call.join().ok()), ((0, RUNNING), Some(0)));
}

fn a_lock_blocks_nvml_calls() {
    gpu::start();
    let meter = Meter::new();
    same!(step("Lock"), (0, LOCKED));
    let call = blocked(move || meter.grown() as u32);
    same!((step("Unlock"), call.join().ok()), ((0, RUNNING), Some(0)));
}

fn a_checkpoint_blocks_cuda_calls() {
    let context = gpu::start();
    park();
    let call = blocked_allocation(context);
    wake();
    same!(call.join().ok(), Some(0));
}

fn a_checkpoint_blocks_nvml_calls() {
    gpu::start();
    ok!(nvmlInit_v2());
    park();
    let call = blocked(|| code!(nvmlDeviceGetCount_v2(&mut 0)));
    wake();
    same!(call.join().ok(), Some(0));
}

fn a_call_blocked_by_the_lock_survives_a_checkpoint() {
    let context = gpu::start();
    same!(step("Lock"), (0, LOCKED));
    let call = blocked_allocation(context);
    same!(step("Checkpoint"), (0, CHECKPOINTED));
    wake();
    same!(call.join().ok(), Some(0));
}

fn a_lock_waits_for_queued_work() {
    gpu::start();
    let (spin, start) = (gpu::kernel(c"sim_spin"), Instant::now());
    gpu::launch(spin, 0, &[3000]);
    same!(step_within("Lock", 50), (NOT_READY, RUNNING));
    same!(step("Lock"), (0, LOCKED));
    within!(start.elapsed().as_millis(), 2995..);
    same!(step("Unlock"), (0, RUNNING));
    ok!(cuStreamQuery(0));
}

fn export_memory() {
    gpu::start();
    listen();
    reply(&sharing::export_by_ipc().1);
    listen();
    reply(&[]);
}

fn import() -> (Peer, u64) {
    let mut exporter = Peer::start("export_memory", &[]);
    gpu::start();
    let address = sharing::open(&exporter.ask(&[]));
    (exporter, address)
}

fn an_open_import_ruins_the_restore() {
    let (mut exporter, _) = import();
    park();
    same!(step("Restore"), (INVALID_VALUE, CHECKPOINTED));
    is_lost();
    exporter.ask(&[]);
    exporter.finish();
    leave();
}

fn a_closed_import_does_no_harm() {
    let (mut exporter, address) = import();
    ok!(cuIpcCloseMemHandle(address));
    park();
    wake();
    gpu::allocate(MIB);
    exporter.ask(&[]);
    exporter.finish();
}

fn managed_memory_prevents_a_checkpoint() {
    gpu::start();
    let managed = get!(cuMemAllocManaged(out, 2 * MIB, 1));
    same!(["Lock", "Checkpoint", "Unlock"].map(step), [(0, LOCKED), (NOT_SUPPORTED, LOCKED), (0, RUNNING)]);
    ok!(cuMemFree_v2(managed));
    same!(["Lock", "Checkpoint", "Unlock"].map(step), [(0, LOCKED), (UNKNOWN, LOCKED), (0, RUNNING)]);
}

fn an_exported_handle_does_no_harm() {
    gpu::start();
    let (_, address, _) = sharing::export_by_descriptor();
    park();
    wake();
    same!(gpu::words(address), [7]);
}

fn import_and_park() {
    gpu::start();
    let descriptor = listen()[0];
    gpu::map(get!(cuMemImportFromShareableHandle(out, descriptor, 1)), sharing::SIZE);
    sharing::close(descriptor);
    park();
    same!(step("Restore"), (NOT_SUPPORTED, CHECKPOINTED));
    is_lost();
    reply(&[]);
    leave();
}

fn an_imported_handle_ruins_the_restore() {
    gpu::start();
    let (_, _, descriptor) = sharing::export_by_descriptor();
    let mut importer = Peer::start("import_and_park", &[]);
    importer.ask(&[descriptor]);
    importer.finish();
}

fn fill_the_card() {
    gpu::start();
    listen();
    let address = gpu::allocate(get!(cuMemGetInfo_v2(out, &mut 0u64)) - 128 * MIB);
    reply(&[]);
    listen();
    ok!(cuMemFree_v2(address));
    reply(&[]);
}

fn a_restore_without_room_fails_for_good() {
    let mut filler = Peer::start("fill_the_card", &[]);
    gpu::start();
    park();
    filler.ask(&[]);
    same!(step("Restore"), (OUT_OF_MEMORY, CHECKPOINTED));
    filler.ask(&[]);
    filler.finish();
    is_lost();
    leave();
}
