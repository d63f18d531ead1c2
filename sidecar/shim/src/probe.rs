//! Short jobs that the shim does in a process of its own, in place of that process's program.
//!
//! The command line has no CUDA code, and the loader only warns about a library that it cannot load. So
//! `run` and `doctor` start a process with the shim and a variable, and the shim answers on standard output.
//! A parked process whose sidecar is down starts one too, to read NVML for it.

use std::io::{self, Read, Write};
use std::mem;

use gpuslice_api::names::PROBE_VARIABLE;

use crate::accounting::pod;
use crate::driver::status::{self, Failure, Result};
use crate::driver::table::{Family, Function};
use crate::driver::{self, stubs};
use crate::os::cgroup;
use crate::residency::{GAUGE, publish_gauge};

pub fn answer_if_asked() {
    let Some(question) = std::env::var_os(PROBE_VARIABLE) else { return };
    let say = |result| drop(writeln!(io::stdout(), "{}", status::to_code(result)));
    if question == "context" {
        // Holds a context until standard input ends, and then uses it.
        pod::open().iter().for_each(|pod| pod.ledger.go_unrecorded());
        say(make_context());
        drop(io::stdin().read(&mut [0]));
        say(as_a_program(Function::cuCtxSynchronize, [0, 0]));
    } else if question == GAUGE {
        publish_gauge();
    } else if question == "limit" {
        let lowest = cgroup::limits().iter().map(|limit| limit.bytes.get()).min();
        drop(writeln!(io::stdout(), "{}", lowest.unwrap_or(0)));
    } else {
        say(Ok(()));
    }
    // SAFETY: it takes only an integer. The program has not begun, so it has nothing to clean up.
    unsafe { libc::_exit(0) }
}

fn make_context() -> Result {
    let mut context = 0usize;
    as_a_program(Function::cuInit, [0, 0])?;
    as_a_program(Function::cuDevicePrimaryCtxRetain, [&raw mut context as usize, 0])?;
    as_a_program(Function::cuCtxSetCurrent, [context, 0])
}

/// Calls a function through its stub, and so within the budget.
fn as_a_program(function: Function, [first, second]: [usize; 2]) -> Result {
    if !driver::load(Family::Cuda) || function.target().is_none() {
        return Err(Failure::NOT_FOUND);
    }
    // SAFETY: the stub's target is known, and the callers above pass what `cuda.h` declares.
    status::from_code(unsafe {
        mem::transmute::<usize, unsafe extern "C" fn(usize, usize) -> u32>(stubs::entry(function))(
            first, second,
        )
    })
}
