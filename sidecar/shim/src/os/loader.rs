//! The dynamic loader, reached without going through our own `dlsym`.
//!
//! These calls take the loader's lock, which a constructor that calls CUDA already holds. So none is made
//! while holding a lock that such a call could need.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::num::NonZeroUsize;
use std::ops::ControlFlow;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::{mem, slice};

use super::arch;

pub type Address = NonZeroUsize;

/// The address of glibc's `dlsym`.
pub fn real_dlsym() -> usize {
    static REAL: AtomicUsize = AtomicUsize::new(0);
    if REAL.load(Relaxed) == 0 {
        // SAFETY: both names are C strings.
        REAL.store(
            unsafe { libc::dlvsym(libc::RTLD_NEXT, c"dlsym".as_ptr(), arch::BASE_GLIBC.as_ptr()) } as usize,
            Relaxed,
        );
    }
    REAL.load(Relaxed)
}

/// Looks `name` up as this library would if it had no `dlsym` of its own.
///
/// # Safety
/// `handle` must be one that `dlsym` accepts.
pub unsafe fn find_in(handle: *mut c_void, name: &CStr) -> Option<Address> {
    type Dlsym = unsafe extern "C" fn(*mut c_void, *const c_char) -> usize;
    // SAFETY: the address is null or that of `dlsym`, and the caller vouches for the handle.
    let found = unsafe { mem::transmute::<usize, Option<Dlsym>>(real_dlsym())?(handle, name.as_ptr()) };
    // Keeps the call from becoming a jump, which would make our caller's library the starting point.
    Address::new(std::hint::black_box(found))
}

/// The definition that the program would get.
pub fn find_first(name: &CStr) -> Option<Address> {
    // SAFETY: `RTLD_DEFAULT` is always valid.
    unsafe { find_in(libc::RTLD_DEFAULT, name) }
}

/// The definition that ours hides.
pub fn find_next(name: &CStr) -> Option<Address> {
    // SAFETY: `RTLD_NEXT` is always valid in a shared library.
    unsafe { find_in(libc::RTLD_NEXT, name) }
}

/// Drops the message of a failed lookup of ours, which the program would take for its own.
pub fn clear_error() {
    // SAFETY: it takes no arguments, and its state is per thread.
    unsafe { libc::dlerror() };
}

/// The definition that ours hides, remembered in `cache`.
pub fn cached_next(cache: &AtomicUsize, name: &CStr) -> Option<Address> {
    Address::new(cache.load(Relaxed))
        .or_else(|| find_next(name).inspect(|found| cache.store(found.get(), Relaxed)))
}

/// An open library. It is closed when dropped.
pub struct Library(*mut c_void);

impl Library {
    /// Loads the library if it is not loaded yet.
    pub fn load(name: &CStr) -> Option<Self> {
        Self::open(name, 0)
    }

    fn open(name: &CStr, flags: c_int) -> Option<Self> {
        // SAFETY: the name is a C string.
        let handle = unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | flags) };
        (!handle.is_null()).then(|| Self(handle))
    }

    /// Looks in the library and in what it depends on.
    pub fn find(&self, name: &CStr) -> Option<Address> {
        // SAFETY: the handle is open.
        unsafe { find_in(self.0, name) }
    }
}

impl Drop for Library {
    fn drop(&mut self) {
        // SAFETY: the handle is open, and is not used again.
        unsafe { libc::dlclose(self.0) };
    }
}

/// The program, or a library that it has loaded.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Object {
    /// Empty for the program.
    pub path: CString,
    pub base: usize,
}

impl Object {
    /// The object that `address` is in. `dladdr` would also search its symbols, which can take milliseconds.
    pub fn at(address: usize) -> Option<Self> {
        let mut found = None;
        visit(&mut |info| {
            let offset = (address as u64).wrapping_sub(info.dlpi_addr);
            if headers(info).iter().any(|header| {
                header.p_type == libc::PT_LOAD && offset.wrapping_sub(header.p_vaddr) < header.p_memsz
            }) {
                found = Some(Self::from(info));
                return ControlFlow::Break(());
            }
            ControlFlow::Continue(())
        });
        found
    }

    /// The shim.
    pub fn own() -> Option<Self> {
        Self::at(real_dlsym as *const () as usize)
    }

    /// Every object, in the order of loading.
    pub fn all() -> Vec<Self> {
        let mut all = Vec::new();
        visit(&mut |info| {
            all.push(Self::from(info));
            ControlFlow::Continue(())
        });
        all
    }

    /// Whether its file's name begins with `prefix`.
    pub fn is_named(&self, prefix: &str) -> bool {
        self.path
            .to_bytes()
            .rsplit(|byte| *byte == b'/')
            .next()
            .is_some_and(|name| name.starts_with(prefix.as_bytes()))
    }

    /// A handle to it, unless it is the program or has been unloaded.
    pub fn open(&self) -> Option<Library> {
        if self.path.is_empty() { None } else { Library::open(&self.path, libc::RTLD_NOLOAD) }
    }
}

impl From<&libc::dl_phdr_info> for Object {
    fn from(info: &libc::dl_phdr_info) -> Self {
        // SAFETY: a name from the loader is a C string, valid during the visit.
        let path = (!info.dlpi_name.is_null()).then(|| unsafe { CStr::from_ptr(info.dlpi_name) });
        Self { path: path.unwrap_or_default().into(), base: info.dlpi_addr as usize }
    }
}

pub fn headers(info: &libc::dl_phdr_info) -> &[libc::Elf64_Phdr] {
    // SAFETY: the loader gives that many headers there, valid for as long as its record is.
    unsafe { slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into()) }
}

type Visitor<'a> = &'a mut dyn FnMut(&libc::dl_phdr_info) -> ControlFlow<()>;

/// Shows `visitor` each object, none of which is unloaded meanwhile.
pub fn visit(mut visitor: Visitor) {
    unsafe extern "C" fn each(info: *mut libc::dl_phdr_info, _: usize, visitor: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid record, and the pointer that it was given below.
        unsafe { (*visitor.cast::<Visitor>())(&*info) }.is_break().into()
    }
    // SAFETY: the visitor outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(each), (&raw mut visitor).cast()) };
}
