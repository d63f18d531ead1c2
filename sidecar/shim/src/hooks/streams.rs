//! Streams and captures, which the agent must know of to tell that no work is in flight.

use super::call::{Call, Pointer};
use crate::accounting;
use crate::agent;
use crate::driver::cuda::Stream;
use crate::driver::status::Result;
use crate::residency::sweep;

pub fn create(call: &Call, out: Pointer<Stream>) -> Result {
    call.forward()?;
    if let (Some(accounting), Some(stream)) = (accounting::get(), out.read())
        && let Ok(context) = stream.context()
    {
        accounting.books().streams.insert(stream, context);
    }
    Ok(())
}

pub fn destroy(call: &Call, stream: Stream) -> Result {
    if let Some(accounting) = accounting::get() {
        accounting.books().streams.remove(&stream);
    }
    call.forward()
}

pub fn begin_capture(call: &Call) -> Result {
    let accounting = agent::attached()?;
    {
        let mut books = accounting.books();
        (books.captures, books.has_captured) = (books.captures + 1, true);
    }
    sweep::make_way_for_capture();
    call.forward().inspect_err(|_| {
        accounting.books().captures -= 1;
    })
}

/// A capture can end with an error, and an error can leave it open, so the stream is asked.
pub fn end_capture(call: &Call, stream: Stream) -> Result {
    let was_capturing = stream.is_capturing();
    let result = call.forward();
    if let Some(accounting) = accounting::get().filter(|_| was_capturing && !stream.is_capturing()) {
        let mut books = accounting.books();
        books.captures = books.captures.saturating_sub(1);
    }
    result
}
