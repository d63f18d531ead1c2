//! The functions that stand in for the driver's. `functions.txt` says which stands in for which.
//!
//! A hook that takes memory reserves room, calls the driver, and commits or refunds. A hook that frees
//! takes the thing off the books first, since another thread may get its address at once, and credits it
//! only afterwards. What a hook does not recognise goes to the driver, whose answer the program gets.

mod arrays;
mod blocks;
mod call;
mod contexts;
mod graphs;
mod heap;
mod limits;
pub mod lookup;
mod managed_pools;
mod mapped;
mod monitoring;
mod namespaces;
mod pointers;
mod pools;
mod queries;
mod sharing;
mod shortcut;
mod streams;
mod turns;
mod unforeseen;

use self::call::{Call, Hook};
pub use self::monitoring::after_fork;
use crate::accounting::Accounting;
use crate::driver::status::{self, Result};
use crate::driver::stubs;
use crate::driver::table::{Function, Lane};
use crate::driver::work::Use;
use crate::os::arch::{Next, REGISTER_WORDS};
use crate::{agent, compute, gate, os, residency};

/// Where a gated stub turns on a thread's first call, when its lane is closed, or while it is diverted.
pub extern "C" fn admit(index: u32) -> Next {
    let function = Function::at(index as usize);
    match gate::is_diverted().then(|| compute::use_of(function)).flatten() {
        Some(Use::Queue(_)) => return Next::jump_with(stubs::to_hook(), index as usize),
        Some(Use::Wait) => os::keeping_errno(compute::before_waiting),
        None => {}
    }
    match os::keeping_errno(|| residency::enter(function.lane().unwrap_or(Lane::Work))) {
        Ok(inside) => {
            // The stub counts the thread out.
            std::mem::forget(inside);
            Next::jump(stubs::past_the_gate(function))
        }
        Err(failure) => Next::answer(function.family().translate(failure).code() as usize),
    }
}

/// The same for a stub that counts nothing.
pub extern "C" fn admit_uncounted(index: u32) -> Next {
    match os::keeping_errno(|| residency::enter(Lane::Query)) {
        Ok(_) => Next::jump(stubs::past_the_gate(Function::at(index as usize))),
        Err(failure) => Next::answer(failure.code() as usize),
    }
}

/// Where every hooked stub leads.
///
/// # Safety
/// These must be the arguments of a call to the function with this index.
pub unsafe extern "C" fn dispatch(
    index: u32,
    registers: &[usize; REGISTER_WORDS],
    stack: *const usize,
) -> u32 {
    // SAFETY: the stub passes its own index and arguments.
    let call = &unsafe { Call::new(Function::at(index as usize), registers, stack) };
    status::to_code(os::keeping_errno(|| {
        let turn = if gate::is_diverted() { turns::await_turn(call) } else { None };
        let _inside = call.function().lane().map(residency::enter).transpose()?;
        let _launch = turn.map(compute::Turn::begin);
        // SAFETY: the table gives each function a hook whose parameters are that function's.
        unsafe { include!(concat!(env!("OUT_DIR"), "/dispatch.rs")) }
    }))
}

/// The process, ready to take memory. A shrunk one wakes now, while a refusal is an allocation's that the
/// program can handle, and not that of the launch that follows.
#[inline]
fn taking() -> Result<&'static Accounting> {
    let accounting = agent::attached()?;
    if Lane::Work.is_closed() {
        residency::wake_within_a_call()?;
    }
    Ok(accounting)
}
