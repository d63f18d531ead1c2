//! What swap relies on: memory can be taken from behind an address, and other memory put there.

use super::checkpoint::{park, wake};
use super::sharing::{SIZE, close, export_by_descriptor};
use crate::call::*;
use crate::gpu::{self, EXPORTABLE, MIB, Meter};
use crate::peer::{Peer, listen, reply};

cases! {
    Together: an_address_and_its_graph_outlast_their_memory, an_empty_range_outlasts_a_checkpoint,
        an_importer_that_has_unmapped_can_be_checkpointed, a_context_without_stacks_still_copies,
        pieces_side_by_side_are_one_range_to_a_copy;
    Peer: import_twice;
}

/// Maps new memory at a reserved address, and returns its handle.
fn back(address: u64) -> u64 {
    let handle = get!(cuMemCreate(out, SIZE, &EXPORTABLE, 0));
    ok!(cuMemMap(address, SIZE, 0, handle, 0));
    ok!(cuMemSetAccess(address, SIZE, &[1u32, 0, 3], 1));
    handle
}

fn strip(address: u64, handle: u64) {
    ok!(cuMemUnmap(address, SIZE));
    ok!(cuMemRelease(handle));
}

fn reserve(size: u64) -> u64 {
    get!(cuMemAddressReserve(out, size, 0, 0, 0))
}

/// Copies a page to pinned memory, lets `meanwhile` happen, and copies it back.
fn round_trip(address: u64, stream: u64, meanwhile: impl FnOnce()) {
    let pinned = get!(cuMemHostAlloc(out, 2 * MIB, 0));
    ok!(cuMemcpyDtoHAsync_v2(pinned, address, 2 * MIB, stream));
    ok!(cuStreamSynchronize(stream));
    meanwhile();
    ok!(cuMemcpyHtoDAsync_v2(address, pinned, 2 * MIB, stream));
    ok!(cuStreamSynchronize(stream));
    ok!(cuMemFreeHost(pinned));
}

fn an_address_and_its_graph_outlast_their_memory() {
    gpu::start();
    let (address, stream, add) = (reserve(SIZE), gpu::stream(), gpu::kernel(c"sim_add"));
    let handle = back(address);
    gpu::fill(address, 7, 1);
    ok!(cuStreamBeginCapture_v2(stream, 0));
    gpu::launch(add, stream, &[address, 1, 1]);
    let graph = get!(cuGraphInstantiateWithFlags(out, get!(cuStreamEndCapture(stream; out)), 0));
    ok!(cuGraphLaunch(graph, stream));
    round_trip(address, stream, || {
        let meter = Meter::new();
        strip(address, handle);
        same!(meter.grown(), -64);
        // Other memory takes the pages that were given up.
        gpu::fill(gpu::allocate(SIZE), 99, 1);
        back(address);
    });
    ok!(cuGraphLaunch(graph, stream));
    ok!(cuStreamSynchronize(stream));
    same!(gpu::words(address), [9]);
}

fn an_empty_range_outlasts_a_checkpoint() {
    gpu::start();
    let address = reserve(SIZE);
    strip(address, back(address));
    park();
    wake();
    back(address);
    gpu::fill(address, 7, 1);
    same!(gpu::words(address), [7]);
}

fn import_twice() {
    gpu::start();
    let (address, descriptor) = (reserve(SIZE), listen()[0]);
    let import = || {
        let handle = get!(cuMemImportFromShareableHandle(out, descriptor, 1));
        ok!(cuMemMap(address, SIZE, 0, handle, 0));
        ok!(cuMemSetAccess(address, SIZE, &[1u32, 0, 3], 1));
        handle
    };
    let handle = import();
    same!(gpu::words(address), [7]);
    strip(address, handle);
    park();
    reply(&[]);
    listen();
    wake();
    import();
    same!(gpu::words(address), [8]);
    reply(&[]);
}

fn an_importer_that_has_unmapped_can_be_checkpointed() {
    gpu::start();
    let (_, address, descriptor) = export_by_descriptor();
    let mut peer = Peer::start("import_twice", &[]);
    close(descriptor);
    peer.ask(&[descriptor]);
    gpu::fill(address, 8, 1);
    peer.ask(&[]);
    peer.finish();
}

fn a_context_without_stacks_still_copies() {
    const STACK: u32 = 0;
    gpu::start();
    let (address, stream) = (reserve(SIZE), gpu::stream());
    let handle = back(address);
    gpu::fill(address, 7, 1);
    ok!(cuCtxSetLimit(STACK, 0));
    let meter = Meter::new();
    round_trip(address, stream, || {
        strip(address, handle);
        back(address);
    });
    same!((gpu::words(address), get!(cuCtxGetLimit(out, STACK))), ([7], 0));
    within!(meter.grown(), 0..=2);
}

fn pieces_side_by_side_are_one_range_to_a_copy() {
    gpu::start();
    let address = reserve(2 * SIZE + 2 * MIB);
    let (seam, end) = (address + SIZE, address + 2 * SIZE);
    back(address);
    back(seam);
    ok!(cuMemcpyHtoD_v2(seam - 4, &[5u32, 6], 8));
    same!(gpu::words(seam - 4), [5, 6]);
    fails!(cuMemcpyHtoD_v2(end - 4, &[5u32, 6], 8), INVALID_VALUE);
}
