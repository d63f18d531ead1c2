//! The allocator's entry points, counted and passed on.
//!
//! Each call jumps to whichever allocator the program would have had, and a large one first adds its size
//! to a per-thread count. Nothing is allocated, wrapped or freed here, so jemalloc and tcmalloc work as before.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

use gpuslice_api::Bytes;

use crate::agent::{self, STRIDE};
use crate::os::arch::per_thread;
use crate::os::{self, loader};

/// Smaller requests go straight on. PyTorch makes a thousand of them a millisecond, and glibc makes them
/// while it holds locks that starting a thread needs.
const COUNTED_FROM: usize = 16 << 10;
/// A counted request stands for the small ones around it too, so it counts as this much at least.
const LEAST_WEIGHT: usize = 256 << 10;

/// What each thread keeps.
struct Local {
    /// Bytes allocated since the heap was last looked at.
    allocated: Cell<usize>,
    /// The same, with each request at its own size.
    asked: Cell<usize>,
    /// It is looking up the allocator, and must not do so again from within.
    finding_allocator: Cell<bool>,
    /// It is looking at the heap, and must not do so again from within.
    looking: Cell<bool>,
}

per_thread!(fn local() -> Local = "gpuslice_heap");

/// Finds all of the allocator's functions in the first call to any, which comes before the process has a
/// second thread. A later `dlsym` would clear the program's `dlerror`, and wait for the loader's lock, whose
/// holder may be waiting for this thread.
#[cold]
fn find_allocator() {
    let finding = &local().finding_allocator;
    // `dlsym` itself calls `calloc` before glibc 2.34, and copes with a null.
    if !finding.replace(true) {
        os::keeping_errno(find_each);
        finding.set(false);
    }
}

fn count(size: usize) {
    let local = local();
    local.allocated.set(local.allocated.get().saturating_add(size.max(LEAST_WEIGHT)));
    local.asked.set(local.asked.get().saturating_add(size));
    if local.allocated.get() >= STRIDE.get() as usize && !local.looking.replace(true) {
        local.allocated.set(0);
        let [size, asked] = [size, local.asked.take()].map(|bytes| Bytes::new(bytes as u64));
        os::keeping_errno(|| uncancellable(|| agent::before_allocating(size, asked)));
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
        fn find_each() {
            $(if let Some(next) = loader::find_next($c_name) {
                $name::NEXT.store(next.get() as *mut (), Relaxed);
            })*
        }

        $(mod $name {
            use super::*;

            /// The allocator's own function, or `first` until that is known.
            pub static NEXT: AtomicPtr<()> = AtomicPtr::new(first as *mut ());

            #[inline(always)]
            unsafe fn next($($parameter: $type),*) -> $result {
                // SAFETY: either function has this signature, and gets the caller's own arguments.
                unsafe { std::mem::transmute::<*mut (), unsafe extern "C" fn($($type),*) -> $result>(NEXT.load(Relaxed))($($parameter),*) }
            }

            unsafe extern "C" fn first($($parameter: $type),*) -> $result {
                find_allocator();
                // SAFETY: the caller's own arguments.
                if NEXT.load(Relaxed) == first as *mut () { $failure } else { unsafe { next($($parameter),*) } }
            }

            #[inline(never)]
            unsafe extern "C" fn counting($($parameter: $type),*) -> $result {
                count($size);
                // SAFETY: as above.
                unsafe { next($($parameter),*) }
            }

            #[cfg_attr(not(test), unsafe(no_mangle))]
            #[unsafe(link_section = ".text.gpuslice_hot")]
            unsafe extern "C" fn $name($($parameter: $type),*) -> $result {
                // SAFETY: as above.
                unsafe { if $size < COUNTED_FROM { next($($parameter),*) } else { counting($($parameter),*) } }
            }
        })*
    };
}

counted! {
    fn malloc c"malloc" (size: usize) -> *mut c_void = size, else ptr::null_mut();
    fn calloc c"calloc" (items: usize, size: usize) -> *mut c_void = items.saturating_mul(size), else ptr::null_mut();
    fn aligned_alloc c"aligned_alloc" (alignment: usize, size: usize) -> *mut c_void = size, else ptr::null_mut();
    fn posix_memalign c"posix_memalign" (out: *mut *mut c_void, alignment: usize, size: usize) -> c_int = size, else libc::ENOMEM;
}
