//! The stubs, and the other exported functions that are written in x86-64 assembly.
//!
//! A stub leaves every argument register and stack word as it found it, so it needs no signature. It
//! uses `rax`, `r10` and `r11`, which carry no argument of a driver function.

use std::arch::{global_asm, naked_asm};
use std::ffi::{c_char, c_int};

use crate::driver::table::Lane;
use crate::hooks::lookup;
use crate::{driver, exec, gate, hooks};

/// What a spare passes on of its caller's stack, not knowing how much it needs. The table's most is 16. It is even.
const SPARE_STACK_WORDS: usize = 20;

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
                concat!(".globl gpuslice_start_", $index, "\n.hidden gpuslice_start_", $index),
                concat!("gpuslice_start_", $index, ":"),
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
    ($(#[$attribute:meta])* $name:ident, $index:literal, Some($lane:expr), $stack:expr) => {
        stub!(
            $(#[$attribute])* $name, $index,
            [
                "mov r10, qword ptr [rip + gpuslice_gate@gottpoff]",
                "mov r10, qword ptr fs:[r10]",
                "test r10, r10",
                "jz 3f",
                "inc qword ptr [r10 + {count}]",
                "cmp byte ptr [rip + {closed} + {lane}], 0",
                "jne 2f",
                concat!("gpuslice_past_", $index, ":"),
                "push r10",
                ".cfi_adjust_cfa_offset 8",
                // The spares are many and seldom called, so they share their long copy.
                ".if {words} == {spare_words}",
                "mov r11, qword ptr [rip + {targets} + 8 * {index}]",
                "call {with_spare_words}",
                ".else",
                ".rept {words}",
                "push qword ptr [rsp + 8 * {words} + 8]",
                ".cfi_adjust_cfa_offset 8",
                ".endr",
                "call qword ptr [rip + {targets} + 8 * {index}]",
                ".if {words}",
                "add rsp, 8 * {words}",
                ".cfi_adjust_cfa_offset -8 * {words}",
                ".endif",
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
            spare_words = const SPARE_STACK_WORDS,
            with_spare_words = sym with_spare_words,
            lane = const $lane as usize,
            count = const $lane as usize * size_of::<gate::Count>(),
            closed = sym gate::CLOSED,
            targets = sym driver::TARGETS,
            admit = sym hooks::admit,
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
            admit = sym hooks::admit_uncounted,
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

/// The table that `driver::stubs` reads. Offsets need no relocation at load time.
macro_rules! addresses {
    ($($index:literal)*) => {
        global_asm!(
            ".pushsection .rodata.gpuslice_stubs, \"a\"",
            ".p2align 2",
            ".globl gpuslice_stubs",
            ".hidden gpuslice_stubs",
            "gpuslice_stubs:",
            $(
                concat!(".long gpuslice_start_", $index, " - ."),
                concat!(".long gpuslice_entry_", $index, " - ."),
                concat!(".long gpuslice_past_", $index, " - ."),
            )*
            ".popsection",
        );
    };
}

#[allow(non_snake_case, dead_code)]
mod stubs {
    use super::*;
    include!(concat!(env!("OUT_DIR"), "/stubs.rs"));
}

/// Calls `r11` with the stack arguments of a stub's caller. They lie past two return addresses and `r10`.
#[unsafe(naked)]
unsafe extern "C" fn with_spare_words() {
    naked_asm!(
        ".cfi_startproc",
        // One word more than is needed keeps the stack aligned.
        ".rept {words} + 1",
        "push qword ptr [rsp + 8 * {words} + 24]",
        ".cfi_adjust_cfa_offset 8",
        ".endr",
        "call r11",
        "add rsp, 8 * {words} + 8",
        ".cfi_adjust_cfa_offset -8 * {words} - 8",
        "ret",
        ".cfi_endproc",
        words = const SPARE_STACK_WORDS,
    )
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
        "mov r10, qword ptr [rip + gpuslice_gate@gottpoff]",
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
        ".globl gpuslice_to_hook\n.hidden gpuslice_to_hook\ngpuslice_to_hook:",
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
