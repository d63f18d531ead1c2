//! Where the stub of each entry point is.

use super::table::{ALL, Function};

unsafe extern "C" {
    /// The offsets of three points in every stub.
    safe static gpuslice_stubs: [[i32; 3]; ALL];
    /// Where hooked stubs lead.
    safe static gpuslice_to_hook: u8;
}

fn address(function: Function, point: usize) -> usize {
    let offset = gpuslice_stubs.get(function.index()).and_then(|points| points.get(point));
    offset.map_or(0, |offset| (&raw const *offset as usize).wrapping_add_signed(*offset as isize))
}

/// The stub's start, which reports its first call.
pub fn start(function: Function) -> usize {
    address(function, 0)
}

/// The address to call once the function's target is known.
pub fn entry(function: Function) -> usize {
    address(function, 1)
}

/// Where a detour goes on with a thread that it has let in.
pub fn past_the_gate(function: Function) -> usize {
    address(function, 2)
}

/// Where a detour goes, with the function's index as its value, to have the call dispatched as a hooked one is.
pub fn to_hook() -> usize {
    &raw const gpuslice_to_hook as usize
}
