//! Who is asking for memory, read from the call stack. Only an allocation that does not fit asks this.

use std::ffi::{c_int, c_void};

use crate::os::loader::Object;

/// Our own frames and the CUDA runtime's are fewer than this.
const DEPTH: usize = 24;

unsafe extern "C" {
    fn _Unwind_Backtrace(visit: extern "C" fn(*mut c_void, *mut c_void) -> c_int, data: *mut c_void)
    -> c_int;
    fn _Unwind_GetIP(frame: *mut c_void) -> usize;
}

/// The libraries of ONNX Runtime, TensorFlow and XLA, which share one design of allocator.
const BACKING_OFF: [&str; 5] =
    ["libonnxruntime", "onnxruntime_pybind", "libtensorflow", "_pywrap_tensorflow", "xla_cuda_plugin"];

/// What a caller does when it is refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Caller {
    /// PyTorch's caching allocator empties its cache and asks again. That the process has PyTorch is not
    /// enough: its cuBLAS or Numba would simply fail.
    PyTorch,
    /// It asks for more than it needs, and then for less and less.
    BacksOff,
    Other,
}

impl Caller {
    pub fn of_this_call() -> Self {
        let own = Object::own();
        let mut callers = return_addresses().into_iter().filter_map(Object::at);
        let first = callers.find(|caller| Some(caller) != own.as_ref() && !caller.is_named("libcudart"));
        let is = |name: &str| first.as_ref().is_some_and(|caller| caller.is_named(name));
        if is("libc10_cuda") && std::env::var_os("PYTORCH_NO_CUDA_MEMORY_CACHING").is_none() {
            Self::PyTorch
        } else if BACKING_OFF.into_iter().any(is) {
            Self::BacksOff
        } else {
            Self::Other
        }
    }
}

fn return_addresses() -> Vec<usize> {
    extern "C" fn visit(frame: *mut c_void, addresses: *mut c_void) -> c_int {
        const STOP: c_int = 5;
        // SAFETY: the unwinder passes a valid frame, and the pointer that it was given below.
        let (addresses, address) = unsafe { (&mut *addresses.cast::<Vec<usize>>(), _Unwind_GetIP(frame)) };
        addresses.push(address);
        if addresses.len() < DEPTH { 0 } else { STOP }
    }
    let mut addresses = Vec::with_capacity(DEPTH);
    // SAFETY: the list outlives the call, which only reads the stack.
    unsafe { _Unwind_Backtrace(visit, (&raw mut addresses).cast()) };
    addresses
}
