//! Who is asking for memory, read from the call stack. Only an allocation that does not fit asks this.

use std::ffi::c_int;

use crate::os::loader::Object;

/// Our own frames and the CUDA runtime's are fewer than this.
const DEPTH: usize = 24;

/// Room for either of libunwind's structures, which are under a third as large.
#[repr(C, align(16))]
struct Opaque([usize; 128]);

// LLVM's libunwind, which zig links in. `_Unwind_Backtrace` is not to be had here: see `unwinder`.
unsafe extern "C" {
    fn unw_getcontext(registers: *mut Opaque) -> c_int;
    fn unw_init_local(cursor: *mut Opaque, registers: *mut Opaque) -> c_int;
    fn unw_step(cursor: *mut Opaque) -> c_int;
    fn unw_get_reg(cursor: *mut Opaque, register: c_int, value: *mut usize) -> c_int;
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
    const INSTRUCTION_POINTER: c_int = -1;
    let (mut registers, mut cursor) = (Opaque([0; _]), Opaque([0; _]));
    let (mut addresses, mut address) = (Vec::with_capacity(DEPTH), 0);
    // SAFETY: both structures are large enough, and the walk only reads the stack above this frame.
    unsafe {
        let began = unw_getcontext(&mut registers) == 0 && unw_init_local(&mut cursor, &mut registers) == 0;
        while began
            && addresses.len() < DEPTH
            && unw_step(&mut cursor) > 0
            && unw_get_reg(&mut cursor, INSTRUCTION_POINTER, &mut address) == 0
        {
            addresses.push(address);
        }
    }
    addresses
}
