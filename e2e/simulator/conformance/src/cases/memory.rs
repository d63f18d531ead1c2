//! Plain, pitched, managed and `cuMemCreate` memory, and the data in it.

use crate::call::*;
use crate::gpu::{self, MIB, Meter, ON_CARD};

cases! {
    Together: allocations_take_whole_pages, data_moves, nvml_omits_managed_and_pinned_memory,
        created_memory_lives_while_held_or_mapped;
    Alone: the_card_counts_what_its_processes_hold, managed_memory_fills_the_card_once_touched;
}

fn allocations_take_whole_pages() {
    gpu::start();
    let meter = Meter::new();
    let sizes = [
        1000,
        1000,
        MIB,
        MIB,
        MIB / 2,
        MIB + 4096,
        4096,
        3 * MIB,
        MIB / 2,
        MIB - 4096,
        MIB - 4096,
        5 * MIB + 1,
    ];
    let steps = sizes.map(|size| (gpu::allocate(size), meter.grown()));
    same!(steps.map(|(_, grown)| grown), [2, 2, 2, 4, 4, 6, 6, 10, 10, 10, 12, 18]);
    same!((steps[0].0 % (2 * MIB), steps[1].0 - steps[0].0), (0, 1024));
    same!(get!(cuMemGetAddressRange_v2(out, 0, steps[7].0 + MIB)), steps[7].0);
    fails!(cuMemFree_v2(steps[7].0 + 4096), INVALID_VALUE);
    let after_frees = steps.map(|(address, _)| {
        ok!(cuMemFree_v2(address));
        meter.grown()
    });
    same!(after_frees, [18, 18, 18, 18, 18, 18, 16, 12, 10, 8, 6, 0]);
    fails!(cuMemFree_v2(steps[0].0), INVALID_VALUE);
    ok!(cuMemFree_v2(0));
    fails!(cuMemAlloc_v2(&mut 0u64, 0), INVALID_VALUE);
    fails!(cuMemAlloc_v2(0, MIB), INVALID_VALUE);
    fails!(cuMemAlloc_v2(&mut 0u64, 1u64 << 40), OUT_OF_MEMORY);
    fails!(cuMemAlloc_v2(&mut 0u64, u64::MAX), OUT_OF_MEMORY);
    fails!(cuMemAlloc(&mut 0u64, 1024), INVALID_CONTEXT);
    same!((get!(cuMemAllocPitch_v2(&mut 0u64; out, 513, 10_000, 4)), meter.grown()), (1024, 10));
    fails!(cuMemAllocPitch_v2(&mut 0u64, &mut 0u64, 513, 10, 3), INVALID_VALUE);
}

fn data_moves() {
    gpu::start();
    let data: Vec<u8> = (0..300_001u32).map(|n| (n % 251) as u8).collect();
    let (first, second) = (gpu::allocate(4 * MIB), gpu::allocate(4 * MIB));
    ok!(cuMemsetD32_v2(second, 0x0403_0201, MIB));
    ok!(cuMemcpyHtoD_v2(first + 3, data.as_slice(), data.len()));
    ok!(cuMemcpyDtoD_v2(second + 70_001, first + 3, data.len()));
    ok!(cuMemsetD8_v2(second + 100_000, 9, 200_000));
    let mut expected = [1, 2, 3, 4].repeat(MIB as usize);
    expected[70_001..][..data.len()].copy_from_slice(&data);
    expected[100_000..300_000].fill(9);
    let mut found = vec![0u8; expected.len() - 1];
    ok!(cuMemcpyDtoH_v2_ptds(found.as_mut_slice(), second + 1, expected.len() - 1));
    same!(found.iter().zip(&expected[1..]).position(|(found, expected)| found != expected), None);
    fails!(cuMemcpyHtoD_v2(second + 4 * MIB - 4, data.as_slice(), 8), INVALID_VALUE);
    fails!(cuMemsetD8_v2(4096, 0, 1), INVALID_VALUE);
}

