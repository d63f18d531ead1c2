//! Memory that two processes share.

use crate::call::*;
use crate::gpu::{self, EXPORTABLE, MIB, Meter, ON_CARD};
use crate::peer::{Peer, listen, reply};

cases! {
    Together: an_ipc_importer_pays_only_after_the_exporter_frees,
        a_handle_importer_pays_only_after_the_exporter_releases;
    Peer: import_by_ipc, import_by_descriptor;
}

pub const SIZE: u64 = 64 * MIB;

/// Allocates memory that starts with the word 7, and returns its address and IPC handle.
pub fn export_by_ipc() -> (u64, [u64; 8]) {
    let (address, mut handle) = (gpu::allocate(SIZE), [0u64; 8]);
    gpu::fill(address, 7, 1);
    ok!(cuIpcGetMemHandle(&mut handle, address));
    (address, handle)
}

pub fn open(handle: &[u64]) -> u64 {
    let mut address = 0;
    same!(open_ipc(&mut address, handle.try_into().expect("a handle has 64 bytes")), 0);
    address
}

/// Creates and maps memory that starts with the word 7, and returns its handle, its address and a
/// descriptor that a peer inherits.
pub fn export_by_descriptor() -> (u64, u64, u64) {
    let handle = get!(cuMemCreate(out, SIZE, &EXPORTABLE, 0));
    let address = gpu::map(handle, SIZE);
    gpu::fill(address, 7, 1);
    let descriptor = get!(cuMemExportToShareableHandle(out, handle, 1, 0));
    // SAFETY: `fcntl` takes no pointers here.
    unsafe { libc::fcntl(descriptor as i32, libc::F_SETFD, 0) };
    (handle, address, descriptor)
}

pub fn close(descriptor: u64) {
    // SAFETY: the descriptor is the case's own, and nothing else refers to it.
    unsafe { libc::close(descriptor as i32) };
}

/// The importer's part: it reads and writes, and then sees the exporter let go.
fn use_and_inherit(meter: Meter, address: u64) {
    same!((gpu::words(address), meter.grown()), ([7], 0));
    gpu::fill(address + SIZE - 4, 8, 1);
    reply(&[]);
    listen();
    same!((gpu::words(address), meter.grown()), ([7], 64));
}

fn import_by_ipc() {
    gpu::start();
    let (meter, handle) = (Meter::new(), listen());
    let address = open(&handle);
    same!(open(&handle), address);
    ok!(cuIpcCloseMemHandle(address));
    use_and_inherit(meter, address);
    ok!(cuIpcCloseMemHandle(address));
    same!(meter.grown(), 0);
    fails!(cuIpcCloseMemHandle(address), INVALID_VALUE);
    same!(open_ipc(&mut 0, [0; 8]), INVALID_VALUE);
    reply(&[]);
}

fn an_ipc_importer_pays_only_after_the_exporter_frees() {
    let mut peer = Peer::start("import_by_ipc", &[]);
    gpu::start();
    let (meter, (address, handle)) = (Meter::new(), export_by_ipc());
    same!(open_ipc(&mut 0, handle), INVALID_CONTEXT);
    peer.ask(&handle);
    same!((gpu::words(address + SIZE - 4), meter.grown()), ([8], 64));
    ok!(cuMemFree_v2(address));
    same!(meter.grown(), 0);
    peer.ask(&[]);
    peer.finish();
}

fn import_by_descriptor() {
    gpu::start();
    let (meter, descriptor) = (Meter::new(), listen()[0]);
    let handle = get!(cuMemImportFromShareableHandle(out, descriptor, 1));
    close(descriptor);
    let address = gpu::map(handle, SIZE);
    ok!(cuMemRelease(handle));
    use_and_inherit(meter, address);
    ok!(cuMemUnmap(address, SIZE));
    same!(meter.grown(), 0);
    reply(&[]);
}

fn a_handle_importer_pays_only_after_the_exporter_releases() {
    gpu::start();
    let private = get!(cuMemCreate(out, 2 * MIB, &ON_CARD, 0));
    fails!(cuMemExportToShareableHandle(&mut 0, private, 1, 0), INVALID_VALUE);
    let (meter, (handle, address, descriptor)) = (Meter::new(), export_by_descriptor());
    let mut peer = Peer::start("import_by_descriptor", &[]);
    close(descriptor);
    peer.ask(&[descriptor]);
    same!((gpu::words(address + SIZE - 4), meter.grown()), ([8], 64));
    ok!(cuMemUnmap(address, SIZE));
    ok!(cuMemRelease(handle));
    same!(meter.grown(), 0);
    peer.ask(&[]);
    peer.finish();
}
