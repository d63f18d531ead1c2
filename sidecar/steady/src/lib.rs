//! `libsteady.so`: the engine's path for steady calls. The Python package loads it, in callers and in the executor.
//!
//! A `caller` has a call slot in shared `memory`, for calls of one shape to one model. It writes its inputs there and
//! counts up. The `server` runs on the model's thread: it takes the `waiting` calls, gathers them as a `batch_layout`
//! says, has the `card` replay a graph, and wakes their callers together. Python reaches both through `exports`.
//!
//! Only replays are served here, and a replay has no effect but its results. So there is one answer to every
//! fault: the slot closes, and its caller makes the same call through the sidecar.

#![allow(unsafe_code)]

mod batch_layout;
mod caller;
mod card;
mod cores;
mod exports;
mod memory;
mod server;
mod slots;
#[cfg(test)]
mod tests;
mod waiting;

pub use waiting::usual_count;
