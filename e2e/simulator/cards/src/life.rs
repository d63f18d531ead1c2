//! Signs of life: each slot has a robust futex word, owned by a thread that does nothing else.
//!
//! The kernel marks the word when that thread ends, which it does on exit, on a fatal signal and on
//! `exec`. A forked child has no such thread, and keeps its parent's slot in another way; see `children`.

use std::ffi::{CString, c_void};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicIsize, AtomicUsize};
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;
use std::{mem, ptr, thread};

use crate::layout::{Layout, MAX_PROCESSES};
use crate::{children, hold, namespace};

const OWNER: u32 = 0x3fff_ffff;

/// Whether a slot's owner, or a child that it forked, still has the driver open.
pub(crate) fn is_alive(layout: &Layout, slot: usize) -> bool {
    layout.lives[slot].load(SeqCst) & OWNER != 0 || children::remain(layout, slot)
}

pub(crate) fn living(layout: &Layout) -> impl Iterator<Item = usize> {
    (0..layout.slots_used.load(SeqCst) as usize).filter(|&slot| is_alive(layout, slot))
}

/// What the claiming thread is given, and where it answers.
struct Claim {
    layout: &'static Layout,
    name: CString,
    slot: Mutex<Option<Option<usize>>>,
    answered: Condvar,
}

/// Claims a slot for as long as this process image lives.
///
/// A thread of the standard library's takes the loader's lock as it starts, and a library's constructor
/// that calls `cuInit` holds that lock. So this is a bare one.
pub(crate) fn claim(layout: &'static Layout) -> Option<usize> {
    let name = CString::new(namespace::thread_name(namespace::pid_namespace())).ok()?;
    let claim: &Claim =
        Box::leak(Box::new(Claim { layout, name, slot: Mutex::new(None), answered: Condvar::new() }));
    // SAFETY: the claim is never freed, and the thread only reads it through a shared reference.
    let code = with_signals_blocked(|| unsafe {
        libc::pthread_create(&mut mem::zeroed(), ptr::null(), keep, ptr::from_ref(claim).cast_mut().cast())
    });
    if code != 0 {
        return None;
    }
    claim.answered.wait_while(claim.slot.lock().ok()?, |slot| slot.is_none()).ok()?.flatten()
}

extern "C" fn keep(claim: *mut c_void) -> *mut c_void {
    // SAFETY: `claim` passed a `Claim` that is never freed, and the name is a short C string.
    let claim = unsafe {
        let claim = &*claim.cast::<Claim>();
        libc::prctl(libc::PR_SET_NAME, claim.name.as_ptr());
        claim
    };
    let slot = claim_for_this_thread(claim.layout);
    *claim.slot.lock().unwrap_or_else(PoisonError::into_inner) = Some(slot);
    claim.answered.notify_one();
    if slot.is_none() {
        return ptr::null_mut();
    }
    loop {
        thread::sleep(Duration::MAX);
    }
}

/// The kernel's `robust_list_head`, with an empty list. The kernel also looks at the one `pending`
/// entry, which is all that is needed here.
#[repr(C)]
#[derive(Default)]
struct RobustList {
    first: AtomicUsize,
    word_offset: AtomicIsize,
    pending: AtomicUsize,
}

fn claim_for_this_thread(layout: &Layout) -> Option<usize> {
    let list: &RobustList = Box::leak(Box::default());
    list.first.store(ptr::from_ref(list).addr(), SeqCst);
    // SAFETY: the list is well formed and never freed. It displaces glibc's list, which is empty and
    // stays unused, since this thread locks no robust mutex.
    if unsafe { libc::syscall(libc::SYS_set_robust_list, list, size_of::<RobustList>()) } != 0 {
        return None;
    }
    // SAFETY: `gettid` takes no arguments and cannot fail.
    let thread = unsafe { libc::syscall(libc::SYS_gettid) } as u32;
    (0..MAX_PROCESSES).find(|&slot| {
        let word = &layout.lives[slot];
        let seen = word.load(SeqCst);
        if seen & OWNER != 0 || is_alive(layout, slot) {
            return false;
        }
        for account in layout.accounts.iter().take(layout.header.cards as usize) {
            account.clear_if_dead(layout, slot);
        }
        hold::clear_if_dead(layout, slot);
        layout.slots_used.fetch_max(slot as u32 + 1, SeqCst);
        list.pending.store(word.as_ptr().addr(), SeqCst);
        let won = word.compare_exchange(seen, thread, SeqCst, SeqCst).is_ok();
        if !won {
            list.pending.store(0, SeqCst);
        }
        won
    })
}

/// A thread inherits its mask, and ours must never receive one of the program's signals.
fn with_signals_blocked<T>(work: impl FnOnce() -> T) -> T {
    // SAFETY: all zeroes is a valid signal set, and both sets outlive the calls.
    let before = unsafe {
        let (mut all, mut before) = (mem::zeroed(), mem::zeroed());
        libc::sigfillset(&raw mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &raw const all, &raw mut before);
        before
    };
    let result = work();
    // SAFETY: `before` is the set that the call above filled in.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &raw const before, ptr::null_mut()) };
    result
}
