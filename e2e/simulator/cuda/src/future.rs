//! Functions that no real driver has yet, for testing a wrapper against a driver newer than itself.

use simulator_cards::ffi::Out;

use crate::driver::{answer, with};
use crate::error::require;

/// The only version above the driver's own that `cuGetProcAddress` accepts.
pub const VERSION: i32 = 99000;

entries! {
    // Five of the integers travel on the stack, and the float in a vector register.
    2000 cuEchoFuture(
        out: Out<[f64; 11]>,
        a: i64,
        b: i64,
        c: i64,
        d: i64,
        e: i64,
        f: i64,
        g: i64,
        h: i64,
        i: i64,
        j: i64,
        x: f32,
    ) {
        with(|_| {
            out.cast().set([a, b, c, d, e, f, g, h, i, j].map(|integer| integer as f64))?;
            Ok(out.cast().set_items(10, &[f64::from(x)])?)
        })
    }
    2000 cuMemAllocFuture(out: Out<u64>, size: u64) { answer(out, |driver| driver.allocate(size)) }
    // The arguments are in a new order, so a wrapper that takes this for `cuMemAlloc_v2` is caught.
    99000 cuMemAlloc_v99(flags: u64, size: u64, out: Out<u64>) {
        require(flags == 0)?;
        answer(out, |driver| driver.allocate(size))
    }
}
