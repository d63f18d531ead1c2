//! Streams, events and queued work.

use std::time::Instant;

use crate::call::*;
use crate::gpu::{self, MIB, Meter};

cases! {
    Together: queued_work_is_not_ready, default_streams_differ_by_variant, many_streams_take_memory,
        events_time_the_work_between_them;
}

/// Long enough for a few calls on a busy machine.
const SPIN_MS: u64 = 3000;

fn queued_work_is_not_ready() {
    let context = gpu::start();
    let (spin, busy, idle, follower) =
        (gpu::kernel(c"sim_spin"), gpu::stream(), gpu::stream(), gpu::stream());
    let [after, whole] = [(); 2].map(|()| get!(cuEventCreate(out, 2)));
    let address = gpu::allocate(4 * MIB);
    ok!(cuEventQuery(after));
    let start = Instant::now();
    gpu::launch(spin, busy, &[SPIN_MS]);
    ok!(cuEventRecord(after, busy));
    ok!(cuStreamWaitEvent(follower, after, 0));
    same!([busy, follower, idle, 0].map(|stream| code!(cuStreamQuery(stream))), [NOT_READY, NOT_READY, 0, 0]);
    ok!(cuCtxRecordEvent(context, whole));
    same!([after, whole].map(|event| code!(cuEventQuery(event))), [NOT_READY; 2]);
    ok!(cuMemFree_v2(address));
    within!(start.elapsed().as_millis() as u64, SPIN_MS - 5..);
    ok!(cuEventSynchronize(whole));
    ok!(cuStreamQuery(busy));
    same!(get!(cuStreamGetCtx(busy; out)), context);
    ok!(cuEventDestroy_v2(after));
    ok!(cuStreamDestroy_v2(busy));
}

fn events_time_the_work_between_them() {
    gpu::start();
    let (work, stream, mut millis) = (gpu::kernel(c"sim_work"), gpu::stream(), 0u32);
    let [start, end, untimed] = [0, 0, 2].map(|flags| get!(cuEventCreate(out, flags)));
    fails!(cuEventElapsedTime(&mut millis, start, end), INVALID_HANDLE);
    ok!(cuEventRecord(start, stream));
    gpu::launch(work, stream, &[SPIN_MS * 1000]);
    ok!(cuEventRecord(untimed, stream));
    ok!(cuEventRecord(end, stream));
    fails!(cuEventElapsedTime(&mut millis, start, end), NOT_READY);
    ok!(cuEventSynchronize(end));
    fails!(cuEventElapsedTime(&mut millis, start, untimed), INVALID_HANDLE);
    ok!(cuEventElapsedTime(&mut millis, start, end));
    within!(f32::from_bits(millis) as u64, SPIN_MS - 5..);
}

fn default_streams_differ_by_variant() {
    const PER_THREAD: u64 = 2;
    let context = gpu::start();
    let spin = gpu::kernel(c"sim_spin");
    ok!(cuLaunchKernel_ptsz(spin, 1, 1, 1, 1, 1, 1, 0, 0, &[&SPIN_MS], 0));
    fails!(cuStreamQuery(PER_THREAD), NOT_READY);
    let elsewhere = std::thread::spawn(move || {
        ok!(cuCtxSetCurrent(context));
        [code!(cuStreamQuery_ptsz(0)), code!(cuStreamQuery(0))]
    });
    same!(elsewhere.join().ok(), Some([0, NOT_READY]));
    ok!(cuStreamSynchronize_ptsz(0));
    ok!(cuStreamQuery(0));
}

fn many_streams_take_memory() {
    gpu::start();
    let (meter, mut streams) = (Meter::new(), Vec::new());
    let grown = [1, 4, 8, 9, 16, 17, 32, 64, 65, 100, 128, 200].map(|count| {
        streams.resize_with(count, gpu::stream);
        meter.grown()
    });
    same!(grown, [0, 2, 4, 4, 8, 8, 16, 34, 34, 54, 70, 108]);
    streams.into_iter().for_each(|stream| ok!(cuStreamDestroy_v2(stream)));
    same!(meter.grown(), grown[11]);
}
