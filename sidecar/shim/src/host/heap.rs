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

/// The allocator's own function for each [`Entry`].
static NEXT: [AtomicUsize; NAMES.len()] = [const { AtomicUsize::new(0) }; NAMES.len()];

impl Entry {
    #[inline(always)]
    fn next(self) -> usize {
        NEXT.get(self as usize).map_or(0, |next| next.load(Relaxed))
    }

    /// Finds all of the allocator's functions in the first call to any, which comes before the process has
    /// a second thread. A later `dlsym` would clear the program's `dlerror`, and wait for the loader's lock,
    /// whose holder may be waiting for this thread.
    #[cold]
    fn find(self) -> usize {
        let finding = &arch::local().finding_allocator;
        // `dlsym` itself calls `calloc` before glibc 2.34, and copes with a null.
        if self.next() == 0 && !finding.replace(true) {
            os::keeping_errno(|| {
                for (next, name) in NEXT.iter().zip(NAMES) {
                    loader::cached_next(next, name);
                }
            });
            finding.set(false);
        }
        self.next()
    }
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
        os::keeping_errno(|| uncancellable(|| super::before_allocating(Bytes::new(size as u64))));
        local.looking.set(false);
    }
}

/// Reading a file is a cancellation point. Allocating is not, and its callers may hold locks.
fn uncancellable(work: impl FnOnce()) {
    const DISABLE: c_int = 1;
    unsafe extern "C" {
        fn pthread_setcancelstate(state: c_int, before: *mut c_int) -> c_int;
    }
    let mut before = 0;
    // SAFETY: it changes only this thread's state, and `before` outlives the call.
    unsafe { pthread_setcancelstate(DISABLE, &mut before) };
    work();
    // SAFETY: as above.
    unsafe { pthread_setcancelstate(before, &mut before) };
}

macro_rules! counted {
    ($(fn $name:ident $c_name:literal ($($parameter:ident: $type:ty),*) -> $result:ty = $size:expr, else $failure:expr;)*) => {
        #[allow(non_camel_case_types)]
        #[derive(Clone, Copy)]
        enum Entry { $($name),* }
        const NAMES: &[&CStr] = &[$($c_name),*];
        $(
            #[cfg_attr(not(test), unsafe(no_mangle))]
            unsafe extern "C" fn $name($($parameter: $type),*) -> $result {
                type Next = unsafe extern "C" fn($($type),*) -> $result;

                #[cold]
                #[inline(never)]
                unsafe extern "C" fn rarely($($parameter: $type),*) -> $result {
                    // SAFETY: it is null, or the function of this name.
                    let Some(next) = (unsafe { mem::transmute::<usize, Option<Next>>(Entry::$name.find()) }) else {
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
                    match mem::transmute::<usize, Option<Next>>(Entry::$name.next()) {
                        Some(next) if !is_due($size) => next($($parameter),*),
                        _ => rarely($($parameter),*),
                    }
                }
            }
        )*
    };
}

counted! {
    fn malloc c"malloc" (size: usize) -> *mut c_void = size, else ptr::null_mut();
    fn calloc c"calloc" (count: usize, size: usize) -> *mut c_void = count.saturating_mul(size), else ptr::null_mut();
    fn aligned_alloc c"aligned_alloc" (alignment: usize, size: usize) -> *mut c_void = size, else ptr::null_mut();
    fn posix_memalign c"posix_memalign" (out: *mut *mut c_void, alignment: usize, size: usize) -> c_int = size, else libc::ENOMEM;
}
