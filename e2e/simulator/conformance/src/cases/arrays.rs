//! Arrays and mipmapped arrays.

use crate::call::*;
use crate::gpu::{self, Meter};

cases! {
    Together: arrays_take_their_tiled_size;
}

const LAYERED: u64 = 0x01;
const DEFERRED: u64 = 0x80;

/// A `CUDA_ARRAY3D_DESCRIPTOR` of four floats an element.
fn shape([width, height, depth]: [u64; 3], flags: u64) -> [u64; 5] {
    [width, height, depth, 0x20 | 4 << 32, flags]
}

fn arrays_take_their_tiled_size() {
    gpu::start();
    let meter = Meter::new();
    // The sides, the flags, the levels of a mipmapped array, and the KiB that it needs.
    let arrays = [
        ([16, 16, 0], 0, None, 64),
        ([1000, 1000, 0], 0, None, 16_000),
        ([4097, 1025, 0], 0, None, 73_856),
        ([100, 100, 100], 0, None, 18_240),
        ([1, 30_000, 0], 0, None, 1920),
        ([33, 33, 2000], 0, None, 45_056),
        ([100_000, 0, 0], 0, None, 12_544),
        ([1000, 200, 5], LAYERED, None, 20_032),
        ([1024, 1024, 0], 0, Some(11), 21_888),
        ([128, 128, 128], 0, Some(3), 37_376),
    ];
    for (sides, flags, levels, kib) in arrays {
        let kind = if levels.is_some() { "cuMipmappedArray" } else { "cuArray" };
        let create = |flags| match levels {
            Some(levels) => get!(cuMipmappedArrayCreate(out, &shape(sides, flags), levels)),
            None => get!(cuArray3DCreate_v2(out, &shape(sides, flags))),
        };
        let mut needs = [0u64; 4];
        let mut ask =
            |array| call(&format!("{kind}GetMemoryRequirements"), &[(&mut needs).word(), array, 0]) as u32;
        let (deferred, backed) = (create(flags | DEFERRED), create(flags));
        same!([ask(backed), ask(deferred)], [INVALID_VALUE, 0]);
        same!((sides, needs[0] >> 10, needs[1]), (sides, kib, 65536));
        same!((sides, meter.grown()), (sides, kib.div_ceil(2048) as i64 * 2));
        same!([deferred, backed].map(|array| call(&format!("{kind}Destroy"), &[array]) as u32), [0, 0]);
        same!(meter.grown(), 0);
    }
    get!(cuArrayCreate_v2(out, &[1000u64, 1000, 0x20 | 4 << 32]));
    same!(meter.grown(), 16);
    fails!(cuArray3DCreate_v2(&mut 0u64, &shape([0, 0, 0], 0)), INVALID_VALUE);
}
