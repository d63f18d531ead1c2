//! All that is specific to x86-64 and its calling convention: the stubs, and thread-local storage.
//!
//! A stub leaves every argument register and stack word as it found it, so it needs no signature. It
//! uses `rax`, `r10` and `r11`, which carry no argument of a driver function.

use std::arch::{asm, global_asm, naked_asm};
use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int};
use std::time::Duration;

use gpuslice_api::Bytes;

use crate::cuda::Context;
use crate::gate::{self, Lane, Thread};
use crate::process::Card;
use crate::table::{ALL, Function, KNOWN};
use crate::{driver, exec, hooks, lookup};

/// The oldest version of glibc's symbols here, which every later glibc keeps.
pub const BASE_GLIBC: &CStr = c"GLIBC_2.2.5";
/// How many integer arguments travel in registers.
pub const REGISTER_WORDS: usize = 6;

/// What each thread keeps. It starts as zeros, and reaching it never allocates or locks.
#[repr(C)]
pub struct Local {
    /// Its counters at the gate. The stubs read this, at offset 0.
    pub thread: Cell<Option<&'static Thread>>,
    /// The context that it last allocated in, `Process::contexts_ended` then, and that context's card.
    pub context: Cell<(Context, u32, Option<&'static Card>)>,
    /// Host bytes allocated since the heap was last looked at.
    pub allocated: Cell<usize>,
    /// It is looking up the allocator, and must not do so again from within.
    pub finding_allocator: Cell<bool>,
    /// It is looking at the heap, and must not do so again from within.
    pub looking: Cell<bool>,
    /// It is shrinking, parking or waking the process, so a closed gate is no obstacle to it.
    pub keeper: Cell<bool>,
    /// The size that it was refused early, and until when its requests are part of the retry.
    pub retrying: Cell<(Bytes, Duration)>,
}

// A preloaded library has static TLS, which stable Rust offers no way to ask for.
global_asm!(
    ".pushsection .tbss, \"awT\", @nobits",
    ".p2align 4",
    ".globl gpuslice_local",
    ".hidden gpuslice_local",
    "gpuslice_local: .zero {size}",
    ".popsection",
    size = const size_of::<Local>(),
);

/// The calling thread's storage. It is not `Sync`, so the reference cannot leave the thread.
#[inline(always)]
pub fn local() -> &'static Local {
    let address: *const Local;
    // SAFETY: this is the initial-exec address of the block above, for which zeros are a valid `Local`.
    unsafe {
        asm!(
            "mov {0}, qword ptr fs:[0]",
            "add {0}, qword ptr [rip + gpuslice_local@gottpoff]",
            out(reg) address,
            options(pure, nomem, nostack),
        );
        &*address
    }
}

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

    pub fn answer(value: usize) -> Self {
        Self { jump: 0, value }
    }
}

