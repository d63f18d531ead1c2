//! The functions that stand in for the driver's. `functions.txt` says which stands in for which.
//!
//! A hook that takes memory reserves room, calls the driver, and commits or refunds. A hook that frees
//! takes the thing off the books first, since another thread may get its address at once, and credits it
//! only afterwards. What a hook does not recognise goes to the driver, whose answer the program gets.

mod arrays;
mod blocks;
mod contexts;
mod graphs;
mod lookup;
mod mapped;
mod monitoring;
mod pools;
mod queries;
mod sharing;
mod streams;
mod unforeseen;

pub use self::monitoring::after_fork;
pub use self::unforeseen::first_call_of_unknown;
use crate::arch::REGISTER_WORDS;
use crate::call::{Call, Hook};
use crate::gate::{self, Lane};
use crate::os;
use crate::process::{self, Process};
use crate::status::{self, Result};
use crate::table::Function;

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
        let _inside = call.function().lane().map(gate::enter).transpose()?;
        // SAFETY: the table gives each function a hook whose parameters are that function's.
        unsafe { include!(concat!(env!("OUT_DIR"), "/dispatch.rs")) }
    }))
}

/// The process, ready to take memory. A shrunk one wakes now, while a refusal is an allocation's that the
/// program can handle, and not that of the launch that follows.
#[inline]
fn taking() -> Result<&'static Process> {
    let process = process::attached()?;
    if Lane::Work.is_closed() {
        gate::enter(Lane::Work)?;
    }
    Ok(process)
}
