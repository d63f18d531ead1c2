//! The routes to the driver, and the stub that each leads to.
//!
//! The loader or the driver always chooses the function first, and we wrap what it chose. So handles,
//! versions and missing functions behave as they do without us.

use std::ffi::{CStr, CString, c_char, c_void};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};

use super::call::{Call, Pointer};
use super::unforeseen;
use crate::driver::status::{Failure, Result};
use crate::driver::table::{ALL, Family, Function, KNOWN};
use crate::driver::{self, NCCL_IN_USE, UNGATED, stubs};
use crate::os::arch::Next;
use crate::os::loader::{self, Address, Object};
use crate::os::{self, Leaked};

/// Whether a stub's exported symbol leads to the driver. The stubs read this.
pub static LINKED: [AtomicBool; ALL] = [const { AtomicBool::new(false) }; ALL];
/// Another library's function that an exported symbol hides, and leads to instead.
static HIDDEN: [AtomicUsize; KNOWN] = [const { AtomicUsize::new(0) }; KNOWN];
static SPARE_NAMES: [Leaked<CString>; ALL - KNOWN] = [const { Leaked::new() }; ALL - KNOWN];
static SPARES_TAKEN: AtomicUsize = AtomicUsize::new(0);

/// The first call of an exported symbol, or of a spare.
pub extern "C" fn link(index: u32) -> Next {
    let function = Function::at(index as usize);
    let Some(hidden) = HIDDEN.get(function.index()) else {
        let name = SPARE_NAMES.get(function.index() - KNOWN).and_then(Leaked::get);
        os::keeping_errno(|| name.map(|name| unforeseen::first_call_of_unknown(name)));
        return linked(function);
    };
    if let Some(address) = Address::new(hidden.load(Relaxed)) {
        return Next::jump(address.get());
    }
    os::keeping_errno(|| {
        let next = loader::find_next(function.name());
        loader::clear_error();
        match next.map(|address| (address, driver_at(address))) {
            // It is a tracer or a lazy loader, and will come back through `dlsym` for the driver.
            Some((address, None)) => {
                hidden.store(address.get(), Relaxed);
                return Next::jump(address.get());
            }
            Some((_, Some((object, family)))) => driver::adopt(&object, family),
            // The caller was loaded with RTLD_LOCAL, and the driver with it.
            None => driver::load(function.family()),
        };
        match function.target() {
            Some(_) => linked(function),
            None => Next::answer(function.family().translate(Failure::NOT_FOUND).code() as usize),
        }
    })
}

fn linked(function: Function) -> Next {
    if let Some(linked) = LINKED.get(function.index()) {
        linked.store(true, Release);
    }
    Next::jump(stubs::entry(function))
}

fn driver_at(address: Address) -> Option<(Object, Family)> {
    let object = Object::at(address.get())?;
    driver::family_of(&object).map(|family| (object, family))
}

/// Our `dlsym`. For all but the driver's names it allocates nothing: allocators call it to start up.
///
/// # Safety
/// The first two arguments must be valid for `dlsym`.
pub unsafe extern "C" fn route(handle: *mut c_void, name: *const c_char, return_address: usize) -> Next {
    // SAFETY: the caller passes a C string, and a handle that `dlsym` accepts.
    let answer = unsafe {
        let name = (!name.is_null()).then(|| CStr::from_ptr(name));
        let name = name.filter(|name| Family::of_name(name.to_bytes()).is_some());
        name.and_then(|name| os::keeping_errno(|| find(handle, name, return_address)))
    };
    answer.map_or_else(|| Next::jump(loader::real_dlsym()), Next::answer)
}

