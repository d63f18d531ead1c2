//! Where the driver's functions are, and calling them with no gate in between.

use std::mem;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};

use crate::driver::status::{self, Failure, Result};
use crate::driver::table::{ALL, Family, Function};
use crate::os::loader::{self, Address, Library, Object};

/// The most argument words of any function that a hook forwards or that we call.
pub const MAX_WORDS: usize = 14;

/// The driver's function behind each stub, or 0. The stubs call through this.
pub static TARGETS: [AtomicUsize; ALL] = [const { AtomicUsize::new(0) }; ALL];
/// The load address of the library whose functions are in [`TARGETS`], by family.
static ADOPTED: [AtomicUsize; 2] = [const { AtomicUsize::new(0) }; 2];

/// The program was given a driver function with no stub around it.
pub static UNGATED: AtomicBool = AtomicBool::new(false);
/// NCCL has asked for the driver, which it does when it makes its first communicator.
pub static NCCL_IN_USE: AtomicBool = AtomicBool::new(false);

/// Which of the driver's libraries `object` is, if any.
pub fn family_of(object: &Object) -> Option<Family> {
    let names = [("libcuda.so", Family::Cuda), ("libnvidia-ml.so", Family::Nvml)];
    names.into_iter().find(|(name, _)| object.is_named(name)).map(|(_, family)| family)
}

fn adopted(family: Family) -> &'static AtomicUsize {
    let [cuda, nvml] = &ADOPTED;
    if family == Family::Cuda { cuda } else { nvml }
}

/// Makes `object` the library behind its family's stubs, and keeps it loaded. Returns false if another
/// already is. Threads may race here: they store the same values.
pub fn adopt(object: &Object, family: Family) -> bool {
    if adopted(family).load(Acquire) == 0
        && let Some(library) = object.open()
    {
        for function in Function::known().filter(|function| function.family() == family) {
            function.aim(library.find(function.name()));
        }
        mem::forget(library);
        loader::clear_error();
        adopted(family).store(object.base, Release);
    }
    adopted(family).load(Acquire) == object.base
}

/// Loads and adopts a family's library if the program has not done so. Returns whether there is one.
pub fn load(family: Family) -> bool {
    if adopted(family).load(Acquire) != 0 {
        return true;
    }
    let (soname, sample) = match family {
        Family::Cuda => (c"libcuda.so.1", Function::cuInit),
        Family::Nvml => (c"libnvidia-ml.so.1", Function::nvmlInit_v2),
    };
    let library = Library::load(soname);
    let object = library.as_ref().and_then(|library| Object::at(library.find(sample.name())?.get()));
    loader::clear_error();
    object.is_some_and(|object| adopt(&object, family))
}

impl Function {
    /// The driver's own function, if it has one.
    pub fn target(self) -> Option<Address> {
        Address::new(TARGETS.get(self.index())?.load(Acquire))
    }

    pub fn aim(self, address: Option<Address>) {
        if let Some(target) = TARGETS.get(self.index()) {
            target.store(address.map_or(0, Address::get), Release);
        }
    }

    /// Calls the driver. Words past the function's own arguments are ignored, as the C convention allows.
    ///
    /// # Safety
    /// `words` must be valid integer or pointer arguments for the function.
    #[inline(always)]
    pub unsafe fn call(self, words: &[usize]) -> Result {
        type W = usize;
        type Short = unsafe extern "C" fn(W, W, W, W, W, W) -> u32;
        type Long = unsafe extern "C" fn(W, W, W, W, W, W, W, W, W, W, W, W, W, W) -> u32;
        let target = self.target().ok_or_else(|| self.family().translate(Failure::NOT_FOUND))?.get();
        let word = |at: usize| words.get(at).copied().unwrap_or(0);
        let (a, b, c, d, e, f) = (word(0), word(1), word(2), word(3), word(4), word(5));
        // SAFETY: the target is this function, and the caller vouches for the arguments.
        status::from_code(unsafe {
            if words.len() <= 6 {
                mem::transmute::<W, Short>(target)(a, b, c, d, e, f)
            } else {
                let [g, h, i, j, k, l, m, n] = [6, 7, 8, 9, 10, 11, 12, 13].map(word);
                mem::transmute::<W, Long>(target)(a, b, c, d, e, f, g, h, i, j, k, l, m, n)
            }
        })
    }
}
