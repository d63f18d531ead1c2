//! Whatever a caller sends is refused, or read as exactly what it says.

#![no_main]

use gpuslice_engine::frame::Frame;
use gpuslice_engine::layout::{Layout, MAX_BYTES, Shape};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(frame) = Frame::parse(bytes) else { return };
    assert_eq!(frame.encode(), bytes);
    let Ok(shape) = Shape::of(frame.tail) else { return };
    let (mut template, _) = Layout::parse(&shape.key).unwrap();
    template.fill(shape.rows, shape.length);
    assert_eq!(template.offsets().unwrap().pop(), Some(shape.size));
    assert!(template.whole || shape.size <= MAX_BYTES);
});
