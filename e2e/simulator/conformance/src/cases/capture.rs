//! Which calls spoil an open capture.

use crate::call::*;
use crate::gpu::{self, MIB, ON_CARD};

cases! {
    Together: some_calls_spoil_a_capture_unless_relaxed, the_legacy_stream_cannot_be_captured;
}

const GLOBAL: u32 = 0;
const THREAD_LOCAL: u32 = 1;
const RELAXED: u32 = 2;

#[derive(Clone, Copy, PartialEq)]
enum Spoils {
    Never,
    UnlessRelaxed,
    Always,
}

type Call<'a> = &'a (dyn Fn() -> u32 + Sync);

/// Makes a call from another thread, which is in the given mode.
fn elsewhere(context: u64, mut mode: u32, call: Call) -> u32 {
    let work = || {
        ok!(cuCtxSetCurrent(context));
        ok!(cuThreadExchangeStreamCaptureMode(&mut mode));
        call()
    };
    std::thread::scope(|scope| scope.spawn(work).join()).expect("the call does not panic")
}

fn some_calls_spoil_a_capture_unless_relaxed() {
    use Spoils::*;
    let context = gpu::start();
    let (stream, other, event) = (gpu::stream(), gpu::stream(), get!(cuEventCreate(out, 2)));
    let pool = get!(cuDeviceGetDefaultMemPool(out, 0));
    ok!(cuEventRecord(event, other));
    ok!(cuCtxSynchronize());
    let calls: &[(&str, Spoils, Call)] = &[
        ("query it", Always, &|| code!(cuStreamQuery(stream))),
        ("synchronize", Always, &|| code!(cuCtxSynchronize())),
        ("record the context", Always, &|| code!(cuCtxRecordEvent(context, event))),
        ("allocate", UnlessRelaxed, &|| code!(cuMemAlloc_v2(&mut 0u64, MIB))),
        ("query another", UnlessRelaxed, &|| code!(cuStreamQuery(other))),
        ("query an event", UnlessRelaxed, &|| code!(cuEventQuery(event))),
        ("read a pool", UnlessRelaxed, &|| code!(cuMemPoolGetAttribute(pool, 5, &mut 0u64))),
        ("set a pool", UnlessRelaxed, &|| code!(cuMemPoolSetAttribute(pool, 4, &0u64))),
        ("trim a pool", UnlessRelaxed, &|| code!(cuMemPoolTrimTo(pool, 0))),
        ("trim graphs", Never, &|| code!(cuDeviceGraphMemTrim(0))),
        ("set a limit", UnlessRelaxed, &|| code!(cuCtxSetLimit(0, 1024))),
        ("read a limit", Never, &|| code!(cuCtxGetLimit(&mut 0u64, 0))),
        ("read memory", Never, &|| code!(cuMemGetInfo_v2(&mut 0u64, &mut 0u64))),
        ("read graphs", Never, &|| code!(cuDeviceGetGraphMemAttribute(0, 2, &mut 0u64))),
        ("find a pool", Never, &|| code!(cuDeviceGetMemPool(&mut 0u64, 0))),
        ("find the context", Never, &|| code!(cuStreamGetCtx(stream, &mut 0u64))),
        ("create", Never, &|| code!(cuMemCreate(&mut 0u64, 2 * MIB, &ON_CARD, 0))),
    ];
    // The capture's mode, the mode of the other thread if one calls, and whether the rules are relaxed.
    let situations = [
        (GLOBAL, None, false),
        (RELAXED, None, true),
        (GLOBAL, Some(GLOBAL), false),
        (GLOBAL, Some(RELAXED), true),
        (THREAD_LOCAL, Some(GLOBAL), true),
    ];
    for &(name, spoils, call) in calls {
        let found = situations.map(|(mode, thread, _)| {
            ok!(cuStreamBeginCapture_v2(stream, mode));
            let code = thread.map_or_else(call, |mode| elsewhere(context, mode, call));
            (code, code!(cuStreamEndCapture(stream, &mut 0u64)))
        });
        let expected = situations.map(|(_, _, relaxed)| match (spoils, relaxed) {
            (Always, _) | (UnlessRelaxed, false) => (CAPTURE_UNSUPPORTED, CAPTURE_INVALIDATED),
            _ => (0, 0),
        });
        same!((name, found), (name, expected));
    }
}

fn the_legacy_stream_cannot_be_captured() {
    gpu::start();
    let address = gpu::allocate(4);
    fails!(cuStreamBeginCapture_v2(0, GLOBAL), CAPTURE_UNSUPPORTED);
    fails!(cuStreamEndCapture_ptsz(0, &mut 0u64), ILLEGAL_STATE);
    ok!(cuStreamBeginCapture_v2_ptsz(0, GLOBAL));
    fails!(cuStreamIsCapturing(0, &mut 0), CAPTURE_IMPLICIT);
    same!(get!(cuStreamIsCapturing_ptsz(0; out)), 1);
    fails!(cuMemsetD8Async(address, 0, 1, 0), CAPTURE_IMPLICIT);
    same!(get!(cuStreamIsCapturing_ptsz(0; out)), 2);
    fails!(cuStreamEndCapture_ptsz(0, &mut 0u64), CAPTURE_INVALIDATED);
    ok!(cuStreamBeginCapture_v2_ptsz(0, GLOBAL));
    fails!(cuMemFree_v2(address), CAPTURE_UNSUPPORTED);
}
