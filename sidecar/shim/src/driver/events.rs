//! Events of the shim's own, by which it follows the program's work.

use super::cuda::{Stream, ask, run};
use super::status::{Failure, Result};
use super::table::Function;

#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub struct Event(usize);

impl Event {
    /// In the current context. One that is not `timed` costs the card less.
    pub fn new(timed: bool) -> Result<Self> {
        const DISABLE_TIMING: usize = 2;
        ask(Function::cuEventCreate, |out| [out, if timed { 0 } else { DISABLE_TIMING }])
    }

    pub fn record(self, stream: Stream) -> Result {
        run(Function::cuEventRecord, &[self.0, stream.0])
    }

    /// After an error there is nothing left to wait for.
    pub fn has_passed(self) -> bool {
        run(Function::cuEventQuery, &[self.0]) != Err(Failure::NOT_READY)
    }

    /// The microseconds from `start` to this one. Both must have passed.
    pub fn since(self, start: Self) -> Result<u64> {
        ask(Function::cuEventElapsedTime, |out| [out, start.0, self.0])
            .map(|millis: f32| (millis * 1e3) as u64)
    }

    pub fn destroy(self) {
        let _ = run(Function::cuEventDestroy_v2, &[self.0]);
    }
}
