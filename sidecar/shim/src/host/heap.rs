//! The allocator's entry points, counted and passed on.
//!
//! Each call adds its size to a per-thread count and jumps to whichever allocator the program would have
//! had. Nothing is allocated, wrapped or freed here, so jemalloc and tcmalloc work as before.

use std::ffi::{CStr, c_int, c_void};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::{mem, ptr};

use gpuslice_api::Bytes;

use crate::{arch, loader, os};

/// A thread looks at the heap each time that it has asked for this much.
pub const STRIDE: Bytes = Bytes::mib(16);
/// It does so only in a request of this size or more. glibc makes smaller ones while it holds locks that
/// starting a thread needs.
const SAFE_SIZE: usize = 16 << 10;

/// Finds the allocator's function. `dlsym` itself calls `calloc` before glibc 2.34, and copes with a null.
#[cold]
fn find(cache: &AtomicUsize, name: &CStr) -> usize {
    if let found @ 1.. = cache.load(Relaxed) {
        return found;
    }
    let finding = &arch::local().finding_allocator;
    if finding.replace(true) {
        return 0;
    }
    let found = os::keeping_errno(|| loader::cached_next(cache, name));
    finding.set(false);
    found.map_or(0, |found| found.get())
}

#[inline(always)]
fn is_due(size: usize) -> bool {
    size >= SAFE_SIZE && arch::local().allocated.get() >= STRIDE.get() as usize
}

#[cold]
fn look(size: usize) {
    let local = arch::local();
    local.allocated.set(0);
    if !local.looking.replace(true) {
        os::keeping_errno(|| super::before_allocating(Bytes::new(size as u64)));
        local.looking.set(false);
    }
}

macro_rules! counted {
    ($(fn $name:ident $c_name:literal ($($parameter:ident: $type:ty),*) -> $result:ty = $size:expr, else $failure:expr;)*) => {$(
        #[cfg_attr(not(test), unsafe(no_mangle))]
        unsafe extern "C" fn $name($($parameter: $type),*) -> $result {
            type Next = unsafe extern "C" fn($($type),*) -> $result;
            static NEXT: AtomicUsize = AtomicUsize::new(0);

            #[cold]
            #[inline(never)]
            unsafe extern "C" fn rarely($($parameter: $type),*) -> $result {
                // SAFETY: it is null, or the function of this name.
                let Some(next) = (unsafe { mem::transmute::<usize, Option<Next>>(find(&NEXT, $c_name)) }) else {
                    return $failure;
                };
                if is_due($size) {
                    look($size);
                }
                // SAFETY: the caller's own arguments.
                unsafe { next($($parameter),*) }
            }

            let allocated = &arch::local().allocated;
            allocated.set(allocated.get().saturating_add($size));
            // SAFETY: as above.
            unsafe {
                match mem::transmute::<usize, Option<Next>>(NEXT.load(Relaxed)) {
                    Some(next) if !is_due($size) => next($($parameter),*),
                    _ => rarely($($parameter),*),
                }
            }
        }
    )*};
}

counted! {
    fn malloc c"malloc" (size: usize) -> *mut c_void = size, else ptr::null_mut();
    fn calloc c"calloc" (count: usize, size: usize) -> *mut c_void = count.saturating_mul(size), else ptr::null_mut();
    fn aligned_alloc c"aligned_alloc" (alignment: usize, size: usize) -> *mut c_void = size, else ptr::null_mut();
    fn posix_memalign c"posix_memalign" (out: *mut *mut c_void, alignment: usize, size: usize) -> c_int = size, else libc::ENOMEM;
}
