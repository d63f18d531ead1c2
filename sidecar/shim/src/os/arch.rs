//! The calling convention and thread-local storage of x86-64.

use std::arch::naked_asm;
use std::ffi::CStr;

/// The oldest version of glibc's symbols here, which every later glibc keeps.
pub const BASE_GLIBC: &CStr = c"GLIBC_2.2.5";
/// How many integer arguments travel in registers.
pub const REGISTER_WORDS: usize = 6;

/// Defines a function that gives the calling thread's own value, and never allocates or locks. The value starts
/// as zeros, which must be valid for its type. It is made of `Cell`s, so the reference cannot leave the thread.
///
/// A preloaded library has static TLS, which stable Rust offers no way to ask for.
macro_rules! per_thread {
    (fn $name:ident() -> $type:ty = $symbol:literal) => {
        std::arch::global_asm!(
            ".pushsection .tbss, \"awT\", @nobits",
            ".p2align 4",
            concat!(".globl ", $symbol, "\n.hidden ", $symbol),
            concat!($symbol, ": .zero {size}"),
            ".popsection",
            size = const size_of::<$type>(),
        );

        #[inline(always)]
        fn $name() -> &'static $type {
            let address: *const $type;
            // SAFETY: this is the initial-exec address of the block above, for which zeros are valid.
            unsafe {
                std::arch::asm!(
                    "mov {0}, qword ptr fs:[0]",
                    concat!("add {0}, qword ptr [rip + ", $symbol, "@gottpoff]"),
                    out(reg) address,
                    options(pure, nomem, nostack),
                );
                &*address
            }
        }
    };
}
pub(crate) use per_thread;

/// Where a stub goes after a detour through Rust: to `jump`, or if that is 0 back to its caller with `value`.
#[repr(C)]
pub struct Next {
    jump: usize,
    value: usize,
}

impl Next {
    pub fn jump(address: usize) -> Self {
        Self { jump: address, value: 0 }
    }

    /// The same with `value` in `rax`.
    pub fn jump_with(address: usize, value: usize) -> Self {
        Self { jump: address, value }
    }

    pub fn answer(value: usize) -> Self {
        Self { jump: 0, value }
    }
}

/// Calls `function(argument)` as if it were the thread's first frame. An interpreter that is shutting down
/// ends a thread with `pthread_exit`, whose unwinding stops here instead of aborting in a Rust frame.
///
/// # Safety
/// `function` must be a C function of at most three integer arguments, and these must be right for it.
#[unsafe(naked)]
pub unsafe extern "C" fn call_as_outermost(
    first: usize,
    second: usize,
    third: usize,
    function: usize,
) -> usize {
    naked_asm!(
        ".cfi_startproc",
        ".cfi_undefined rip",
        "push rax",
        ".cfi_adjust_cfa_offset 8",
        "call rcx",
        "pop rcx",
        ".cfi_adjust_cfa_offset -8",
        "ret",
        ".cfi_endproc",
    )
}
