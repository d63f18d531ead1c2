//! Calling the driver by name. Every argument used here is an integer or a pointer, so on x86-64 one
//! signature serves all functions.

use std::ffi::{CStr, CString, c_void};
use std::ptr;

pub const INVALID_VALUE: u32 = 1;
pub const OUT_OF_MEMORY: u32 = 2;
pub const NOT_INITIALIZED: u32 = 3;
pub const NO_DEVICE: u32 = 100;
pub const INVALID_DEVICE: u32 = 101;
pub const INVALID_CONTEXT: u32 = 201;
pub const OPERATING_SYSTEM: u32 = 304;
pub const INVALID_HANDLE: u32 = 400;
pub const ILLEGAL_STATE: u32 = 401;
pub const NOT_FOUND: u32 = 500;
pub const NOT_READY: u32 = 600;
pub const ILLEGAL_ADDRESS: u32 = 700;
pub const CONTEXT_IS_DESTROYED: u32 = 709;
pub const NOT_SUPPORTED: u32 = 801;
pub const CAPTURE_UNSUPPORTED: u32 = 900;
pub const CAPTURE_INVALIDATED: u32 = 901;
pub const CAPTURE_IMPLICIT: u32 = 906;
pub const UNKNOWN: u32 = 999;

/// What can be passed in an integer register.
pub trait Word {
    fn word(self) -> u64;
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Word for $type {
            fn word(self) -> u64 {
                self as u64
            }
        }
    )*};
}
integers!(i32, u32, u64, usize);

impl<T: ?Sized> Word for &T {
    fn word(self) -> u64 {
        ptr::from_ref(self).expose_provenance() as u64
    }
}

impl<T: ?Sized> Word for &mut T {
    fn word(self) -> u64 {
        ptr::from_mut(self).expose_provenance() as u64
    }
}

/// The address of one of the driver's functions.
pub fn symbol(name: &str) -> *mut c_void {
    let library = if name.starts_with("nvml") { c"libnvidia-ml.so.1" } else { c"libcuda.so.1" };
    let text = CString::new(name).expect("a name has no terminator inside");
    // SAFETY: both names are C strings, and the library is never closed.
    let address = unsafe {
        let handle = libc::dlopen(library.as_ptr(), libc::RTLD_NOW);
        assert!(!handle.is_null(), "cannot load {library:?}");
        libc::dlsym(handle, text.as_ptr())
    };
    assert!(!address.is_null(), "{library:?} has no {name}");
    address
}

/// Calls a function whose result is a pointer or a return code.
pub fn call(name: &str, arguments: &[u64]) -> u64 {
    type Any = extern "C" fn(u64, u64, u64, u64, u64, u64, u64, u64, u64, u64, u64) -> u64;
    let [a, b, c, d, e, f, g, h, i, j, k] = std::array::from_fn(|n| arguments.get(n).copied().unwrap_or(0));
    // SAFETY: a C function ignores the arguments that it does not have, and each case passes what the
    // driver's header asks for, with pointers to values that outlive the call.
    let function = unsafe { std::mem::transmute::<*mut c_void, Any>(symbol(name)) };
    crate::runner::trace(name);
    function(a, b, c, d, e, f, g, h, i, j, k)
}

/// Opens an IPC handle, the one argument that is passed as a structure.
pub fn open_ipc(address: &mut u64, handle: [u64; 8]) -> u32 {
    #[repr(C)]
    struct ByValue([u64; 8]);
    type Open = extern "C" fn(&mut u64, ByValue, u32) -> u32;
    // SAFETY: this is the function's signature in the header.
    let open = unsafe { std::mem::transmute::<*mut c_void, Open>(symbol("cuIpcOpenMemHandle_v2")) };
    open(address, ByValue(handle), 1)
}

/// The C string that the driver returned or wrote.
pub fn text(address: impl Word) -> String {
    match ptr::with_exposed_provenance::<libc::c_char>(address.word() as usize) {
        start if start.is_null() => String::new(),
        // SAFETY: the driver terminates its strings, and buffers start out as zeroes.
        start => unsafe { CStr::from_ptr(start) }.to_string_lossy().into(),
    }
}

/// Calls a function and gives its return code.
macro_rules! code {
    ($name:ident($($argument:expr),*)) => {
        $crate::call::call(stringify!($name), &[$($crate::call::Word::word($argument)),*]) as u32
    };
}

/// Calls a function that must return this code.
macro_rules! fails {
    ($name:ident($($argument:expr),*), $expected:expr) => {{
        let (code, expected) = (code!($name($($argument),*)), $expected);
        if code != expected {
            $crate::check::fail(format_args!("{} returned {code}, not {expected}", stringify!($name)));
        }
    }};
}

/// Calls a function that must succeed.
macro_rules! ok {
    ($name:ident($($argument:expr),*)) => { fails!($name($($argument),*), 0) };
}

/// Calls a function that must succeed, and gives what it wrote through the pointer put in place of `out`.
/// A result narrower than 64 bits fills the low bytes.
macro_rules! get {
    ($name:ident(out $(, $after:expr)*)) => { get!($name(; out $(, $after)*)) };
    ($name:ident($($before:expr),*; out $(, $after:expr)*)) => {{
        let mut out = 0u64;
        ok!($name($($before,)* &mut out $(, $after)*));
        out
    }};
}
