//! The shim's own memory, which comes from glibc by its private names.
//!
//! Rust's usual allocator calls `malloc`, which the compiler binds to ours, and `free`, which the loader
//! binds to the program's. With jemalloc or tcmalloc preloaded, those are different heaps.

use std::alloc::{GlobalAlloc, Layout};

/// What `malloc` aligns to.
const NATURAL_ALIGNMENT: usize = 16;

unsafe extern "C" {
    fn __libc_malloc(size: usize) -> *mut u8;
    fn __libc_memalign(alignment: usize, size: usize) -> *mut u8;
    fn __libc_free(block: *mut u8);
}

struct Glibc;

#[global_allocator]
static ALLOCATOR: Glibc = Glibc;

// SAFETY: blocks are aligned as asked, and go back to the allocator that they came from.
unsafe impl GlobalAlloc for Glibc {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let (size, alignment) = (layout.size(), layout.align());
        // SAFETY: both take only integers, and a layout's alignment is a power of two.
        unsafe {
            if alignment <= NATURAL_ALIGNMENT.min(size) {
                __libc_malloc(size)
            } else {
                __libc_memalign(alignment, size)
            }
        }
    }

    unsafe fn dealloc(&self, block: *mut u8, _: Layout) {
        // SAFETY: the caller got the block from `alloc`.
        unsafe { __libc_free(block) }
    }
}
