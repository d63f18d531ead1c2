//! Asserts the same behaviour of whichever `libcuda.so.1` and `libnvidia-ml.so.1` the loader finds.
//!
//! `conformance [WORD]...` runs every case, or those whose names contain one of the words, on device 0.
//! Nothing here knows which driver it is talking to.

#![allow(unsafe_code)]

#[macro_use]
mod check;
#[macro_use]
mod call;

mod cases;
mod gpu;
mod peer;
mod runner;

use std::process::ExitCode;

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match arguments.as_slice() {
        [flag, name] if flag == runner::INSIDE => runner::run_here(name),
        words => runner::run_all(words),
    }
}
