//! Initialization and devices.

use crate::call::*;
use crate::gpu::{self, Meter};
use crate::peer::{Peer, listen, reply};

cases! {
    Together: devices_answer_after_init, visible_devices_choose_the_cards, a_forked_child_gets_errors;
    Peer: count_devices;
}

fn devices_answer_after_init() {
    fails!(cuDeviceGetCount(&mut 0), NOT_INITIALIZED);
    fails!(cuMemAlloc_v2(&mut 0u64, 1), NOT_INITIALIZED);
    within!(get!(cuDriverGetVersion(out)), 13000..14000);
    same!(text(get!(cuGetErrorName(OUT_OF_MEMORY; out))), "CUDA_ERROR_OUT_OF_MEMORY");
    same!(text(get!(cuGetErrorString(OUT_OF_MEMORY; out))), "out of memory");
    fails!(cuGetErrorName(12345, &mut 0u64), INVALID_VALUE);
    fails!(cuInit(1), INVALID_VALUE);
    ok!(cuInit(0));
    let count = get!(cuDeviceGetCount(out));
    same!(get!(cuDeviceGet(out, count - 1)), count - 1);
    fails!(cuDeviceGet(&mut 0, count), INVALID_DEVICE);
    fails!(cuDeviceTotalMem_v2(&mut 0u64, count), INVALID_DEVICE);
    same!([16, 39, 1, 10].map(|which| get!(cuDeviceGetAttribute(out, which, 0))), [132, 2048, 1024, 32]);
    fails!(cuDeviceGetAttribute(&mut 0, 9999, 0), INVALID_VALUE);
    let (mut old, mut new) = ([0u8; 16], [1u8; 16]);
    ok!(cuDeviceGetUuid(&mut old, 0));
    ok!(cuDeviceGetUuid_v2(&mut new, 0));
    same!(old, new);
    same!(Meter::new().own(), None);
}

fn count_devices() {
    listen();
    let (code, mut count) = (code!(cuInit(0)), 0);
    let _ = code!(cuDeviceGetCount(&mut count));
    reply(&[code.into(), count]);
}

fn visible_devices_choose_the_cards() {
    ok!(cuInit(0));
    let (uuid, none) = (gpu::uuid(), [NO_DEVICE.into(), 0]);
    let lists = [
        ("0", [0, 1]),
        (&uuid, [0, 1]),
        (&uuid[..12], [0, 1]),
        ("0,99,1", [0, 1]),
        ("", none),
        ("99,0", none),
        ("0,0", [INVALID_DEVICE.into(), 0]),
    ];
    for (list, expected) in lists {
        let mut peer = Peer::start("count_devices", &[("CUDA_VISIBLE_DEVICES", list)]);
        same!((list, peer.ask(&[])), (list, expected.to_vec()));
        peer.finish();
    }
}

fn a_forked_child_gets_errors() {
    gpu::start();
    let address = gpu::allocate(4);
    gpu::fill(address, 7, 1);
    let mut status = -1;
    // SAFETY: no other thread of ours holds a lock, and the child leaves without running exit handlers.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            fails!(cuMemAlloc_v2(&mut 0u64, 1), NOT_INITIALIZED);
            fails!(cuCtxGetCurrent(&mut 0u64), NOT_INITIALIZED);
            fails!(cuDeviceGetCount(&mut 0), NOT_INITIALIZED);
            fails!(cuInit(0), NOT_INITIALIZED);
            libc::_exit(crate::check::failed().into());
        }
        libc::waitpid(child, &raw mut status, 0);
    }
    same!(status, 0);
    same!(gpu::words(address), [7]);
}
