//! A stand-in for `libcuda.so.1` on simulated cards.
//!
//! `process` joins the machine at `cuInit`. Everything else that the process has made is in one
//! `Driver` behind one lock, which no call holds while it waits. Card memory is always held
//! through a `Charge`, so dropping an object is what frees it. Work takes effect when
//! it is submitted; only its completion time is simulated.

#![allow(unsafe_code)]

#[macro_use]
mod entry;

mod checkpoint;
mod context;
mod device;
mod driver;
mod error;
mod future;
mod green;
mod lookup;
mod memory;
mod process;
mod work;
