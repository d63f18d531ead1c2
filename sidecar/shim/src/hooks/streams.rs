//! Streams and captures, which the agent must know of to tell that no work is in flight.

use super::call::{Call, Pointer};
use crate::accounting;
use crate::agent;
use crate::backing::plain;
use crate::compute;
use crate::driver::cuda::Stream;
use crate::driver::status::Result;
use crate::os::lock;
use crate::residency::{self, sweep};

pub fn create(call: &Call, out: Pointer<Stream>) -> Result {
    call.forward()?;
    if let (Some(accounting), Some(stream)) = (accounting::get(), out.read())
        && let Ok(context) = stream.context()
    {
        accounting.books().streams.insert(stream, context);
    }
    Ok(())
}

/// A capture that began on the stream ends with it. Work that it has queued goes on.
pub fn destroy(call: &Call, stream: Stream) -> Result {
    let Some(accounting) = accounting::get() else { return call.forward() };
    {
        let _nobody_asks = lock(&accounting.handles);
        let owner = accounting.books().streams.remove(&stream);
        owner.inspect(|owner| residency::follow_to_its_end(accounting, stream, *owner));
    }
    compute::forget_stream(stream);
    call.forward().map(|()| accounting.books().end_capture(stream))
}

pub fn begin_capture(call: &Call, stream: Stream) -> Result {
    let (accounting, context) = (agent::attached()?, stream.context().unwrap_or_default());
    {
        let mut books = accounting.books();
        books.captures.push((stream, context));
        books.has_captured = true;
    }
    sweep::make_way_for_capture();
    plain::make_way_for_capture();
    compute::make_way_for_capture();
    call.forward().inspect_err(|_| accounting.books().end_capture(stream))
}

/// A capture can end with an error, and an error can leave it open, so the stream is asked.
pub fn end_capture(call: &Call, stream: Stream) -> Result {
    let was_capturing = stream.is_capturing();
    let result = call.forward();
    if let Some(accounting) = accounting::get().filter(|_| was_capturing && !stream.is_capturing()) {
        accounting.books().end_capture(stream);
        compute::after_capture();
    }
    result
}