/// Defines a stub. Its start is the exported symbol, which must first find what it stands in for. Its
/// `entry`, just past that check, is what a lookup hands out.
macro_rules! stub {
    ($(#[$attribute:meta])* $name:ident, $index:literal, [$($body:expr),* $(,)?], $($operands:tt)*) => {
        $(#[$attribute])*
        #[unsafe(naked)]
        pub unsafe extern "C" fn $name() {
            naked_asm!(
                ".cfi_startproc",
                concat!(".globl gpuslice_entry_", $index, "\n.hidden gpuslice_entry_", $index),
                "cmp byte ptr [rip + {linked} + {index}], 0",
                "je 9f",
                concat!(".globl gpuslice_past_", $index, "\n.hidden gpuslice_past_", $index),
                concat!("gpuslice_entry_", $index, ":"),
                $($body,)*
                "9: lea r11, [rip + {link}]",
                "8: mov eax, {index}",
                "jmp {detour}",
                ".cfi_endproc",
                index = const $index,
                linked = sym lookup::LINKED,
                link = sym lookup::link,
                detour = sym detour,
                $($operands)*
            )
        }
    };
}

/// A stub that counts itself in, tests the gate, calls the driver and counts itself out. It must agree
/// with `gate::try_enter`.
macro_rules! gated {
    ($(#[$attribute:meta])* $name:ident, $index:literal, Some($lane:expr), $stack:literal) => {
        stub!(
            $(#[$attribute])* $name, $index,
            [
                "mov r10, qword ptr [rip + gpuslice_local@gottpoff]",
                "mov r10, qword ptr fs:[r10]",
                "test r10, r10",
                "jz 3f",
                "inc qword ptr [r10 + {count}]",
                "cmp byte ptr [rip + {closed} + {lane}], 0",
                "jne 2f",
                concat!("gpuslice_past_", $index, ":"),
                "push r10",
                ".cfi_adjust_cfa_offset 8",
                ".rept {words}",
                "push qword ptr [rsp + 8 * {words} + 8]",
                ".cfi_adjust_cfa_offset 8",
                ".endr",
                "call qword ptr [rip + {targets} + 8 * {index}]",
                ".if {words}",
                "add rsp, 8 * {words}",
                ".cfi_adjust_cfa_offset -8 * {words}",
                ".endif",
                "pop r10",
                ".cfi_adjust_cfa_offset -8",
                "inc qword ptr [r10 + {count} + 8]",
                "ret",
                "2: dec qword ptr [r10 + {count}]",
                "3: lea r11, [rip + {admit}]",
                "jmp 8f",
            ],
            // An even number of words keeps the stack aligned.
            words = const usize::next_multiple_of($stack, 2),
            lane = const $lane as usize,
            count = const $lane as usize * size_of::<gate::Count>(),
            closed = sym gate::CLOSED,
            targets = sym driver::TARGETS,
            admit = sym gate::admit,
        );
    };
}

/// A stub that only tests the gate, so that the call still wakes a parked process, and jumps to the driver.
/// Four in five of PyTorch's calls are of this kind, so these share a page with `malloc`.
macro_rules! peeking {
    ($name:ident, $index:literal) => {
        stub!(
            #[cfg_attr(not(test), unsafe(no_mangle))] #[unsafe(link_section = ".text.gpuslice_hot")] $name, $index,
            [
                "cmp byte ptr [rip + {closed} + {lane}], 0",
                "jne 3f",
                concat!("gpuslice_past_", $index, ":"),
                "jmp qword ptr [rip + {targets} + 8 * {index}]",
                "3: lea r11, [rip + {admit}]",
                "jmp 8f",
            ],
            lane = const Lane::Query as usize,
            closed = sym gate::CLOSED,
            targets = sym driver::TARGETS,
            admit = sym gate::admit_uncounted,
        );
    };
}

/// A stub that hands its arguments to a hook.
macro_rules! hooked {
    ($name:ident, $index:literal) => {
        stub!(
            #[cfg_attr(not(test), unsafe(no_mangle))] $name, $index,
            [concat!("gpuslice_past_", $index, ":"), "mov eax, {index}", "jmp {to_hook}"],
            to_hook = sym to_hook,
        );
    };
}

/// The offsets of every stub's entry, and of the point past its gate. Offsets need no relocation at load time.
macro_rules! addresses {
    ($($index:literal)*) => {
        global_asm!(
            ".pushsection .rodata.gpuslice_stubs, \"a\"",
            ".p2align 2",
            ".globl gpuslice_stubs",
            ".hidden gpuslice_stubs",
            "gpuslice_stubs:",
            $(concat!(".long gpuslice_entry_", $index, " - .\n.long gpuslice_past_", $index, " - ."),)*
            ".popsection",
        );
    };
}

#[allow(non_snake_case, dead_code)]
mod stubs {
    use super::*;
    include!(concat!(env!("OUT_DIR"), "/stubs.rs"));
}

unsafe extern "C" {
    safe static gpuslice_stubs: [[i32; 2]; ALL];
}

/// A spare's start, which goes through `lookup::link` until the spare is marked as linked.
pub fn spare_start(function: Function) -> usize {
    stubs::SPARES.get(function.index().wrapping_sub(KNOWN)).map_or(0, |start| *start as usize)
}

fn stub_address(function: Function, point: usize) -> usize {
    let offset = gpuslice_stubs.get(function.index()).and_then(|points| points.get(point));
    offset.map_or(0, |offset| (&raw const *offset as usize).wrapping_add_signed(*offset as isize))
}

/// The address to call once the function's target is known.
pub fn entry(function: Function) -> usize {
    stub_address(function, 0)
}

/// Where a detour goes on with a thread that it has let in.
pub fn past_the_gate(function: Function) -> usize {
    stub_address(function, 1)
}

/// Calls `r11`, an `extern "C" fn(u32) -> Next`, with `eax`, keeping all arguments, and goes where it says.
#[unsafe(naked)]
unsafe extern "C" fn detour() {
    naked_asm!(
        ".cfi_startproc",
        "sub rsp, 184",
        ".cfi_adjust_cfa_offset 184",
        ".irp n, 0, 1, 2, 3, 4, 5, 6, 7",
        "movups [rsp + 48 + 16 * \\n], xmm\\n",
        ".endr",
        "mov [rsp], rdi; mov [rsp + 8], rsi; mov [rsp + 16], rdx",
        "mov [rsp + 24], rcx; mov [rsp + 32], r8; mov [rsp + 40], r9",
        "mov edi, eax",
        "call r11",
        "mov r11, rax",
        "mov rax, rdx",
        "mov rdi, [rsp]; mov rsi, [rsp + 8]; mov rdx, [rsp + 16]",
        "mov rcx, [rsp + 24]; mov r8, [rsp + 32]; mov r9, [rsp + 40]",
        ".irp n, 0, 1, 2, 3, 4, 5, 6, 7",
        "movups xmm\\n, [rsp + 48 + 16 * \\n]",
        ".endr",
        "add rsp, 184",
        ".cfi_adjust_cfa_offset -184",
        "test r11, r11",
        "jz 2f",
        // Past its gate, a stub has the thread's counters here.
        "mov r10, qword ptr [rip + gpuslice_local@gottpoff]",
        "mov r10, qword ptr fs:[r10]",
        "jmp r11",
        "2: ret",
        ".cfi_endproc",
    )
}

/// Calls `hooks::dispatch` with `eax`, the argument registers and the stack arguments.
#[unsafe(naked)]
unsafe extern "C" fn to_hook() {
    naked_asm!(
        ".cfi_startproc",
        "sub rsp, 56",
        ".cfi_adjust_cfa_offset 56",
        "mov [rsp], rdi; mov [rsp + 8], rsi; mov [rsp + 16], rdx",
        "mov [rsp + 24], rcx; mov [rsp + 32], r8; mov [rsp + 40], r9",
        "mov edi, eax",
        "mov rsi, rsp",
        "lea rdx, [rsp + 64]",
        "call {dispatch}",
        "add rsp, 56",
        ".cfi_adjust_cfa_offset -56",
        "ret",
        ".cfi_endproc",
        dispatch = sym hooks::dispatch,
    )
}

/// glibc resolves `RTLD_NEXT` and `RTLD_DEFAULT` from the return address, so a lookup that is not ours
/// jumps to it with the caller's still on the stack.
#[cfg_attr(not(test), unsafe(no_mangle))]
#[unsafe(naked)]
unsafe extern "C" fn dlsym() {
    naked_asm!(
        ".cfi_startproc",
        "mov rdx, [rsp]",
        "sub rsp, 24",
        ".cfi_adjust_cfa_offset 24",
        "mov [rsp], rdi; mov [rsp + 8], rsi",
        "call {route}",
        "mov rdi, [rsp]; mov rsi, [rsp + 8]",
        "add rsp, 24",
        ".cfi_adjust_cfa_offset -24",
        "test rax, rax",
        "jz 2f",
        "jmp rax",
        "2: mov rax, rdx",
        "ret",
        ".cfi_endproc",
        route = sym lookup::route,
    )
}

/// Defines a variadic `exec` function: it lays its register arguments below those on the stack, which
/// makes one array, and calls the form that takes an array.
macro_rules! exec_with_list {
    ($($name:ident => $with_array:path,)*) => {$(
        #[cfg_attr(not(test), unsafe(no_mangle))]
        #[unsafe(naked)]
        unsafe extern "C" fn $name(path: *const c_char) -> c_int {
            naked_asm!(
                "pop r11",
                "push r9; push r8; push rcx; push rdx; push rsi",
                "mov rsi, rsp",
                "push r11",
                "call {with_array}",
                "pop r11",
                "add rsp, 40",
                "push r11",
                "ret",
                with_array = sym $with_array,
            )
        }
    )*};
}

exec_with_list! {
    execl => exec::with_environ,
    execlp => exec::search_with_environ,
    execle => exec::with_trailing_environment,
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
