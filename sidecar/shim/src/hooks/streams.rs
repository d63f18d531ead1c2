//! Streams and captures, which the agent must know of to tell that no work is in flight.

use std::sync::atomic::Ordering::SeqCst;

use crate::call::{Call, Pointer};
use crate::cuda::Stream;
use crate::process;
use crate::status::Result;

pub fn create(call: &Call, out: Pointer<Stream>) -> Result {
    call.forward()?;
    if let (Some(process), Some(stream)) = (process::get(), out.read())
        && let Ok(context) = stream.context()
    {
        process.books().streams.insert(stream, context);
    }
    Ok(())
}

pub fn destroy(call: &Call, stream: Stream) -> Result {
    if let Some(process) = process::get() {
        process.books().streams.remove(&stream);
    }
    call.forward()
}

pub fn begin_capture(call: &Call) -> Result {
    let process = process::attached()?;
    process.has_captured.store(true, SeqCst);
    process.captures.fetch_add(1, SeqCst);
    process.sweeper.make_way_for_capture();
    call.forward().inspect_err(|_| {
        process.captures.fetch_sub(1, SeqCst);
    })
}

/// A capture can end with an error, and an error can leave it open, so the stream is asked.
pub fn end_capture(call: &Call, stream: Stream) -> Result {
    let was_capturing = stream.is_capturing();
    let result = call.forward();
    if let Some(process) = process::get().filter(|_| was_capturing && !stream.is_capturing()) {
        let _ = process.captures.fetch_update(SeqCst, SeqCst, |open| open.checked_sub(1));
    }
    result
}
