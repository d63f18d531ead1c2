//! The shared inference engine, less the models: admission, queues, batching, transport and supervision.
//!
//! A caller connects to the pod's `socket`, hands over a segment of shared memory, and sends one
//! [`frame`] for each call. The `server` loop feeds those to the `dispatch`er, which does no I/O: it reads
//! each call's [`layout`], puts it in its model's `queue`, and sends a batch whenever that model has
//! room. The Python `executor` has a thread and a link for each model, so that none waits for another. It reads
//! and writes the callers' segments itself, so no tensor passes through here.
//! `grpc` is one more caller. One that repeats a call may be given a call slot, and then calls the executor by
//! itself, as the crate `steady` describes.

#![forbid(unsafe_code)]

mod dispatch;
mod executor;
pub mod frame;
mod grpc;
pub mod layout;
mod messages;
mod metrics;
mod output;
mod queue;
mod server;
mod socket;
mod status;

pub use executor::{DEFAULT_PYTHON, Launcher};
pub use grpc::Gateway;
pub use messages::Facts;
pub use server::{Config, Engine};
pub use status::{ModelStatus, Status};
