//! Graphs and their memory.

use crate::call::*;
use crate::gpu::{self, MIB, Meter, ON_CARD};

cases! {
    Together: graph_memory_is_taken_at_launch_and_kept, live_graph_allocations_are_not_shared,
        graphs_can_be_built_and_nested;
}

const GLOBAL: u32 = 0;
const CHILD: u64 = 4;
const ALLOCATE: u64 = 10;
const FREE: u64 = 11;

fn reserved() -> u64 {
    get!(cuDeviceGetGraphMemAttribute(0, 2; out)) / MIB
}

fn capture(stream: u64, work: impl FnOnce()) -> u64 {
    ok!(cuStreamBeginCapture_v2(stream, GLOBAL));
    work();
    get!(cuStreamEndCapture(stream; out))
}

fn nodes(graph: u64) -> Vec<u64> {
    let mut count = get!(cuGraphGetNodes(graph, 0; out));
    let mut nodes = vec![0; count as usize];
    ok!(cuGraphGetNodes(graph, nodes.as_mut_slice(), &mut count));
    nodes
}

fn kinds(graph: u64) -> Vec<u64> {
    nodes(graph).into_iter().map(|node| get!(cuGraphNodeGetType(node; out))).collect()
}

fn replay(exec: u64, stream: u64) {
    ok!(cuGraphLaunch(exec, stream));
    ok!(cuStreamSynchronize(stream));
}

fn graph_memory_is_taken_at_launch_and_kept() {
    gpu::start();
    let (stream, add, out) = (gpu::stream(), gpu::kernel(c"sim_add"), gpu::allocate(4));
    gpu::fill(out, 0, 1);
    let (meter, mut addresses) = (Meter::new(), [0; 2]);
    let graph = capture(stream, || {
        addresses[0] = get!(cuMemAllocAsync(out, 128 * MIB, stream));
        ok!(cuMemsetD32Async(addresses[0], 40, 1, stream));
        gpu::launch(add, stream, &[addresses[0], 1, 2]);
        ok!(cuMemcpyDtoDAsync_v2(out, addresses[0], 4, stream));
        ok!(cuMemFreeAsync(addresses[0], stream));
        addresses[1] = get!(cuMemAllocAsync(out, 64 * MIB, stream));
        ok!(cuMemFreeAsync(addresses[1], stream));
    });
    same!(kinds(graph), [ALLOCATE, 2, 0, 1, FREE, ALLOCATE, FREE]);
    let mut parameters = [0u64; 15];
    ok!(cuGraphMemAllocNodeGetParams(nodes(graph)[0], &mut parameters));
    same!((parameters[1], parameters[13], parameters[14]), (ON_CARD[1], 128 * MIB, addresses[0]));
    same!(get!(cuGraphMemFreeNodeGetParams(nodes(graph)[4]; out)), addresses[1]);
    same!((meter.grown(), gpu::words(out)), (0, [0]));
    let exec = get!(cuGraphInstantiateWithFlags(out, graph, 0));
    same!((meter.grown(), reserved()), (2, 0));
    replay(exec, stream);
    replay(exec, stream);
    same!((meter.grown(), reserved(), gpu::words(out)), (130, 128, [42]));
    same!(get!(cuDeviceGetGraphMemAttribute(0, 0; out)), 128 * MIB);
    ok!(cuDeviceGraphMemTrim(0));
    same!((meter.grown(), reserved()), (2, 0));
    ok!(cuGraphUpload(exec, stream));
    ok!(cuStreamSynchronize(stream));
    ok!(cuGraphExecDestroy(exec));
    ok!(cuGraphDestroy(graph));
    same!((meter.grown(), reserved()), (130, 128));
}

fn live_graph_allocations_are_not_shared() {
    gpu::start();
    let (stream, mut kept) = (gpu::stream(), 0);
    let keeps = capture(stream, || kept = get!(cuMemAllocAsync(out, 90 * MIB, stream)));
    let frees = capture(stream, || ok!(cuMemFreeAsync(get!(cuMemAllocAsync(out, 64 * MIB, stream)), stream)));
    let (keeps_exec, frees) =
        (get!(cuGraphInstantiate_v2(out, keeps, 0, 0, 0)), get!(cuGraphInstantiate(out, frees, 0, 0, 0)));
    replay(frees, stream);
    replay(keeps_exec, stream);
    same!(reserved(), 96);
    fails!(cuGraphLaunch(keeps_exec, stream), INVALID_VALUE);
    replay(frees, stream);
    same!(reserved(), 160);
    ok!(cuGraphExecDestroy(keeps_exec));
    ok!(cuDeviceGraphMemTrim(0));
    gpu::fill(kept, 5, 1);
    same!((reserved(), gpu::words(kept)), (96, [5]));
    ok!(cuMemFree_v2(kept));
    ok!(cuDeviceGraphMemTrim(0));
    same!(reserved(), 0);

    // Flag 1 frees the last launch's allocations, and flag 2 uploads.
    let again = get!(cuGraphInstantiateWithParams(out, keeps, &mut [1 | 2, stream, 0, 0]));
    same!(reserved(), 96);
    replay(again, stream);
    replay(again, stream);
    same!(reserved(), 96);
}

fn graphs_can_be_built_and_nested() {
    gpu::start();
    let (stream, out) = (gpu::stream(), gpu::allocate(4));
    let [parent, allocating] = [(); 2].map(|()| get!(cuGraphCreate(out, 0)));
    let mut parameters = [0u64; 15];
    parameters[..11].copy_from_slice(&ON_CARD);
    parameters[13] = 64 * MIB;
    let allocation = get!(cuGraphAddMemAllocNode(out, allocating, 0, 0, &mut parameters));
    get!(cuGraphAddMemFreeNode(out, allocating, &allocation, 1, parameters[14]));
    fails!(cuGraphAddChildGraphNode(&mut 0u64, parent, 0, 0, allocating), NOT_SUPPORTED);

    let filling = capture(stream, || ok!(cuMemsetD32Async(out, 9, 1, stream)));
    let copied = get!(cuGraphAddChildGraphNode(out, parent, 0, 0, filling));
    ok!(cuGraphDestroy(filling));
    let mut moving = [0u64; 32];
    moving[..4].copy_from_slice(&[CHILD, 0, allocating, 1]);
    let moved = get!(cuGraphAddNode_v2(out, parent, &copied, 0, 1, &mut moving));
    same!(kinds(parent), [CHILD, CHILD]);
    same!(kinds(get!(cuGraphChildGraphNodeGetGraph(moved; out))), [ALLOCATE, FREE]);
    replay(get!(cuGraphInstantiateWithFlags(out, parent, 0)), stream);
    same!(gpu::words(out), [9]);
    // The real driver sometimes takes one chunk more than the footprint.
    within!(reserved(), 64..=96);
}
