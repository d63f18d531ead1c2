//! Work for the card: what can be put in a stream or a graph.

pub mod capture;
pub mod clock;
pub mod copy;
pub mod event;
pub mod exec;
pub mod graph;
pub mod kernel;
pub mod launch;
pub mod module;
pub mod stream;

use self::graph::Allocation;
use self::kernel::Launch;
use crate::driver::{Driver, Handle};
use crate::error::Result;

#[derive(Clone)]
pub enum Work {
    Nothing,
    Kernel(Launch),
    Copy {
        to: u64,
        from: u64,
        length: u64,
    },
    Fill {
        address: u64,
        length: u64,
        pattern: [u8; 4],
    },
    Free(u64),
    /// These two only occur in graphs.
    Allocate(Allocation),
    Child(Handle),
}

impl Driver {
    /// Does the work, or records it if the stream is being captured.
    pub fn submit(&mut self, stream: Handle, work: Work) -> Result {
        if self.streams.find(stream)?.capture.is_some() {
            self.capture(stream, work)
        } else {
            self.run(stream, &work)
        }
    }

    fn run(&mut self, stream: Handle, work: &Work) -> Result {
        match *work {
            Work::Kernel(ref launch) => self.run_kernel(stream, launch),
            Work::Copy { to, from, length } => {
                self.regions.check(to, length)?;
                self.regions.stream(from, length, |done, piece| self.regions.write(to + done, piece))
            }
            Work::Fill { address, length, pattern } => self.regions.fill(address, length, pattern),
            Work::Free(address) => self.free(address),
            Work::Nothing | Work::Allocate(_) | Work::Child(_) => Ok(()),
        }
    }
}
