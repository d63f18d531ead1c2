//! The driver calls of one batch. Python finds the functions, so they pass through the shim as its own calls do.

use std::time::{Duration, Instant};

const NOT_READY: u32 = 600;
/// How long it spins for a batch, with cores to spare and without. A sleep takes at least about 60 µs.
const SPIN: [Duration; 2] = [Duration::from_micros(500), Duration::from_micros(60)];

/// Whoever makes one promises that these are the driver's, and good on the server's thread.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Card {
    pub launch: unsafe extern "C" fn(graph: usize, stream: usize) -> u32,
    pub query: unsafe extern "C" fn(stream: usize) -> u32,
    pub stream: usize,
}

fn check(code: u32) -> Result<(), u32> {
    if code == 0 { Ok(()) } else { Err(code) }
}

impl Card {
    pub fn begin(&self, graph: usize) -> Result<(), u32> {
        // SAFETY: The makers of the card and of the graph's layout have promised that all of these are good.
        check(unsafe { (self.launch)(graph, self.stream) })
    }

    pub fn await_landing(&self, may_spin: bool) -> Result<(), u32> {
        let began = Instant::now();
        loop {
            // SAFETY: As in `begin`.
            match unsafe { (self.query)(self.stream) } {
                NOT_READY if began.elapsed() < SPIN[usize::from(!may_spin)] => std::hint::spin_loop(),
                NOT_READY => std::thread::sleep((began.elapsed() / 32).min(Duration::from_millis(10))),
                code => return check(code),
            }
        }
    }
}
