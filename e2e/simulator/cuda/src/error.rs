//! CUDA's return codes, and their names.

use std::ffi::c_char;

use simulator_cards::ffi::{Null, Out};

macro_rules! errors {
    ($($variant:ident = $code:literal, $name:literal, $text:literal;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Error {
            $($variant = $code,)*
        }

        /// The name and the description of a code, each with its terminator.
        fn describe(code: u32) -> Option<[&'static str; 2]> {
            let errors = [$(
                (Error::$variant, [concat!("CUDA_ERROR_", $name, "\0"), concat!($text, "\0")])
            ),*];
            let known = errors.into_iter().find(|&(error, _)| error as u32 == code);
            if code == 0 { Some(["CUDA_SUCCESS\0", "no error\0"]) } else { known.map(|(_, words)| words) }
        }
    };
}

errors! {
    InvalidValue = 1, "INVALID_VALUE", "invalid argument";
    OutOfMemory = 2, "OUT_OF_MEMORY", "out of memory";
    NotInitialized = 3, "NOT_INITIALIZED", "initialization error";
    Deinitialized = 4, "DEINITIALIZED", "the driver is shutting down";
    DeviceUnavailable = 46, "DEVICE_UNAVAILABLE", "the device is unavailable";
    NoDevice = 100, "NO_DEVICE", "there is no device";
    InvalidDevice = 101, "INVALID_DEVICE", "no device has this number";
    InvalidContext = 201, "INVALID_CONTEXT", "no valid context";
    UnsupportedLimit = 215, "UNSUPPORTED_LIMIT", "the device has no such limit";
    FileNotFound = 301, "FILE_NOT_FOUND", "no such file";
    OperatingSystem = 304, "OPERATING_SYSTEM", "a system call failed";
    InvalidHandle = 400, "INVALID_HANDLE", "no such handle";
    IllegalState = 401, "ILLEGAL_STATE", "not possible in this state";
    NotFound = 500, "NOT_FOUND", "no such symbol";
    NotReady = 600, "NOT_READY", "work is still queued";
    IllegalAddress = 700, "ILLEGAL_ADDRESS", "a kernel used memory that is not there";
    ContextIsDestroyed = 709, "CONTEXT_IS_DESTROYED", "the context was destroyed";
    NotPermitted = 800, "NOT_PERMITTED", "not permitted";
    NotSupported = 801, "NOT_SUPPORTED", "not supported";
    CaptureUnsupported = 900, "STREAM_CAPTURE_UNSUPPORTED", "not possible during a capture";
    CaptureInvalidated = 901, "STREAM_CAPTURE_INVALIDATED", "an earlier call spoiled the capture";
    CaptureImplicit = 906, "STREAM_CAPTURE_IMPLICIT", "the legacy stream would wait for a capture";
    Unknown = 999, "UNKNOWN", "unknown error";
}

pub type Result<T = ()> = std::result::Result<T, Error>;

impl From<Null> for Error {
    fn from(_: Null) -> Self {
        Self::InvalidValue
    }
}

impl From<std::io::Error> for Error {
    fn from(_: std::io::Error) -> Self {
        Self::OperatingSystem
    }
}

pub fn code(call: impl FnOnce() -> Result) -> u32 {
    call().map_or_else(|error| error as u32, |()| 0)
}

/// Fails with `InvalidValue` unless the arguments are as they must be.
pub fn require(condition: bool) -> Result {
    if condition { Ok(()) } else { Err(Error::InvalidValue) }
}

fn answer(out: Out<*const c_char>, words: Option<&'static str>) -> Result {
    out.set(words.map_or(std::ptr::null(), |words| words.as_ptr().cast()))?;
    require(words.is_some())
}

entries! {
    6000 cuGetErrorName(code: u32, out: Out<*const c_char>) {
        answer(out, describe(code).map(|words| words[0]))
    }
    6000 cuGetErrorString(code: u32, out: Out<*const c_char>) {
        answer(out, describe(code).map(|words| words[1]))
    }
}
