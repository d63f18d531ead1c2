//! `libgpuslice.so`: preloaded into a pod's processes, it holds them to the pod's budget.
//!
//! It is built in layers, and each uses only those below it:
//!
//! - `hooks` stand in for the driver's functions. They reserve room, call the driver, and enter the result.
//!   The stubs in `x86_64`, one for each line of `functions.txt`, lead there or only pass the gate.
//! - `agent` is the thread that holds the process's slot in the ledger and carries out orders.
//! - `compute` holds launches while other pods go first.
//! - `residency` moves the process's memory off its cards and back.
//! - `backing` keeps memory in a form that can be swapped.
//! - `accounting` keeps the books and the limit, and waits for room.
//! - `gate` counts the calls in progress, and stops new ones.
//! - `driver` is the table of entry points, and `os` is how a guest behaves in another's process.
//!
//! Until `cuInit`, or a large heap, the library starts nothing.

#![allow(unsafe_code)]
// A panic here would abort someone else's program.
#![warn(clippy::expect_used, clippy::indexing_slicing, clippy::panic, clippy::unreachable)]
// Unit tests do not interpose, so what only the exported functions use is unused there.
#![cfg_attr(test, allow(dead_code))]

mod accounting;
mod agent;
mod backing;
mod compute;
mod driver;
mod exec;
mod gate;
mod hooks;
mod os;
mod probe;
mod python_path;
mod residency;
mod x86_64;

use std::sync::atomic::Ordering::Relaxed;

use gpuslice_api::names::EXECUTOR_VARIABLE;

#[cfg(not(test))]
#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = on_load;

extern "C" fn on_load() {
    os::keeping_errno(|| {
        exec::prepare();
        python_path::extend();
        agent::IS_EXECUTOR.store(std::env::var_os(EXECUTOR_VARIABLE).is_some(), Relaxed);
        // SAFETY: the handler is a plain function of a library that is never unloaded.
        unsafe { libc::pthread_atfork(Some(before_fork), None, Some(in_forked_child)) };
        probe::answer_if_asked();
    });
}

extern "C" fn before_fork() {
    os::keeping_errno(|| accounting::get().map(accounting::Accounting::before_fork));
}

/// A child has none of its parent's threads, memory on the card or slot. It takes its own at `cuInit`.
extern "C" fn in_forked_child() {
    os::duty::after_fork();
    os::cgroup::after_fork();
    os::uninherited::after_fork();
    gate::after_fork();
    backing::after_fork();
    residency::after_fork();
    compute::after_fork();
    agent::after_fork();
    hooks::after_fork();
}

/// AddressSanitizer ends a program in which any library comes before it, unless its options say otherwise.
#[cfg_attr(not(test), unsafe(no_mangle))]
extern "C" fn __asan_default_options() -> *const std::ffi::c_char {
    c"verify_asan_link_order=0".as_ptr()
}
