//! Stream-ordered allocation.

use crate::call::*;
use crate::gpu::{self, MIB, Meter, ON_CARD};

cases! {
    Together: a_pool_grows_in_chunks_and_shrinks_at_a_sync, a_pool_keeps_idle_chunks_until_trimmed,
        a_destroyed_pool_lives_until_its_last_free;
    Alone: a_managed_pool_is_unlisted_and_keeps_its_pages_after_a_trim;
}

const THRESHOLD: u32 = 4;
const RESERVED: u32 = 5;
const RESERVED_HIGH: u32 = 6;
const USED: u32 = 7;

fn mib(pool: u64, attribute: u32) -> u64 {
    get!(cuMemPoolGetAttribute(pool, attribute; out)) / MIB
}

fn a_pool_grows_in_chunks_and_shrinks_at_a_sync() {
    gpu::start();
    let (stream, pool, meter) = (gpu::stream(), get!(cuDeviceGetDefaultMemPool(out, 0)), Meter::new());
    same!((get!(cuDeviceGetMemPool(out, 0)), mib(pool, THRESHOLD)), (pool, 0));
    let sizes = [1000, 31 * MIB, 2 * MIB, 33 * MIB, 100 * MIB + 1];
    let steps = sizes.map(|size| (get!(cuMemAllocAsync(out, size, stream)), meter.grown()));
    same!(steps.map(|(_, grown)| grown), [32, 32, 64, 96, 192]);
    same!(get!(cuMemPoolGetAttribute(pool, USED; out)), sizes.iter().sum::<u64>());
    steps[3..].iter().for_each(|&(address, _)| ok!(cuMemFreeAsync_ptsz(address, stream)));
    ok!(cuMemPoolTrimTo(pool, 0));
    same!((meter.grown(), mib(pool, RESERVED), mib(pool, USED)), (192, 192, 33));
    ok!(cuStreamSynchronize(stream));
    same!((meter.grown(), mib(pool, RESERVED), mib(pool, RESERVED_HIGH)), (64, 64, 192));
    same!(get!(cuMemAllocAsync(out, 0, stream)), 0);
    fails!(cuMemAllocAsync(&mut 0u64, 1u64 << 40, stream), OUT_OF_MEMORY);
    fails!(cuMemPoolDestroy(pool), INVALID_VALUE);

    let plain = gpu::allocate(64 * MIB);
    ok!(cuMemFreeAsync(plain, stream));
    ok!(cuStreamSynchronize(stream));
    same!(meter.grown(), 64);
    ok!(cuDevicePrimaryCtxReset_v2(0));
    same!((meter.own(), mib(pool, RESERVED)), (None, 64));
}

fn a_pool_keeps_idle_chunks_until_trimmed() {
    gpu::start();
    let (stream, pool, meter) = (gpu::stream(), get!(cuDeviceGetDefaultMemPool(out, 0)), Meter::new());
    ok!(cuMemPoolSetAttribute(pool, THRESHOLD, &u64::MAX));
    let blocks = [(); 6].map(|()| get!(cuMemAllocAsync(out, 64 * MIB, stream)));
    blocks.iter().step_by(2).for_each(|&address| ok!(cuMemFreeAsync(address, stream)));
    ok!(cuStreamSynchronize(stream));
    same!((meter.grown(), mib(pool, USED)), (384, 192));
    // No hole is large enough, but the holes' chunks can move.
    let large = get!(cuMemAllocAsync_ptsz(out, 128 * MIB, stream));
    same!(meter.grown(), 384);
    ok!(cuStreamSynchronize(stream));
    ok!(cuMemFree_v2(large));
    ok!(cuMemPoolTrimTo(pool, 250 * MIB));
    same!(meter.grown(), 256);
    std::thread::scope(|scope| _ = scope.spawn(|| ok!(cuMemPoolTrimTo(pool, 0))));
    same!(meter.grown(), 192);
}

fn a_destroyed_pool_lives_until_its_last_free() {
    gpu::start();
    let (stream, pool, meter) = (gpu::stream(), get!(cuMemPoolCreate(out, &ON_CARD)), Meter::new());
    let first = get!(cuMemAllocFromPoolAsync(out, 100 * MIB, pool, stream));
    ok!(cuDeviceSetMemPool(0, pool));
    let second = get!(cuMemAllocAsync(out, 20 * MIB, stream));
    same!((meter.grown(), mib(pool, USED)), (128, 120));
    ok!(cuMemPoolDestroy(pool));
    same!(get!(cuDeviceGetMemPool(out, 0)), get!(cuDeviceGetDefaultMemPool(out, 0)));
    ok!(cuMemFreeAsync(first, stream));
    ok!(cuMemFreeAsync(second, stream));
    same!(meter.grown(), 128);
    ok!(cuStreamSynchronize(stream));
    same!(meter.grown(), 0);
}

fn a_managed_pool_is_unlisted_and_keeps_its_pages_after_a_trim() {
    gpu::start();
    let mut managed = ON_CARD;
    managed[0] = 2;
    let (pool, meter) = (get!(cuMemPoolCreate(out, &managed)), Meter::new());
    let free = meter.free();
    let address = get!(cuMemAllocFromPoolAsync(out, 300 * MIB, pool, 0));
    gpu::fill(address, 1, 75 * MIB);
    same!((mib(pool, RESERVED), meter.grown(), free - meter.free()), (320, 0, 384));
    ok!(cuMemFreeAsync(address, 0));
    ok!(cuCtxSynchronize());
    ok!(cuMemPoolTrimTo(pool, 0));
    same!((mib(pool, RESERVED), free - meter.free()), (0, 384));
}
