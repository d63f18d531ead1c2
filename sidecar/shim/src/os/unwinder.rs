//! Stands in for the standard library's unwinder, so that the optimizer drops a fifth of the library.
//!
//! The standard library links a reader of debug information, for a panic's backtrace, and code that cleans up
//! after one. Here a panic aborts. With these definitions it finds no frames and no clean-up code, and still
//! names its line. The unwind tables stay, so debuggers and the program's own exceptions pass through our frames.

use std::ffi::c_int;

const END_OF_STACK: c_int = 5;

/// The names are hidden, so the program goes on reaching its own unwinder.
macro_rules! hidden {
    ($(fn $name:ident($($argument:ty),*) -> $result:ty $body:block)*) => {$(
        std::arch::global_asm!(concat!(".hidden ", stringify!($name)));
        #[unsafe(no_mangle)]
        extern "C" fn $name($(_: $argument),*) -> $result $body
    )*};
}

hidden! {
    fn _Unwind_Backtrace(*const u8, *mut u8) -> c_int { END_OF_STACK }
    fn _Unwind_GetLanguageSpecificData(*mut u8) -> *mut u8 { std::ptr::null_mut() }
    fn _Unwind_GetRegionStart(*mut u8) -> usize { 0 }
    fn _Unwind_GetIPInfo(*mut u8, *mut c_int) -> usize { 0 }
    fn _Unwind_Resume(*mut u8) -> ! { std::process::abort() }
}
