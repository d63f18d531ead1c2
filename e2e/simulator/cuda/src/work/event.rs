//! Events: a copy of the time at which some work is done.

use simulator_cards::ffi::Out;

use super::stream::StreamArg;
use crate::driver::{Driver, Handle, answer, with};
use crate::error::{Error, Result};
use crate::work::clock::{is_past, now, sleep_until};

pub struct Event {
    pub context: Handle,
    done: u64,
    is_timed: bool,
}

impl Driver {
    fn record(&mut self, event: Handle, context: Handle, done: u64) -> Result {
        let event = self.events.find(event)?;
        if event.context != context {
            return Err(Error::InvalidHandle);
        }
        event.done = done.max(now());
        Ok(())
    }

    /// Events inside a capture, which fork and join it, are not simulated.
    fn uncaptured(&mut self, stream: StreamArg) -> Result<Handle> {
        let stream = self.stream(stream)?;
        if self.capturing.contains(&stream) { Err(Error::NotSupported) } else { Ok(stream) }
    }

    fn time_of(&mut self, event: Handle) -> Result<u64> {
        let Event { done, is_timed, .. } = *self.events.find(event)?;
        if is_timed && done != 0 { Ok(done) } else { Err(Error::InvalidHandle) }
    }

    fn done_of(&mut self, event: Handle) -> Result<u64> {
        let Event { context, done, .. } = *self.events.find(event)?;
        self.context(context).map(|_| done)
    }
}

entries! {
    2000 cuEventCreate(out: Out<Handle>, flags: u32) {
        const DISABLE_TIMING: u32 = 2;
        answer(out, |driver| {
            let context = driver.current()?.handle;
            Ok(driver.events.add(Event { context, done: 0, is_timed: flags & DISABLE_TIMING == 0 }))
        })
    }
    2000 cuEventDestroy | 4000 cuEventDestroy_v2(event: Handle) {
        with(|driver| driver.events.take(event).map(drop))
    }
    2000 cuEventRecord | 7000 cuEventRecord_ptsz(event: Handle, stream: StreamArg) {
        with(|driver| {
            let stream = driver.uncaptured(stream.or(DEFAULT))?;
            let (context, done) = (driver.context_of(stream)?.handle, driver.done_at(stream)?);
            driver.record(event, context, done)
        })
    }
    12050 cuCtxRecordEvent(context: Handle, event: Handle) {
        with(|driver| {
            let context = driver.context(context)?;
            let (context, done) = (context.handle, context.timeline.all);
            driver.refuse_if_capturing(|stream| stream.context == context)?;
            driver.record(event, context, done)
        })
    }
    2000 cuEventQuery(event: Handle) {
        if is_past(with(|driver| driver.outside_capture()?.done_of(event))?) {
            Ok(())
        } else {
            Err(Error::NotReady)
        }
    }
    2000 cuEventElapsedTime | 12080 cuEventElapsedTime_v2(out: Out<f32>, start: Handle, end: Handle) {
        answer(out, |driver| {
            let (start, end) = (driver.time_of(start)?, driver.time_of(end)?);
            if is_past(start.max(end)) { Ok(end.wrapping_sub(start) as i64 as f32 / 1e6) } else { Err(Error::NotReady) }
        })
    }
    2000 cuEventSynchronize(event: Handle) {
        sleep_until(with(|driver| driver.outside_capture()?.done_of(event))?);
        with(Driver::synchronized)
    }
    3020 cuStreamWaitEvent | 7000 cuStreamWaitEvent_ptsz(stream: StreamArg, event: Handle, _flags: u32) {
        with(|driver| {
            let (stream, done) = (driver.uncaptured(stream.or(DEFAULT))?, driver.done_of(event)?);
            driver.delay(stream, done)
        })
    }
}