/// What `dlsym` should return, or `None` where glibc's own answer is right.
unsafe fn find(handle: *mut c_void, name: &CStr, return_address: usize) -> Option<usize> {
    let caller = Object::at(return_address);
    if caller.as_ref().is_some_and(|caller| driver::family_of(caller).is_some()) {
        return None;
    }
    let near_caller = || caller.as_ref()?.open()?.find(name);
    let relative = handle == libc::RTLD_NEXT || handle == libc::RTLD_DEFAULT;
    // Whether the lookup would find anything if this library were not there.
    let exists = || loader::find_next(name).is_some() || (relative && near_caller().is_some());
    let found = if handle == libc::RTLD_NEXT {
        first_after(caller.as_ref()?, name).or_else(near_caller)
    } else {
        // SAFETY: the caller of `dlsym` vouches for the handle.
        unsafe { loader::find_in(handle, name) }.or_else(|| relative.then(near_caller)?)
    }?;
    let owner = Object::at(found.get())?;
    if Some(&owner) == Object::own().as_ref() {
        // The failing lookup comes last, so that `dlerror` has its message.
        return (!exists()).then(|| loader::find_next(name).map_or(0, Address::get));
    }
    let family = driver::family_of(&owner).filter(|_| !relative || exists())?;
    if caller.is_some_and(|caller| caller.is_named("libnccl")) {
        NCCL_IN_USE.store(true, Relaxed);
    }
    let stub = if driver::adopt(&owner, family) {
        Function::named(name).map_or_else(|| spare(name, found), stubs::entry)
    } else {
        unwrapped(found, format_args!("{:?} is a second copy of the driver", owner.path))
    };
    loader::clear_error();
    Some(stub)
}

/// The first definition of `name` in the objects that were loaded after `caller`.
fn first_after(caller: &Object, name: &CStr) -> Option<Address> {
    let own_definition =
        |object: Object| object.open()?.find(name).filter(|found| Object::at(found.get()) == Some(object));
    Object::all().into_iter().skip_while(|object| object != caller).skip(1).find_map(own_definition)
}

/// `cuGetProcAddress`, in both versions.
pub fn proc_address(call: &Call, name: Pointer<c_char>, out: Pointer<usize>) -> Result {
    const LEGACY_STREAM: usize = 1;
    const PER_THREAD_STREAM: usize = 2;
    call.forward()?;
    if let (Some(name), Some(given)) = (name.text(), out.read().and_then(Address::new)) {
        let ask = |version: u16, per_thread| {
            let (mut answer, flags) = (0usize, if per_thread { PER_THREAD_STREAM } else { LEGACY_STREAM });
            // SAFETY: a C string and room for an address. Version 2's last argument may be null.
            let asked = unsafe {
                call.function().call(&[
                    name.as_ptr() as usize,
                    &raw mut answer as usize,
                    version.into(),
                    flags,
                ])
            };
            asked.ok().and(Address::new(answer))
        };
        out.write(wrap(name, given, ask));
    }
    Ok(())
}

/// The stub for what `cuGetProcAddress` gave for `name`. `ask` puts the question again, for a version
/// and for per-thread streams or not.
fn wrap(name: &CStr, given: Address, ask: impl Fn(u16, bool) -> Option<Address>) -> usize {
    let is_given = |function: &Function| function.target() == Some(given);
    // A driver need not hand out the address that it exports. It still tells which variant this is.
    let is_same_variant = |function: &Function| {
        let same = |since| ask(since, function.is_per_thread()) == Some(given);
        function.base_name() == name.to_bytes()
            && function.target().is_some()
            && function.since().is_some_and(same)
    };
    let known = Function::starting_with(name)
        .find(is_given)
        .or_else(|| Function::known().find(is_given))
        .or_else(|| Function::starting_with(name).find(is_same_variant));
    match known {
        Some(function) => stubs::entry(function),
        None if Object::at(given.get()) == Object::own() => given.get(),
        None => spare(name, given),
    }
}

/// A gated stub for a function that the table does not have.
fn spare(name: &CStr, target: Address) -> usize {
    let mut taken = (KNOWN..ALL).take(SPARES_TAKEN.load(Acquire)).map(Function::at);
    if let Some(function) = taken.find(|function| function.target() == Some(target)) {
        return stubs::start(function);
    }
    let number = SPARES_TAKEN.fetch_add(1, AcqRel);
    let Some(spare_name) = SPARE_NAMES.get(number) else {
        return unwrapped(
            target,
            format_args!("the driver has over {} functions that are newer than gpuslice", SPARE_NAMES.len()),
        );
    };
    let function = Function::at(KNOWN + number);
    spare_name.set(name.into());
    function.aim(Some(target));
    stubs::start(function)
}

fn unwrapped(target: Address, cause: std::fmt::Arguments) -> usize {
    if !UNGATED.swap(true, Relaxed) {
        os::say(format_args!("{cause}, so some calls are not checked against the budget"));
    }
    target.get()
}
