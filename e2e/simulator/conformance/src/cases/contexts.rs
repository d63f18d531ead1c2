//! Contexts of every kind, and their limits.

use crate::call::*;
use crate::gpu::{self, MIB, Meter};

cases! {
    Together: a_primary_context_lives_while_retained, created_contexts_stack_and_free_their_memory,
        the_stack_limit_reserves_memory, a_green_context_retains_the_primary;
}

const CONTEXT: i64 = 518;

fn is_active() -> bool {
    get!(cuDevicePrimaryCtxGetState(0, &mut 0; out)) == 1
}

fn a_primary_context_lives_while_retained() {
    ok!(cuInit(0));
    let meter = Meter::new();
    same!(is_active(), false);
    fails!(cuDevicePrimaryCtxRelease_v2(0), INVALID_CONTEXT);
    let context = get!(cuDevicePrimaryCtxRetain(out, 0));
    same!((is_active(), meter.grown(), get!(cuCtxGetCurrent(out))), (true, CONTEXT, 0));
    fails!(cuMemAlloc_v2(&mut 0u64, MIB), INVALID_CONTEXT);
    fails!(cuMemGetInfo_v2(&mut 0u64, &mut 0u64), INVALID_CONTEXT);
    fails!(cuCtxGetDevice(&mut 0), INVALID_CONTEXT);
    same!(gpu::start(), context);
    let address = gpu::allocate(64 * MIB);
    gpu::allocate(32 * MIB);
    ok!(cuDevicePrimaryCtxRelease_v2(0));
    same!(meter.grown(), CONTEXT + 96);
    std::thread::scope(|scope| _ = scope.spawn(|| ok!(cuMemFree_v2(address))));
    same!(meter.grown(), CONTEXT + 32);
    fails!(cuCtxDestroy_v2(context), INVALID_CONTEXT);

    ok!(cuDevicePrimaryCtxReset_v2(0));
    same!((is_active(), meter.own()), (false, None));
    fails!(cuMemAlloc_v2(&mut 0u64, MIB), CONTEXT_IS_DESTROYED);
    same!(get!(cuDevicePrimaryCtxRetain(out, 0)), context);
    ok!(cuDevicePrimaryCtxRelease_v2(0));
    same!(meter.grown(), CONTEXT);
    ok!(cuDevicePrimaryCtxRelease_v2(0));
    same!((is_active(), meter.own()), (false, None));
}

fn created_contexts_stack_and_free_their_memory() {
    ok!(cuInit(0));
    let meter = Meter::new();
    let first = get!(cuCtxCreate_v2(out, 0, 0));
    let second = get!(cuCtxCreate_v3(out, 0, 0, 0, 0));
    let third = get!(cuCtxCreate_v4(out, 0, 0, 0));
    same!((meter.grown(), get!(cuCtxGetCurrent(out)), is_active()), (3 * CONTEXT, third, false));
    same!((get!(cuCtxGetDevice(out)), get!(cuCtxGetDevice_v2(out, first))), (0, 0));
    let address = gpu::allocate(64 * MIB);
    ok!(cuCtxDestroy_v2(third));
    same!((meter.grown(), get!(cuCtxGetCurrent(out))), (2 * CONTEXT, second));
    fails!(cuMemFree_v2(address), INVALID_VALUE);
    ok!(cuCtxPushCurrent_v2(first));
    same!([(); 3].map(|()| get!(cuCtxPopCurrent_v2(out))), [first, second, first]);
    fails!(cuCtxPopCurrent_v2(&mut 0u64), INVALID_CONTEXT);
}

fn the_stack_limit_reserves_memory() {
    gpu::start();
    let meter = Meter::new();
    same!(get!(cuCtxGetLimit(out, 0)), 1024);
    for (stack, grown) in [(0, -264), (2048, 264), (512, -132), (1024, 0)] {
        ok!(cuCtxSetLimit(0, stack));
        same!((get!(cuCtxGetLimit(out, 0)), meter.grown()), (stack, grown));
    }
    fails!(cuCtxSetLimit(0, 1 << 30), INVALID_VALUE);
    ok!(cuCtxSetLimit(2, 256 * MIB));
    same!((get!(cuCtxGetLimit(out, 0)), get!(cuCtxGetLimit(out, 2)), meter.grown()), (1024, 256 * MIB, 0));
}

fn a_green_context_retains_the_primary() {
    ok!(cuInit(0));
    let meter = Meter::new();
    let (mut whole, mut part) = ([0u64; 18], [0u64; 18]);
    ok!(cuDeviceGetDevResource(0, &mut whole, 1));
    ok!(cuDevSmResourceSplitByCount(&mut part, &mut 1, &whole, 0, 0, 10));
    same!((whole[12] as u32, part[12] as u32), (132, 16));
    let green = get!(cuGreenCtxCreate(out, get!(cuDevResourceGenerateDesc(out, &part, 1)), 0, 1));
    same!(is_active(), true);
    same!(meter.grown(), CONTEXT + 6);
    ok!(cuCtxSetCurrent(get!(cuCtxFromGreenCtx(out, green))));
    let meter = Meter::new();
    gpu::allocate(64 * MIB);
    same!(meter.grown(), 64);
    ok!(cuCtxSetCurrent(0));
    ok!(cuGreenCtxDestroy(green));
    same!((is_active(), meter.own()), (false, None));
}
