//! Calls that queue work, while the process shares a card's time with other pods.

use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;

use super::call::{Argument, Call, Pointer};
use crate::compute::{self, Job, Turn};
use crate::driver::cuda::Stream;
use crate::driver::work::{Use, Work};

/// How `CUlaunchConfig` begins.
#[derive(Clone, Copy)]
#[repr(C)]
struct Config {
    grid: [u32; 3],
    block_and_shared_memory: [u32; 4],
    stream: Stream,
}

/// Holds the call for as long as it must wait, if it queues work.
#[cold]
pub fn await_turn(call: &Call) -> Option<Turn> {
    let Use::Queue(work) = compute::use_of(call.function())? else { return None };
    let (stream, thing, sizes) = match work {
        Work::Kernel => (Some(call.word(8)), call.word(0), [1, 2, 3].map(|at| call.word(at) as u32)),
        Work::ConfiguredKernel => {
            // SAFETY: that is the function's first argument, and the pointer does not outlive the call.
            let config = unsafe { Pointer::<Config>::take(call.word(0), call.function()) }.read()?;
            (Some(config.stream.0), call.word(1), config.grid)
        }
        Work::Graph => (Some(call.word(1)), call.word(0), [0; 3]),
        Work::Other { stream, size, .. } => {
            let [stream, size] = [stream, size].map(|at| at.map_or(0, |at| call.word(at.into())));
            (Some(stream), call.function().index(), [size.leading_zeros(); 3])
        }
        Work::Elsewhere => (None, 0, [0; 3]),
    };
    let named = |stream| Some(Stream(stream).as_seen_by(call.function())).filter(|stream| stream.0 != 0);
    compute::await_turn(Job {
        stream: stream.map(|stream| named(stream).unwrap_or(Stream::LEGACY)),
        what: FxBuildHasher.hash_one((thing, sizes)),
        may_wait: matches!(work, Work::Other { may_wait: true, .. }),
    })
}
