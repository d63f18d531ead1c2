//! Keeping the shim in the children of a `gpuslice run`, when a parent gives them a new environment.
//!
//! In a pod `/etc/ld.so.preload` does that, and these functions pass everything through. They may run
//! after `vfork`, so they use neither the heap nor the loader.

mod environment;
mod shell;

use std::ffi::{CStr, c_int};
use std::mem;
use std::sync::atomic::AtomicUsize;

pub use self::environment::run_folder;
use self::environment::{List, Text, entries, environ, with_shim};
use crate::os::loader;

/// Defines each interposed function, which takes an environment after its first parameters, and `find_all`.
macro_rules! interpose {
    ($(fn $name:ident($($parameter:ident: $type:ty),* $(; $last:ident: $last_type:ty)?) fails with $failure:expr;)*) => {
        #[allow(non_upper_case_globals)]
        mod hidden {
            $(pub static $name: super::AtomicUsize = super::AtomicUsize::new(0);)*
        }

        fn find_all() {
            $(loader::cached_next(&hidden::$name, c_name(concat!(stringify!($name), "\0")));)*
        }

        $(
            #[cfg_attr(not(test), unsafe(no_mangle))]
            unsafe extern "C" fn $name($($parameter: $type,)* environment: List $(, $last: $last_type)?) -> c_int {
                let Some(next) = loader::cached_next(&hidden::$name, c_name(concat!(stringify!($name), "\0"))) else {
                    return $failure(libc::ENOSYS);
                };
                // SAFETY: `next` is the function of this name, and gets the caller's own arguments.
                unsafe {
                    let next = mem::transmute::<usize, unsafe extern "C" fn($($type,)* List $(, $last_type)?) -> c_int>(next.get());
                    with_shim(environment, &|environment| next($($parameter,)* environment $(, $last)?)).unwrap_or_else(|| $failure(libc::ENOMEM))
                }
            }
        )*
    };
}

interpose! {
    fn execve(path: Text, arguments: List) fails with in_errno;
    fn execvpe(file: Text, arguments: List) fails with in_errno;
    fn execveat(folder: c_int, path: Text, arguments: List; flags: c_int) fails with in_errno;
    fn fexecve(descriptor: c_int, arguments: List) fails with in_errno;
    fn posix_spawn(pid: usize, path: Text, actions: usize, attributes: usize, arguments: List) fails with c_int::from;
    fn posix_spawnp(pid: usize, file: Text, actions: usize, attributes: usize, arguments: List) fails with c_int::from;
}

fn c_name(name: &'static str) -> &'static CStr {
    CStr::from_bytes_until_nul(name.as_bytes()).unwrap_or_default()
}

fn in_errno(error: c_int) -> c_int {
    // SAFETY: the location is this thread's own.
    unsafe { *libc::__errno_location() = error };
    -1
}

/// Does at load time what cannot be done between a fork and an exec.
pub fn prepare() {
    find_all();
    loader::clear_error();
    environment::remember_run();
}

pub unsafe extern "C" fn with_environ(path: Text, arguments: List) -> c_int {
    // SAFETY: the caller's own arguments, and the process's environment.
    unsafe { execve(path, arguments, environ) }
}

pub unsafe extern "C" fn search_with_environ(file: Text, arguments: List) -> c_int {
    // SAFETY: as above.
    unsafe { execvpe(file, arguments, environ) }
}

pub unsafe extern "C" fn with_trailing_environment(path: Text, arguments: List) -> c_int {
    // SAFETY: `execle` takes the environment after the null that ends its arguments.
    unsafe { execve(path, arguments, arguments.add(entries(arguments).len() + 1).read().cast()) }
}

#[cfg_attr(not(test), unsafe(no_mangle))]
unsafe extern "C" fn execv(path: Text, arguments: List) -> c_int {
    // SAFETY: the caller's own arguments.
    unsafe { with_environ(path, arguments) }
}

#[cfg_attr(not(test), unsafe(no_mangle))]
unsafe extern "C" fn execvp(file: Text, arguments: List) -> c_int {
    // SAFETY: the caller's own arguments.
    unsafe { search_with_environ(file, arguments) }
}
