//! A context's limits. The stack costs its size for every thread that the card can run. The device heap costs
//! its size from the first kernel that uses it.

use simulator_cards::MIB;
use simulator_cards::ffi::Out;

use crate::device::{MULTIPROCESSORS, THREADS_PER_MULTIPROCESSOR};
use crate::driver::{answer, with};
use crate::error::{Error, Result, require};
use crate::memory::extent::{Charge, PAGE, round_up};
use crate::work::clock::sleep_until;

const STACK: usize = 0;
const HEAP: usize = 2;
const SYNC_DEPTH: u32 = 3;
const DEFAULT_STACK: u64 = 1024;
const MAX_STACK: u64 = 512 << 10;
const DEFAULT_RESERVATION: u64 = DEFAULT_STACK * (MULTIPROCESSORS * THREADS_PER_MULTIPROCESSOR) as u64;

pub struct Limits {
    /// The stack, the `printf` buffer, the device heap, one that a card no longer has, and pending launches.
    values: [u64; 5],
    reservation: Charge,
    default_reservation: u64,
    heap: Charge,
}

impl Limits {
    /// Takes the stack's part out of a fresh context's charge. A context that is set smaller than a real
    /// one has a stack in proportion.
    pub fn new(context: &mut Charge) -> Self {
        let share = context.bytes() / MIB * DEFAULT_RESERVATION / 518;
        let default_reservation = DEFAULT_RESERVATION.min(share / PAGE * PAGE);
        let reservation = context.split_off(default_reservation);
        Self {
            values: [DEFAULT_STACK, MIB, 8 * MIB, 0, 2048],
            reservation,
            default_reservation,
            heap: context.split_off(0),
        }
    }

    pub fn stack(&self) -> u64 {
        self.values[STACK]
    }

    pub fn set_stack(&mut self, bytes: u64) -> Result {
        require(bytes <= MAX_STACK)?;
        let bytes = bytes.next_multiple_of(16);
        self.reservation.resize((bytes * self.default_reservation / DEFAULT_STACK).next_multiple_of(PAGE))?;
        self.values[STACK] = bytes;
        Ok(())
    }

    pub fn use_heap(&mut self) -> Result {
        self.heap.resize(round_up(self.values[HEAP], PAGE)?)
    }

    fn value(&mut self, limit: u32) -> Result<&mut u64> {
        self.values.get_mut(limit as usize).filter(|_| limit != SYNC_DEPTH).ok_or(Error::UnsupportedLimit)
    }
}

entries! {
    3010 cuCtxGetLimit(out: Out<u64>, limit: u32) {
        answer(out, |driver| driver.current()?.limits.value(limit).copied())
    }
    3010 cuCtxSetLimit(limit: u32, value: u64) {
        sleep_until(with(|driver| Ok(driver.outside_capture()?.current()?.timeline.all))?);
        with(|driver| {
            let limits = &mut driver.current()?.limits;
            if limit as usize == STACK {
                limits.set_stack(value)
            } else {
                require(limit as usize != HEAP || limits.heap.bytes() == 0)?;
                limits.value(limit).map(|old| *old = value)
            }
        })
    }
}
