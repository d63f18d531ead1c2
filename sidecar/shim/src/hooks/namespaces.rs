//! `unshare` and `setns`, some of whose uses need a process with one thread. The agent makes way for them.

use std::ffi::{c_int, c_long};
use std::time::Duration;

use crate::{agent, os};

/// How long the kernel may take to forget a thread that has ended.
const THREAD_END: Duration = Duration::from_millis(100);

#[cfg_attr(not(test), unsafe(no_mangle))]
extern "C" fn unshare(flags: c_int) -> c_int {
    with_one_thread(libc::SYS_unshare, flags, 0)
}

#[cfg_attr(not(test), unsafe(no_mangle))]
extern "C" fn setns(descriptor: c_int, kind: c_int) -> c_int {
    with_one_thread(libc::SYS_setns, descriptor, kind)
}

/// glibc's own are bare system calls too. Looking them up would not be safe between a fork and an exec.
fn with_one_thread(number: c_long, first: c_int, second: c_int) -> c_int {
    // SAFETY: both calls take only integers, and one too many does no harm.
    let call = || unsafe { libc::syscall(number, c_long::from(first), c_long::from(second)) } as c_int;
    let errno = || std::io::Error::last_os_error().raw_os_error();
    let mut result = call();
    if result != 0 && matches!(errno(), Some(libc::EINVAL | libc::EUSERS)) && os::keeping_errno(agent::retire)
    {
        os::within(THREAD_END, || {
            result = call();
            result == 0
        });
    }
    result
}