fn nvml_omits_managed_and_pinned_memory() {
    gpu::start();
    let meter = Meter::new();
    let managed = get!(cuMemAllocManaged(out, 8 * MIB, 1));
    gpu::fill(managed, 0x0000_6968, 2 * MIB);
    let pinned = get!(cuMemHostAlloc(out, 8 * MIB, 0));
    same!(meter.grown(), 0);
    ok!(cuMemcpyDtoH_v2(pinned, managed, 4));
    same!([text(managed), text(pinned)], ["hi", "hi"]);
    ok!(cuMemFree_v2(managed));
    ok!(cuMemFreeHost(pinned));
    fails!(cuMemAllocManaged(&mut 0u64, MIB, 0), INVALID_VALUE);
}

fn created_memory_lives_while_held_or_mapped() {
    const SIZE: u64 = 64 * MIB;
    ok!(cuInit(0));
    same!(get!(cuMemGetAllocationGranularity(out, &ON_CARD, 0)), 2 * MIB);
    let handle = get!(cuMemCreate(out, SIZE, &ON_CARD, 0));
    let meter = Meter::new();
    same!(meter.own(), None);
    gpu::start();
    same!(meter.grown(), 518 + 64);
    let meter = Meter::new();
    fails!(cuMemCreate(&mut 0u64, MIB, &ON_CARD, 0), INVALID_VALUE);
    fails!(cuMemCreate(&mut 0u64, 1u64 << 40, &ON_CARD, 0), OUT_OF_MEMORY);

    let (first, both) = (gpu::map(handle, SIZE), get!(cuMemAddressReserve(out, 2 * SIZE, 0, 0, 0)));
    fails!(cuMemMap(first, SIZE, 0, handle, 0), INVALID_VALUE);
    fails!(cuMemMap(both, SIZE / 2, 2 * MIB, handle, 0), NOT_SUPPORTED);
    ok!(cuMemMap(both, SIZE, 0, handle, 0));
    ok!(cuMemMap(both + SIZE, SIZE, 0, handle, 0));
    ok!(cuMemSetAccess(both, 2 * SIZE, &[1u32, 0, 3], 1));
    gpu::fill(first, 7, SIZE / 4);
    same!(gpu::words(both + SIZE - 4), [7, 7]);
    fails!(cuIpcGetMemHandle(&mut [0u64; 8], first), INVALID_VALUE);
    fails!(cuMemFree_v2(first), INVALID_VALUE);
    ok!(cuMemRelease(handle));
    ok!(cuMemUnmap(both, 2 * SIZE));
    same!((meter.grown(), get!(cuMemRetainAllocationHandle(out, first + 4096))), (0, handle));
    fails!(cuMemAddressFree(first, SIZE), INVALID_VALUE);
    ok!(cuMemUnmap(first, SIZE));
    ok!(cuMemAddressFree(first, SIZE));
    same!(meter.grown(), 0);
    ok!(cuMemRelease(handle));
    same!(meter.grown(), -64);
}

fn the_card_counts_what_its_processes_hold() {
    gpu::start();
    let meter = Meter::new();
    let free = || (get!(cuMemGetInfo_v2(out, &mut 0u64)) / MIB) as i64;
    same!(get!(cuMemGetInfo_v2(&mut 0u64; out)), get!(cuDeviceTotalMem_v2(out, 0)));
    let before = free();
    within!(meter.free() - before, -1..=1);
    gpu::allocate(1024 * MIB);
    same!(before - free(), 1024);
    within!(before - meter.free(), 1023..=1025);
}

fn managed_memory_fills_the_card_once_touched() {
    gpu::start();
    let free = || get!(cuMemGetInfo_v2(out, &mut 0u64)) as i64;
    let before = free();
    gpu::fill(get!(cuMemAllocManaged(out, 64 * MIB, 1)), 1, 16 * MIB);
    // The real driver takes room in larger steps.
    within!((before - free()) >> 20, 64..=128);
}
